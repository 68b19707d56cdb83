//! Users' own epilogues. The product of `a.npy` and `b.npy` is `[[7, 1], [16, 1]]`.

use warploom::DType::{F16, F32};

use crate::Folder;

#[test]
fn operands_are_arrays_or_numbers() {
    let folder = Folder::new();
    folder.save("bias.npy", &[1_i32, -3], &[2]);
    let operands = "--operand bias=bias.npy --operand cap=10 --operand scale=0.5";
    let product = folder.product(&format!("a.npy b.npy --epilogue min(acc+bias,cap)*scale {operands}"));
    assert_eq!(product, (F32, vec![2, 2], vec![4.0, -1.0, 5.0, -1.0]));
}

#[test]
fn each_result_goes_to_its_own_file() {
    let folder = Folder::new();
    for device in ["cpu", "sim:sm_90a"] {
        let epilogue = "-acc,f16(row_sum(acc))";
        folder.succeeds(&format!(
            "matmul a.npy b.npy --epilogue {epilogue} -o x.npy -o y.npy --check --device {device}"
        ));
        assert_eq!(folder.load("x.npy"), (F32, vec![2, 2], vec![-7.0, -1.0, -16.0, -1.0]));
        assert_eq!(folder.load("y.npy"), (F16, vec![2], vec![8.0, 17.0]));
    }
}

#[test]
fn a_gate_is_half_of_b_or_all_of_it() {
    let folder = Folder::new();
    assert_eq!(folder.product("a.npy b.npy --epilogue gate-up").2, [6.0, 15.0]);
    assert_eq!(folder.product("a.npy b.npy --epilogue gate*up --up b.npy").2, [49.0, 1.0, 256.0, 1.0]);
    assert_eq!(folder.product("b.npy a.npy --epilogue gate*up --up a.npy").1, [3, 3]);
    folder.save("wide.npy", &[1.0_f32, 2.0, 3.0, 5.0], &[1, 4]);
    folder.save("one.npy", &[1.0_f32], &[1, 1]);
    assert_eq!(folder.product("one.npy wide.npy --epilogue gate*up --interleaved").2, [2.0, 15.0]);
}

#[test]
fn rows_are_gathered_and_scattered() {
    let folder = Folder::new();
    folder.save("rows.npy", &[1_i64, 7], &[2]);
    assert_eq!(folder.product("a.npy b.npy --rows rows.npy").2, [16.0, 1.0, 0.0, 0.0]);
    let scattered = folder.product("a.npy b.npy --epilogue scatter(acc,3*column+row) --out-shape 2x3");
    assert_eq!(scattered, (F32, vec![2, 3], vec![7.0, 16.0, 0.0, 1.0, 1.0, 0.0]));
}

#[test]
fn each_scattered_result_takes_its_own_shape() {
    let folder = Folder::new();
    let epilogue = "row_logsumexp(acc),scatter(acc,row*4+column),scatter(partner(acc,1),row*2+column)";
    let (printed, _) = folder
        .succeeds(&format!("matmul a.npy b.npy --check --epilogue {epilogue} --out-shape 3x4 --out-shape 7"));
    let shapes: Vec<_> = printed.lines().filter_map(|line| line.strip_prefix("result  f32 ")).collect();
    assert_eq!(shapes, ["[2]", "[3, 4]", "[7]"]);
}

#[test]
fn mistakes_name_their_cause() {
    let folder = Folder::new();
    for (flags, status, cause) in [
        ("--epilogue acc+*2", 2, "column 5"),
        ("--epilogue acc --activation relu", 2, "--activation"),
        ("--epilogue acc --operand bias", 2, "NAME=FILE"),
        ("--epilogue acc,acc -o x.npy", 2, "one -o for each result"),
        ("--epilogue acc,acc -o x.npy -o x.npy", 2, "same file"),
        ("--epilogue acc+bais --operand bias=1", 1, "did you mean \"bias\""),
        ("--epilogue acc+x --operand x=a.npy", 1, "[2, 3], which does not broadcast to the output's [2, 2]"),
        ("--epilogue partner(acc,2)", 1, "outside the output's 2 columns"),
        ("--epilogue scatter(acc,row) --out-shape 2 --out-shape 3", 2, "but the epilogue has 1"),
        ("--epilogue scatter(acc,row) --device sim:sm_80", 1, "collision"),
    ] {
        folder.fails(&format!("matmul a.npy b.npy {flags}"), status, &[cause]);
    }
}

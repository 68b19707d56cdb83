//! Each kind of bad argument gets one line that names the cause.

use crate::Folder;

#[test]
fn wrong_usage_exits_with_2() {
    let folder = Folder::new();
    folder.fails("matmul a.npy b.npy --dtype f24", 2, &["f24", "bf16"]);
    folder.fails("matmul a.npy b.npy --device tpu", 2, &["tpu", "cuda"]);
    folder.fails("matmul a.npy b.npy --activation mish", 2, &["mish", "gelu-tanh"]);
    folder.fails("matmul random:2y3 b.npy", 2, &["2y3", "4096x768"]);
    folder.fails("matmul a.npy b.npy -o c.txt", 2, &["c.txt", ".npy or .safetensors"]);
    folder.fails("matmul a.npy b.npy --beta 2", 2, &["--add"]);
    folder.fails("matmul a.npy", 2, &["<B>"]);
    folder.fails("plans 4x4 --target sm_90a", 2, &["MxNxK"]);
    folder.fails("plans 4x4x4 --target sm_9", 2, &["sm_9", "sm_90a"]);
    folder.fails("plans 4x4x4", 2, &["--target"]);
    folder.fails("matmul a.npy b.npy --epilogue h=acc;-1", 2, &["\"h\" is defined but never used"]);
    folder.fails(
        "explain 33x130x65 --dtype bf16 --target gfx942 --plan ahead=yes",
        1,
        &["only with loader=tma"],
    );
    folder.fails("explain 3x33x33 --dtype bf16 --target sm_90a --plan ahead=yes", 1, &["ahead"]);
    folder.fails("matmul 2x3 b.npy", 2, &["write random:2x3"]);
    folder.fails("matmul a.npy b.npy --epilogue acc,-acc -o c.npy -o ./c.npy", 2, &["the same file"]);
}

#[test]
fn a_mistake_in_a_value_of_many_lines_gets_one() {
    let output = Folder::new().command("matmul a.npy b.npy --epilogue").arg("h = acc\n\nh +* 2").output();
    let message = "error: --epilogue <EXPR>: epilogue, line 3, column 4: expected a value, found \"*\"\n";
    assert_eq!(crate::texts(output.unwrap()), (Some(2), String::new(), message.into()));
}

#[test]
fn a_product_that_cannot_be_done_exits_with_1() {
    let folder = Folder::new();
    folder.fails("matmul a.npy a.npy", 1, &["[2, 3] and [2, 3]", "transposed"]);
    folder.fails("matmul a.npy b.npy --bias a.npy", 1, &["bias", "[2, 3]", "[2, 2]"]);
    folder.fails("matmul a.npy b.npy --device cuda:99", 1, &[]);
    folder.fails("plans 4x4x4 --device cpu", 1, &["--target"]);
    folder.fails("matmul absent.npz:w b.npy", 1, &["absent.npz: "]);
    folder.fails("matmul . b.npy", 1, &[".: "]);
    folder.fails("matmul a.npy b.npy -o absent/c.npy", 1, &["absent/c.npy: "]);
}

#[test]
fn sizes_beyond_memory_are_refused_before_any_work() {
    let folder = Folder::new();
    let huge = "random:900000000x1 random:1x900000000 --device cpu";
    folder.fails(&format!("matmul {huge}"), 1, &["the result is f32 [900000000, 900000000]", "GiB"]);
    folder.fails("matmul random:1x900000000000000 random:900000000000000x1 --device cpu", 1, &["GiB"]);
    folder.fails("matmul random:9999999999x9999999999 b.npy", 1, &["9999999999"]);
}

//! The flags for quantised weights, scales and groups.

use warploom::DType::{BF16, F32};

use crate::Folder;

#[test]
fn b_is_quantised_along_k_however_it_is_stored() {
    let folder = Folder::new();
    // Each column holds 16 whole numbers in a row, so that int4 with zero points keeps them.
    let weight = |k: usize, n: usize| (k % 16) as f32 - n as f32;
    folder.save("kn.npy", &(0..96).map(|index| weight(index / 3, index % 3)).collect::<Vec<_>>(), &[32, 3]);
    folder.save("nk.npy", &(0..96).map(|index| weight(index % 32, index / 32)).collect::<Vec<_>>(), &[3, 32]);
    folder.save("x.npy", &[1.0_f32; 32], &[32]);
    for b in ["kn.npy", "nk.npy --transpose-b"] {
        let want = (F32, vec![3], vec![240.0, 208.0, 176.0]);
        assert_eq!(folder.product(&format!("x.npy {b} --quantize int4 --zero-points")), want);
    }
    let gated = "random:5x96 random:96x8 --up random:96x8 --activation swiglu --dtype bf16 --quantize mxfp4";
    assert_eq!(folder.product(gated).1, [5, 8]);
    folder.fails("matmul random:2x256 random:256x8 --quantize int4 --group-size 48", 1, &["multiple of 32"]);
}

#[test]
fn scales_follow_their_factor_s_transposition() {
    let folder = Folder::new();
    folder.save("rows.npy", &[1.0, 0.5], &[2, 1]);
    folder.save("columns.npy", &[2.0_f32, 4.0], &[2, 1]);
    let got =
        folder.product("a.npy a.npy --transpose-b --dtype e4m3 --scale-a rows.npy --scale-b columns.npy");
    assert_eq!(got, (BF16, vec![2, 2], vec![28.0, 128.0, 32.0, 154.0]));
    let blocks = "random:5x300 random:300x200 --dtype i8 --scale-a random:5x3 --scale-b";
    assert_eq!(folder.product(&format!("{blocks} random:3x2")).1, [5, 200]);
    folder.fails(&format!("matmul {blocks} random:2x3"), 1, &["scale_b has shape [2, 3]", "[3, 2]"]);
}

#[test]
fn offsets_are_a_list_or_a_file_of_any_integers() {
    let folder = Folder::new();
    folder.save("experts.npy", &[1.0_f32, 1.0, 1.0, 7.0, 7.0, 7.0, 2.0, 2.0, 2.0], &[3, 3, 1]);
    folder.save("ends.npy", &[1_i64, 1, 2], &[3]);
    for offsets in ["1,1,2", "ends.npy"] {
        assert_eq!(
            folder.product(&format!("a.npy experts.npy --offsets {offsets}")),
            (F32, vec![2, 1], vec![6.0, 30.0])
        );
    }
    folder.fails("matmul a.npy experts.npy --offsets 1,2", 1, &["2 offsets"]);
}

//! `matmul` and `devices` on sound input.

use warploom::DType::{BF16, E4M3, F16, F32, I32, I64, U32};

use crate::{Folder, npy, safetensors};

const PRODUCT: [f64; 4] = [7.0, 1.0, 16.0, 1.0];

#[test]
fn the_report_ends_with_the_result_unless_it_goes_to_a_file() {
    let folder = Folder::new();
    let (printed, _) = folder.succeeds("matmul a.npy b.npy --device cpu --check");
    let labels: Vec<_> = printed.lines().take(6).map(|line| line[..8].trim()).collect();
    assert_eq!(labels, ["device", "plan", "time", "rate", "check", "result"]);
    assert!(printed.ends_with("f32 [2, 2]\n[[ 7.  1.]\n [16.  1.]]\n"), "{printed}");

    let (printed, _) = folder.succeeds("matmul a.npy b.npy -o c.safetensors");
    assert!(printed.ends_with("f32 [2, 2]\n"), "{printed}");
    assert_eq!(folder.load("c.safetensors"), (F32, vec![2, 2], PRODUCT.to_vec()));
}

#[test]
fn every_flag_of_the_epilogue_takes_part() {
    let folder = Folder::new();
    folder.save("bias.npy", &[100_i32, 0], &[2]);
    folder.save("add.npy", &[1.0_f64, 2.0, 3.0, -4.0], &[2, 2]);
    let flags = "--alpha -2 --beta 1e1 --add add.npy --bias bias.npy --activation ReLU --out-dtype fp16";
    assert_eq!(
        folder.product(&format!("a.npy b.npy {flags}")),
        (F16, vec![2, 2], vec![96.0, 18.0, 98.0, 0.0])
    );
    assert_eq!(folder.product("b.npy a.npy --transpose-a --transpose-b").2, [7.0, 16.0, 1.0, 1.0]);
}

#[test]
fn dtype_converts_a_and_b_but_not_the_bias() {
    let folder = Folder::new();
    folder.save("x.npy", &[257.0_f32, 1000.0], &[2, 1]);
    folder.save("one.npy", &[1.0_f32], &[1, 1]);
    let converted = |flags: &str| {
        let (dtype, _, values) = folder.product(&format!("x.npy one.npy {flags}"));
        (dtype, values)
    };
    assert_eq!(converted("--dtype bf16 --bias x.npy --out-dtype f32"), (F32, vec![513.0, 2000.0]));
    assert_eq!(converted("--dtype e4m3"), (BF16, vec![256.0, 448.0]));
    assert_eq!(converted("--dtype INT8"), (I32, vec![127.0, 127.0]));
    assert_eq!(converted("--dtype u8"), (U32, vec![255.0, 255.0]));
    assert_eq!(converted("--dtype tf32"), (F32, vec![257.0, 1000.0]));
    assert_eq!(converted("--out-dtype e4m3"), (E4M3, vec![256.0, 448.0]));
}

#[test]
fn mixed_types_promote_and_i64_stays_exact() {
    let folder = Folder::new();
    folder.save("h.npy", &[warploom::f16::from_f32(3.0)], &[1, 1]);
    folder.save("b.safetensors", &[warploom::bf16::from_f32(5.0)], &[1, 1]);
    assert_eq!(folder.product("h.npy b.safetensors"), (F32, vec![1, 1], vec![15.0]));

    folder.save("wide.npy", &[(1_i64 << 30) + 1], &[1]);
    let (printed, _) = folder.succeeds("matmul wide.npy wide.npy");
    assert!(printed.starts_with("device  cpu") && printed.ends_with("\n1152921506754330625\n"), "{printed}");
    assert_eq!(folder.product("wide.npy wide.npy").0, I64);

    folder.save("one.npy", &[1_i64], &[1, 1]);
    let factors = "--alpha 9007199254740993 --add one.npy --beta 18014398509481985";
    let (printed, _) = folder.succeeds(&format!("matmul one.npy one.npy {factors}"));
    assert!(printed.ends_with("\n[[27021597764222978]]\n"), "{printed}");
}

#[test]
fn random_operands_depend_on_the_seed_and_on_their_place() {
    let folder = Folder::new();
    let batch = folder.product("random:2x5x7 random:7x3 --bias random:3");
    assert_eq!(batch.1, [2, 5, 3]);
    assert_eq!(batch, folder.product("random:2x5x7 random:7x3 --bias random:3 --seed 0"));
    assert_ne!(batch, folder.product("random:2x5x7 random:7x3 --bias random:3 --seed 1"));
    let (_, _, gram) = folder.product("random:2x9 random:2x9 --transpose-b");
    assert_ne!(gram[1], gram[2], "A and B differ");
    let (_, _, sums) = folder.product("random:4x9 random:9x4 --dtype i8 --bias random:4");
    assert!(sums.iter().any(|&sum| sum != 0.0));
}

#[test]
fn a_column_major_big_endian_batch_keeps_its_meaning_through_a_conversion() {
    let folder = Folder::new();
    let data: Vec<_> = (0..12).flat_map(i32::to_be_bytes).collect();
    folder.write("f.npy", npy(r#"{"shape":(2L,2L,3L),"fortran_order":True,"descr":">i4"}"#, &data));
    // Element [i, j, k] is i + 2j + 4k.
    let want = vec![16.0, 4.0, 22.0, 4.0, 19.0, 4.0, 25.0, 4.0];
    assert_eq!(folder.product("f.npy b.npy").2, want);
    assert_eq!(folder.product("f.npy b.npy --dtype bf16").2, want);
}

#[test]
fn an_index_leads_to_the_shard_that_holds_the_name() {
    let folder = Folder::new();
    std::fs::create_dir(folder.path("model")).unwrap();
    folder.write("model/1.safetensors", safetensors(&[("u", &[9.0]), ("v:0", &[1.0, 2.0, 3.0])]));
    folder.write("model/2.safetensors", safetensors(&[("bias", &[0.5, 0.25])]));
    let index = r#"{"metadata": {}, "weight_map": {"v:0": "1.safetensors", "bias": "2.safetensors"}}"#;
    for mark in ["", "\u{feff}"] {
        folder.write("model/m.safetensors.index.json", format!("{mark}{index}"));
        let index = "model/m.safetensors.index.json";
        assert_eq!(folder.product(&format!("{index}:v:0 b.npy --bias {index}:bias")).2, [7.5, 1.25]);
    }
}

#[test]
fn the_output_may_replace_an_input() {
    let folder = Folder::new();
    folder.succeeds("matmul a.npy b.npy -o a.npy");
    assert_eq!(folder.load("a.npy").2, PRODUCT);
}

#[cfg(unix)]
#[test]
fn replacing_a_file_keeps_its_links_and_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = Folder::new();
    let mode = |name: &str| folder.path(name).metadata().unwrap().permissions().mode() & 0o777;
    folder.write("plain", "");
    assert_eq!(mode("a.npy"), mode("plain"));

    std::fs::set_permissions(folder.path("a.npy"), PermissionsExt::from_mode(0o640)).unwrap();
    symlink("a.npy", folder.path("link.npy")).unwrap();
    folder.succeeds("matmul a.npy b.npy -o link.npy");
    assert_eq!((folder.load("a.npy").2, mode("a.npy")), (PRODUCT.to_vec(), 0o640));
}

#[test]
fn devices_lists_the_cpu_and_marks_one_as_auto() {
    let folder = Folder::new();
    let (text, _) = folder.succeeds("devices");
    let (text, note) = text.split_once("\n\n").unwrap();
    assert!(note.contains("AMD") && note.contains("has not run on hardware"), "{note}");
    assert!(text.lines().last().unwrap().starts_with("cpu "), "{text}");
    let json: Vec<serde_json::Value> = serde_json::from_str(&folder.succeeds("devices --json").0).unwrap();
    assert_eq!(json.len(), text.lines().count());
    assert_eq!(json.iter().filter(|device| device["is_auto"] == true).count(), 1);
}

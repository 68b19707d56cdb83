//! Each kind of bad input gets one line that names the cause, and loses nothing.

use warploom::files::ArrayFile;

use crate::{Folder, npy, safetensors};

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
}

#[test]
fn a_product_that_cannot_be_done_exits_with_1() {
    let folder = Folder::new();
    folder.fails("matmul a.npy a.npy", 1, &["[2, 3] and [2, 3]", "transposed"]);
    folder.fails("matmul a.npy b.npy --bias a.npy", 1, &["bias", "[2, 3]", "[2, 2]"]);
    folder.fails("matmul a.npy b.npy --device cuda:99", 1, &[]);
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

#[test]
fn a_missing_or_ambiguous_name_lists_the_likeliest() {
    let folder = Folder::new();
    let names: Vec<_> =
        (0..100).map(|layer| format!("h.{layer}.weight")).chain(["line\nbreak".into()]).collect();
    let vectors: Vec<_> = names.iter().map(|name| (&**name, &[1.0][..])).collect();
    folder.write("m.safetensors", safetensors(&vectors));
    folder.fails("matmul m.safetensors b.npy", 1, &["101 arrays", "h.0.weight, h.1.weight", "77 more"]);
    folder.fails("matmul m.safetensors:h.93.wieght b.npy", 1, &["h.93.wieght", "are h.93.weight"]);
    folder.fails("matmul m.safetensors:line b.npy", 1, &[r"are line\nbreak"]);
    folder.fails("matmul a.npy:w b.npy", 1, &["one array"]);
}

#[test]
fn files_that_hold_no_numbers_say_what_they_hold() {
    let folder = Folder::new();
    let typed =
        |descr: &str| npy(&format!("{{'descr': {descr}, 'fortran_order': False, 'shape': (1,)}}"), &[0; 16]);
    let index = |shard: &str| format!(r#"{{"weight_map": {{"w": "{shard}"}}}}"#).into_bytes();
    let cases = [
        ("x.npy", typed("'<i2'"), "int16"),
        ("x.npy", typed("'<c8'"), "complex64"),
        ("x.npy", typed("'<U3'"), "text"),
        ("x.npy", typed("'|O'"), "pickled"),
        ("x.npy", typed("'|V1'"), "--dtype"),
        ("x.npy", typed("[('x', '<f4')]"), "records"),
        ("x.npy", npy("{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}", &[]), "shape"),
        ("x.npy", Vec::new(), "empty"),
        ("x.npy", b"1,2\n3,4\n".to_vec(), ".npy, .npz, .safetensors"),
        ("x.safetensors", b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "Git LFS"),
        ("x.json", b"{}".to_vec(), "weight_map"),
        ("x.json", index("absent.safetensors"), "absent.safetensors: "),
        ("x.json", index("../x.safetensors"), "index's folder"),
        ("x.json", index("x.json"), "is an index"),
    ];
    for (name, contents, cause) in cases {
        folder.write(name, contents);
        folder.fails(&format!("matmul {name} b.npy"), 1, &[name, cause]);
    }
}

#[test]
fn a_file_cut_anywhere_says_so_and_one_damaged_anywhere_causes_no_panic() {
    let folder = Folder::new();
    folder.save("a.safetensors", &[1.0_f32; 6], &[2, 3]);
    for name in ["a.npy", "a.safetensors"] {
        let whole = folder.read(name);
        let open = |contents: &[u8]| {
            folder.write(name, contents);
            ArrayFile::read(folder.path(name))?.array(None)?.view()?.to_bytes()
        };
        for at in 6..whole.len() {
            let message = open(&whole[..at]).unwrap_err().to_string();
            assert!(message.contains("cut short"), "{name} cut at {at}: {message}");
            for byte in *b"\0\n9(,'\xff" {
                let mut damaged = whole.clone();
                damaged[at] = byte;
                assert_eq!(open(&damaged).map_or_else(|error| error.to_string().lines().count(), |_| 1), 1);
            }
        }
    }
}

#[test]
fn a_failure_leaves_an_earlier_output_whole_and_nothing_beside_it() {
    let folder = Folder::new();
    let earlier = folder.read("b.npy");
    folder.fails("matmul a.npy a.npy -o b.npy", 1, &[]);
    // A limit on the size of files stands in for a full disk.
    #[cfg(unix)]
    {
        let script =
            r#"trap "" XFSZ; ulimit -f 1; exec "$0" matmul random:99x9 random:9x99 --device cpu -o b.npy"#;
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", script, env!("CARGO_BIN_EXE_warploom")]).current_dir(folder.path(""));
        let (status, _, errors) = crate::texts(shell.output().unwrap());
        assert!(status == Some(1) && errors.starts_with("error: b.npy: "), "{errors}");
    }
    assert_eq!(folder.read("b.npy"), earlier);
    assert_eq!(folder.path("").read_dir().unwrap().count(), 2);
}

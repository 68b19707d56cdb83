//! Every flag that writes a file, against every kind of file that may be there already.

use crate::{Folder, npy, safetensors, texts};

/// Each command that writes to the path that follows it, and an extension that it takes.
const WRITERS: [(&str, &str); 8] = [
    ("matmul a.npy b.npy --device cpu -o", "npy"),
    ("matmul a.npy b.npy --device cpu -o", "safetensors"),
    ("emit 8x8x8 --target sm_80 -o", "ptx"),
    ("emit 8x8x8 --target gfx942 -o", "safetensors"),
    ("emit 8x8x8 --target vulkan -o", "npy"),
    ("bench suite.csv --device cpu --rounds 1 --plot", "svg"),
    ("bench suite.csv --device cpu --rounds 1 --log", "json"),
    ("emit 8x8x8 --target sm_80 -o k.ptx --manifest", "json"),
];

fn folder() -> Folder {
    let folder = Folder::new();
    folder.write("suite.csv", "m,n,k,dtype\n4,4,4,f32\n");
    folder
}

#[test]
fn no_flag_touches_a_file_that_may_hold_arrays() {
    let (folder, checkpoint) = (folder(), safetensors(&[("v", &[1.0; 9])]));
    let (array, result) = (folder.read("a.npy"), safetensors(&[("result", &[1.0; 9])]));
    let precious = [
        checkpoint.clone(),
        checkpoint[..checkpoint.len() - 1].to_vec(),
        checkpoint[..20].to_vec(),
        safetensors(&[("result", &[1.0]), ("v", &[2.0])]),
        result[..result.len() - 1].to_vec(),
        array[..array.len() - 1].to_vec(),
        // `numpy.save` appends to an open file.
        array.repeat(2),
        npy("{'descr': '|O', 'fortran_order': False, 'shape': (1,)}", b"\x80\x04]."),
        b"PK\x03\x04\x14\0archive/data.pkl".to_vec(),
        b"GGUF\x03\0\0\0".to_vec(),
        [1.5_f32; 8].map(f32::to_le_bytes).concat(),
    ];
    for (command, extension) in WRITERS {
        let name = format!("model.{extension}");
        for contents in &precious {
            folder.write(&name, contents);
            folder.fails(&format!("{command} {name}"), 2, &[&name, "left alone"]);
            assert_eq!(&folder.read(&name), contents, "{command} {name}");
        }
    }
}

#[test]
fn text_outputs_spare_a_whole_array_a_table_and_an_index() {
    let folder = folder();
    folder.write("index.json", "{\"weight_map\": {}}\n");
    for name in ["a.npy", "suite.csv", "index.json"] {
        let before = folder.read(name);
        folder.fails(&format!("{} {name}", WRITERS[2].0), 2, &["no earlier kernel"]);
        folder.fails(&format!("{} {name}", WRITERS[6].0), 2, &["no earlier log"]);
        folder.fails(&format!("{} {name}", WRITERS[7].0), 2, &["no earlier manifest"]);
        assert_eq!(folder.read(name), before);
    }
}

#[test]
fn every_flag_writes_to_an_empty_file_and_then_over_its_own() {
    let folder = folder();
    let others = [("emit 8x8x8 --target sm_80 -o", "txt"), ("emit 8x8x8 --target sm_80 --ir -o", "txt")];
    for (index, (command, extension)) in WRITERS.into_iter().chain(others).enumerate() {
        let name = format!("{index}.{extension}");
        folder.write(&name, "");
        for _ in 0..2 {
            folder.succeeds(&format!("{command} {name}"));
            assert!(!folder.read(&name).is_empty());
        }
    }
}

#[test]
fn emit_writes_none_of_its_files_if_one_is_refused() {
    let folder = folder();
    folder.write("k.ptx", folder.read("a.npy"));
    let emit = "emit 512x512x513 --target sm_90a --dtype f16 --plan atom=wgmma -o k.ptx";
    folder.fails(emit, 2, &["k.ptx"]);
    assert!(!folder.path("k.1.ptx").exists());
    folder.write("k.ptx", "// Edited by its owner.\n");
    folder.succeeds(emit);
    assert!(folder.path("k.1.ptx").exists());
}

#[test]
fn a_log_stays_whole_lines_and_no_plot_takes_its_place() {
    let folder = folder();
    folder.write("log.jsonl", "{}");
    folder.succeeds(&format!("{} log.jsonl", WRITERS[6].0));
    let log = String::from_utf8(folder.read("log.jsonl")).unwrap();
    assert!(log.starts_with("{}\n{") && log.lines().count() == 2, "{log}");
    folder.fails(&format!("{} x.svg --plot ./x.svg", WRITERS[6].0), 2, &["the same file"]);
}

#[cfg(unix)]
#[test]
fn a_link_stays_a_link_and_the_file_that_it_leads_to_is_made() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let folder = folder();
    std::fs::create_dir(folder.path("sub")).unwrap();
    for (index, (command, extension)) in WRITERS.into_iter().enumerate() {
        let [link, middle, end] =
            ["link", "sub/middle", "sub/end"].map(|it| format!("{it}{index}.{extension}"));
        symlink(&middle, folder.path(&link)).unwrap();
        symlink(&end["sub/".len()..], folder.path(&middle)).unwrap();
        folder.succeeds(&format!("{command} {link}"));
        assert!(folder.path(&link).is_symlink() && folder.path(&middle).is_symlink());
        let made = folder.path(&end).symlink_metadata().unwrap();
        assert!(made.len() > 0 && made.permissions().mode() & 0o111 == 0, "{made:?}");
    }
    assert_eq!(folder.load("sub/end0.npy").2, [7.0, 1.0, 16.0, 1.0]);

    symlink("loop.npy", folder.path("loop.npy")).unwrap();
    folder.fails("matmul a.npy b.npy -o loop.npy", 1, &["loop.npy"]);
    assert!(folder.path("loop.npy").is_symlink());
    symlink("absent.npy", folder.path("other.npy")).unwrap();
    let twice = "matmul a.npy b.npy --epilogue acc,row_sum(acc) -o absent.npy -o other.npy";
    folder.fails(twice, 2, &["the same file"]);
    let (status, out, _) =
        texts(folder.command("emit 8x8x8 --target sm_80 -o /dev/stdout").output().unwrap());
    assert!(status == Some(0) && out.contains(".version"), "{out}");
}

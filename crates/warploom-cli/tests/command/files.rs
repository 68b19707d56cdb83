//! Array files as people have them: sound, unusual, of the wrong kind, and damaged.

use warploom::files::ArrayFile;
use warploom_core::fuzz;

use crate::{Folder, npy, safetensors};

/// What `numpy.savez` writes for a member that is not compressed, but for the dates.
fn npz(name: &str, member: &[u8]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    let options = zip::write::SimpleFileOptions::default().large_file(true);
    archive.start_file(name, options.compression_method(zip::CompressionMethod::Stored)).unwrap();
    std::io::Write::write_all(&mut archive, member).unwrap();
    archive.finish().unwrap().into_inner()
}

#[test]
fn a_checkpoint_s_folder_gives_its_plain_arrays_whatever_is_hidden_in_it() {
    let folder = Folder::new();
    folder.write("1.safetensors", safetensors(&[("v", &[1.0, 2.0, 3.0])]));
    folder.write("2.safetensors", safetensors(&[("bias", &[0.5, 0.25])]));
    folder.write("._1.safetensors", b"\0\x05\x16\x07Mac OS X");
    assert_eq!(folder.product(".:v b.npy --bias .:bias").2, [7.5, 1.25]);
    assert_eq!(ArrayFile::read(folder.path("")).unwrap().names(), ["bias", "v"]);
    folder.fails("matmul . b.npy", 1, &["name one of bias, v"]);
}

#[cfg(target_os = "linux")]
#[test]
fn an_array_of_a_checkpoint_is_read_without_the_rest_of_its_shard() {
    let (folder, rest) = (Folder::new(), 1_u64 << 40);
    let header = serde_json::json!({
        "v": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
        "rest": {"dtype": "U8", "shape": [rest], "data_offsets": [3, 3 + rest]},
    });
    let header = header.to_string().into_bytes();
    let start = [&(header.len() as u64).to_le_bytes()[..], &header, &[1, 2, 3]].concat();
    folder.write_sparse("1.safetensors", &start, start.len() as u64 + rest);
    let array = ArrayFile::read(folder.path("")).unwrap().array(Some("v")).unwrap();
    assert_eq!(array.view().unwrap().to_bytes().unwrap(), [1, 2, 3]);
}

#[test]
fn a_safetensors_header_whose_length_reads_as_a_zip_s_signature_is_no_archive() {
    let mut header = br#"{"v": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]}}"#.to_vec();
    header.resize(u16::from_le_bytes(*b"PK").into(), b' ');
    let folder = Folder::new();
    folder.write("v.safetensors", [b"PK\0\0\0\0\0\0", &header[..], &[1, 2, 3]].concat());
    assert_eq!(folder.product("v.safetensors b.npy").2, [7.0, 1.0]);
}

#[test]
fn a_npy_header_is_any_python_dictionary() {
    let folder = Folder::new();
    folder.write("v.npy", npy("{\"shape\":\n\t(3L,),\"fortran_order\" :False,'descr':'|u1'}", &[1, 2, 3]));
    assert_eq!(folder.product("v.npy b.npy").2, [7.0, 1.0]);
}

#[test]
fn a_changed_element_in_an_archive_is_noticed() {
    let folder = Folder::new();
    let mut archive = npz("a.npy", &folder.read("a.npy"));
    folder.write("a.npz", &archive);
    assert_eq!(folder.product("a.npz b.npy").2, [7.0, 1.0, 16.0, 1.0]);
    let six = archive.windows(4).position(|bytes| bytes == 6.0_f32.to_le_bytes()).unwrap();
    archive[six] = 1;
    folder.write("a.npz", &archive);
    folder.fails("matmul a.npz b.npy", 1, &["checksum"]);
}

#[test]
fn a_result_that_numpy_has_no_type_for_comes_with_a_note() {
    let note =
        |output: &str| Folder::new().succeeds(&format!("matmul a.npy b.npy --dtype bf16 -o {output}")).1;
    assert!(note("c.npy").contains("NumPy has no bf16") && note("c.safetensors").is_empty());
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
        ("x.json", index("x.json"), "not a safetensors file"),
        ("x.safetensors", b"<!DOCTYPE html><html>".to_vec(), "a web page"),
        ("x.safetensors", [&safetensors(&[("w", &[1.0])])[..], &[0]].concat(), "too long"),
    ];
    for (name, contents, cause) in cases {
        folder.write(name, contents);
        folder.fails(&format!("matmul {name} b.npy"), 1, &[name, cause]);
    }
}

#[test]
fn a_file_cut_anywhere_says_so_and_a_damaged_one_is_read_or_refused_in_one_line() {
    let folder = Folder::new();
    folder.write("a.npz", npz("a.npy", &folder.read("a.npy")));
    folder.write("a.safetensors", safetensors(&[("a", &[1.0; 6]), ("b", &[])]));
    folder.write("b.safetensors", folder.read("a.safetensors"));
    folder.write("a.json", r#"{"metadata": {"total_size": 24}, "weight_map": {"a": "b.safetensors"}}"#);
    let words = "True False f V b i O > ) ] } : null BOOL I F8_E8M0 BF shape descr __metadata__ .. /";
    for name in ["a.npy", "a.npz", "a.safetensors", "a.json"] {
        let whole = folder.read(name);
        let open = |contents: &[u8]| {
            folder.write(name, contents);
            let array = ArrayFile::read(folder.path(name))?.array(Some("a").filter(|_| name != "a.npy"))?;
            array.stored().and(array.view())?.to_bytes()
        };
        for at in 6..whole.len() {
            let message = open(&whole[..at]).unwrap_err().to_string();
            assert!(message.contains("cut short"), "{name} cut at {at}: {message}");
        }
        let samples = [&whole[..]];
        assert!(
            fuzz::damaged(&samples, words, 500).filter(|bytes| fuzz::is_taken(&open(bytes), bytes)).count()
                > 0
        );
    }
}

#[test]
fn a_result_replaces_no_checkpoint() {
    let (folder, checkpoint) = (Folder::new(), safetensors(&[("v", &[1.0])]));
    folder.write("m.safetensors", &checkpoint);
    folder.fails("matmul m.safetensors:v m.safetensors:v -o m.safetensors", 2, &["holds \"v\""]);
    assert_eq!(folder.read("m.safetensors"), checkpoint);
}

//! GGUF files that are written by hand, and then damaged. `python/tests/test_gguf.py` has the values of every type.

use std::fs;

use warploom::ErrorKind::{Invalid, Io, Unsupported};
use warploom::Result;
use warploom::files::{ArrayFile, GgufTensor, gguf_tensors, load_quantized};
use warploom_core::fuzz;

use crate::refuses;

const F32: u32 = 0;
const Q8_0: u32 = 8;

/// A file with these u16 `settings`, and `tensors` of a name, a type, sizes and bytes.
fn file(settings: &[(&str, u16)], tensors: &[(&str, u32, &[u64], &[u8])]) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let counts = [tensors.len(), settings.len()].map(|count| (count as u64).to_le_bytes());
    let (mut header, mut data) =
        ([&b"GGUF"[..], &3_u32.to_le_bytes(), counts.as_flattened()].concat(), Vec::new());
    for (key, value) in settings {
        header.extend([&text(key)[..], &2_u32.to_le_bytes(), &value.to_le_bytes()].concat());
    }
    for (name, kind, sizes, bytes) in tensors {
        data.resize(data.len().next_multiple_of(32), 0);
        header.extend(text(name).into_iter().chain((sizes.len() as u32).to_le_bytes()));
        header.extend(sizes.iter().rev().flat_map(|size| size.to_le_bytes()));
        header.extend(kind.to_le_bytes().into_iter().chain((data.len() as u64).to_le_bytes()));
        data.extend(*bytes);
    }
    header.resize(header.len().next_multiple_of(32), 0);
    [header, data].concat()
}

/// Two rows of Q8_0 under a scale of 2, of which the first is all -1 and the second all 3.
fn blocks() -> Vec<u8> {
    [0xFF, 3].into_iter().flat_map(|code| [0, 0x40].into_iter().chain([code; 32])).collect()
}

fn sound() -> Vec<u8> {
    file(
        &[("a.b", 7)],
        &[("norm", F32, &[1], &1.5_f32.to_le_bytes()), ("up.weight", Q8_0, &[2, 32], &blocks())],
    )
}

#[test]
fn each_tensor_is_read_as_what_it_is_from_a_file_of_any_name_and_either_version() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    for (name, version) in [("model.GGUF", 3), ("0f3a", 2), ("merged-00001-of-00002.gguf", 3)] {
        let (path, mut bytes) = (folder.path().join(name), sound());
        bytes[4] = version;
        fs::write(&path, bytes).unwrap();
        let listed = gguf_tensors(&path)?.into_iter().map(|it| (it.name, it.shape, it.kind, it.bytes));
        assert!(
            listed.eq([("norm".into(), vec![1], "F32", 4), ("up.weight".into(), vec![2, 32], "Q8_0", 68)])
        );
        assert_eq!(
            load_quantized(&path, "up")?.dequantize()?.to_vec::<f32>()?,
            [[-2.0; 32], [6.0; 32]].concat()
        );
        assert_eq!(ArrayFile::read(&path)?.array(Some("norm"))?.view()?.to_vec::<f32>()?, [1.5]);
        refuses(ArrayFile::read(&path)?.array(Some("up.weight")), Invalid, "quantised as Q8_0");
        refuses(load_quantized(&path, "norm"), Invalid, "plain array of F32");
        refuses(load_quantized(&path, "upp"), Invalid, "the arrays are up.weight, norm");
    }
    Ok(())
}

/// `file` with a further setting, whose type and value are `value`. Its key pads it so that the tensors stay aligned.
fn with_setting(file: &[u8], value: &[u8]) -> Vec<u8> {
    let key = vec![b'k'; 32 - (8 + value.len()) % 32];
    let mut bytes = [&file[..24], &(key.len() as u64).to_le_bytes(), &key, value, &file[24..]].concat();
    bytes[16] += 1;
    bytes
}

/// The start of an array's value: the type of its elements, and their number.
fn array(kind: u32, count: u64) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &count.to_le_bytes()].concat()
}

/// A setting that is an array of arrays, of which one has a token that is not UTF-8.
fn tokens() -> Vec<u8> {
    let token = [&2_u64.to_le_bytes()[..], b"\xFF\xFE"].concat();
    [9_u32.to_le_bytes().into(), array(9, 2), array(8, 1), token, array(2, 1), vec![7, 0]].concat()
}

#[test]
fn a_token_that_is_not_utf_8_and_a_tensor_with_no_axes_are_no_damage() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (path, scalar) =
        (folder.path().join("model.gguf"), file(&[], &[("x", F32, &[], &1.5_f32.to_le_bytes())]));
    fs::write(&path, with_setting(&scalar, &tokens())).unwrap();
    let x = ArrayFile::read(&path)?.array(Some("x"))?;
    assert_eq!((x.view()?.shape().len(), x.view()?.to_vec::<f32>()?), (0, vec![1.5]));
    for value in [array(8, u64::MAX), array(9, 1).repeat(100)] {
        fs::write(&path, with_setting(&scalar, &[9_u32.to_le_bytes().into(), value].concat())).unwrap();
        refuses(gguf_tensors(&path), Io, "too large, or nested too deeply");
    }
    Ok(())
}

#[test]
fn any_file_of_a_split_model_gives_all_its_tensors_or_names_the_one_at_fault() -> Result<()> {
    let (folder, blocks) = (tempfile::tempdir().unwrap(), blocks());
    let paths = [1, 2].map(|number| folder.path().join(format!("q8-model-0000{number}-of-00002.gguf")));
    let part =
        |index, name| file(&[("split.no", index), ("split.count", 2)], &[(name, Q8_0, &[2, 32], &blocks)]);
    fs::write(&paths[0], part(0, "first")).unwrap();
    refuses(gguf_tensors(&paths[0]), Io, "q8-model-00002-of-00002.gguf: No such file");
    fs::write(&paths[1], part(0, "second")).unwrap();
    refuses(gguf_tensors(&paths[0]), Io, "does not say that it is file 2 of 2");
    fs::write(&paths[1], part(1, "first")).unwrap();
    refuses(gguf_tensors(&paths[0]), Io, "two of its tensors are named");
    fs::write(&paths[1], part(1, "second")).unwrap();
    assert_eq!(load_quantized(&paths[0], "second")?.shape(), load_quantized(&paths[1], "first")?.shape());
    let renamed = folder.path().join("model.gguf");
    fs::rename(&paths[1], &renamed).unwrap();
    refuses(gguf_tensors(&renamed), Io, "ends in -00002-of-00002.gguf");
    Ok(())
}

#[test]
fn a_cut_foreign_or_newer_file_is_refused_with_its_cause() {
    let (folder, sound) = (tempfile::tempdir().unwrap(), with_setting(&sound(), &tokens()));
    let load = |bytes: &[u8]| {
        fs::write(folder.path().join("model.gguf"), bytes).unwrap();
        load_quantized(folder.path().join("model.gguf"), "up")
    };
    let with = |at: usize, bytes: &[u8]| load(&[&sound[..at], bytes, &sound[at + bytes.len()..]].concat());
    (1..sound.len()).for_each(|length| refuses(load(&sound[..length]), Io, "cut short"));
    refuses(load(b""), Io, "empty");
    refuses(load(b"version https://git-lfs.github.com/spec/v1\n"), Io, "Git LFS");
    refuses(with(0, b"tjgg"), Io, "not a GGUF file");
    refuses(with(4, &[4]), Unsupported, "version 4");
    refuses(with(4, &[0, 0, 0, 3]), Unsupported, "big-endian");
    refuses(with(8, &[0xFF; 8]), Io, "tensors, and the limit is 1000000");
    refuses(with(16, &[0xFF; 8]), Io, "settings, and the limit is 100000");
    refuses(with(24, &[0xFF; 8]), Io, "beyond the limits");
    refuses(
        load(&file(&[], &[("up", 16, &[1, 256], &[0; 66])])),
        Unsupported,
        "blocks of IQ2_XXS are not read",
    );
    refuses(load(&file(&[], &[("up", 777, &[1, 256], &[])])), Unsupported, "777");
    refuses(load(&file(&[], &[("up", Q8_0, &[1 << 40, 32], &[])])), Io, "cut short");
    refuses(load(&file(&[], &[("up", Q8_0, &[1 << 60, 0], &[])])), Invalid, "not empty");
}

#[test]
fn a_damaged_file_is_refused_or_read() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let read = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        gguf_tensors(&path)?.into_iter().try_for_each(|GgufTensor { name, is_quantized, .. }| {
            match is_quantized {
                true => load_quantized(&path, &name)?.dequantize().map(drop),
                false => ArrayFile::read(&path)?.array(Some(&name)).map(drop),
            }
        })
    };
    let samples = [
        with_setting(&sound(), &tokens()),
        file(&[("split.count", 1)], &[("up", 12, &[1, 1, 256], &[0x11; 144])]),
    ];
    let damaged =
        fuzz::damaged(&samples, "split no count general alignment \u{1} \u{9} \u{e} \u{27} \u{7f}", 3000);
    assert!(damaged.filter(|bytes| fuzz::is_taken(&read(bytes), bytes)).count() > 50);
}

//! The command, run as a user runs it.

mod bad_input;
mod bench;
mod check;
mod checkpoints;
mod epilogues;
mod faults;
mod files;
mod manifest;
mod manual;
mod matmul;
mod names;
mod outputs;
mod quantized;
mod samples;
mod selftest;
mod settings;
mod tune;
mod vulkan;

use std::path::Path;
use std::process::{Command, Output};

use tempfile::TempDir;
use warploom::files::{ArrayFile, Destination};
use warploom::{DType, Element, TensorView};

/// A scratch folder in which the command runs.
struct Folder(TempDir);

impl Folder {
    /// Holds `a.npy`, which is `[[1, 2, 3], [4, 5, 6]]`, and `b.npy`, which is `[[1, 0], [0, -1], [2, 1]]`.
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.save("a.npy", &[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0], &[2, 3]);
        folder.save("b.npy", &[1.0_f32, 0.0, 0.0, -1.0, 2.0, 1.0], &[3, 2]);
        folder
    }

    fn path(&self, name: impl AsRef<Path>) -> std::path::PathBuf {
        self.0.path().join(name)
    }

    fn save<T: Element>(&self, name: &str, elements: &[T], shape: &[usize]) {
        let view = TensorView::from_slice(elements, shape).unwrap();
        Destination::create(self.path(name)).unwrap().write(view).unwrap();
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    /// A file of that length, which beyond its start takes no room.
    #[cfg(target_os = "linux")]
    fn write_sparse(&self, name: &str, start: &[u8], length: u64) {
        self.write(name, start);
        std::fs::File::options().write(true).open(self.path(name)).unwrap().set_len(length).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    fn load(&self, name: &str) -> (DType, Vec<usize>, Vec<f64>) {
        let array =
            ArrayFile::read(self.path(name)).unwrap().untyped_bytes_as(DType::E4M3).array(None).unwrap();
        let view = array.view().unwrap();
        (view.dtype(), view.shape().to_vec(), view.to_dtype(DType::F64).unwrap().to_vec().unwrap())
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_warploom"));
        command
            .args(arguments.split_whitespace())
            .current_dir(&self.0)
            .env("WARPLOOM_CACHE_DIR", self.path("cache"));
        command
    }

    /// Standard output and standard error of a run that must succeed.
    #[track_caller]
    fn succeeds(&self, arguments: &str) -> (String, String) {
        let (status, out, errors) = texts(self.command(arguments).output().unwrap());
        assert_eq!(status, Some(0), "{arguments}: {errors}");
        (out, errors)
    }

    /// The result of `matmul` with these arguments on the CPU, after its own check.
    #[track_caller]
    fn product(&self, arguments: &str) -> (DType, Vec<usize>, Vec<f64>) {
        self.succeeds(&format!("matmul {arguments} --device cpu --check -o result.npy"));
        self.load("result.npy")
    }

    /// Expects this exit status, no output, and one line of error that holds each of `causes`.
    #[track_caller]
    fn fails(&self, arguments: &str, status: i32, causes: &[&str]) {
        let (got, out, errors) = texts(self.command(arguments).output().unwrap());
        assert_eq!((got, &*out, errors.lines().count()), (Some(status), "", 1), "{arguments}: {errors}");
        for cause in ["error: "].iter().chain(causes) {
            assert!(errors.contains(cause), "{arguments}: no {cause:?} in {errors}");
        }
    }
}

fn texts(output: Output) -> (Option<i32>, String, String) {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    (output.status.code(), text(&output.stdout), text(&output.stderr))
}

/// A `.npy` file of version 1 with this header.
fn npy(header: &str, data: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

/// A safetensors file of f32 vectors.
fn safetensors(vectors: &[(&str, &[f32])]) -> Vec<u8> {
    let bytes = |values: &[f32]| values.iter().flat_map(|value| value.to_le_bytes()).collect();
    let stored =
        |(name, values): &(&str, &[f32])| (name.to_string(), "F32", vec![values.len()], bytes(values));
    safetensors_of(vectors.iter().map(stored))
}

/// An array's name, its type as safetensors calls it, its shape and its bytes.
type Stored = (String, &'static str, Vec<usize>, Vec<u8>);

/// A safetensors file whose data starts at an odd byte, as GPT-2's does.
fn safetensors_of(arrays: impl IntoIterator<Item = Stored>) -> Vec<u8> {
    let (mut header, mut data) = (serde_json::Map::new(), Vec::new());
    for (name, dtype, shape, bytes) in arrays {
        let offsets = [data.len(), data.len() + bytes.len()];
        data.extend(bytes);
        header.insert(name, serde_json::json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
    }
    let mut header = serde_json::to_vec(&header).unwrap();
    header.resize(header.len() | 1, b' ');
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}

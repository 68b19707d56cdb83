//! The commands of the README and the manual work as they are written.

use std::fs;
use std::path::{Path, PathBuf};

use crate::{Folder, texts};

fn root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    let manual = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let paths = manual.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    paths.chain([root().join("README.md")]).map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
}

/// The arguments of each of a page's `warploom` commands, and whether its comment says that it fails.
fn commands(page: &str) -> Vec<(Vec<String>, bool)> {
    let page = page.replace("\r\n", "\n").replace("\\\n", " ");
    let blocks = page.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let command = |line: &str| {
        let line = line.strip_prefix("warploom ").or(line.strip_prefix("cargo run --release -- "))?;
        let (line, comment) = line.split_once(" #").unwrap_or((line, ""));
        let words = line.split('"').enumerate().flat_map(|(index, piece)| match index % 2 {
            0 => piece.split_whitespace().collect(),
            _ => vec![piece],
        });
        Some((words.map(str::to_owned).collect(), comment.contains("fails")))
    };
    blocks.flat_map(str::lines).filter_map(command).collect()
}

/// Whether a command takes minutes, or names a real GPU.
fn needs_hardware(arguments: &[String]) -> bool {
    let names_gpu =
        |pair: &[String]| pair[0] == "--device" && pair[1] != "cpu" && !pair[1].starts_with("sim:");
    matches!(&*arguments[0], "bench" | "tune" | "selftest") || arguments.windows(2).any(names_gpu)
}

#[test]
fn each_page_s_commands_succeed_in_order() {
    let mut ran = 0;
    for (path, page) in pages() {
        let folder = Folder::new();
        for (arguments, fails) in commands(&page).into_iter().filter(|(it, _)| !needs_hardware(it)) {
            let (status, _, errors) = texts(folder.command("").args(&arguments).output().unwrap());
            assert_eq!(status, Some(fails.into()), "{}: {arguments:?}: {errors}", path.display());
            ran += 1;
        }
    }
    assert!(ran > 5, "only {ran} commands were found");
}

#[test]
fn each_page_with_rust_is_tested() {
    let read = |file| fs::read_to_string(root().join("crates/warploom").join(file)).unwrap();
    let library = read("src/lib.rs") + &read("tests/api/tutorial.rs");
    for (path, _) in pages().filter(|(_, page)| page.contains("```rust")) {
        let name = path.file_name().unwrap().to_str().unwrap();
        assert!(library.contains(&format!("/{name}\")")), "include {name} at the end of warploom's lib.rs");
    }
}

#[test]
fn each_link_leads_to_a_file() {
    for (path, page) in pages() {
        let targets = page.split("](").skip(1).filter_map(|rest| rest.split([')', '#']).next());
        for target in targets.filter(|target| !target.is_empty() && !target.contains([':', ' '])) {
            assert!(path.with_file_name(target).exists(), "{}: {target}", path.display());
        }
    }
}

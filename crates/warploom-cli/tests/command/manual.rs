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
    paths
        .chain(["README.md", "CONTRIBUTING.md"].map(|name| root().join(name)))
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
}

/// The lines of a page's shell blocks and indented blocks.
fn code_lines(page: &str) -> Vec<String> {
    let page = page.replace("\r\n", "\n").replace("\\\n", " ");
    let lines = page.split("```").enumerate().flat_map(|(index, piece)| {
        let indent = if index % 2 == 0 { Some("    ") } else { piece.starts_with("sh\n").then_some("") };
        piece.lines().filter_map(move |line| line.strip_prefix(indent?))
    });
    lines.map(str::to_owned).collect()
}

/// The arguments of a `warploom` command, and whether its comment says that it fails.
fn command(line: &str) -> Option<(Vec<&str>, bool)> {
    let line = line.strip_prefix("warploom ").or(line.strip_prefix("cargo run --release -- "))?;
    let (line, comment) = line.split_once(" #").unwrap_or((line, ""));
    let words = line.split('"').enumerate().flat_map(|(index, piece)| match index % 2 {
        0 => piece.split_whitespace().collect(),
        _ => vec![piece],
    });
    Some((words.collect(), comment.contains("fails")))
}

/// A folder with the project's suites, each cut down to one small product of each group, and a few of its timings.
fn checkout() -> Folder {
    let folder = Folder::new();
    for name in ["bench/timings", "docs", "crates/warploom-gemm/src/planner"] {
        fs::create_dir_all(folder.path(name)).unwrap();
    }
    let timings = fs::read_to_string(root().join("bench/timings/sm_90a.txt")).unwrap();
    for name in ["bench/timings/sm_90a.txt", "times.jsonl"] {
        folder.write(name, timings.split_inclusive('\n').take(150).collect::<String>());
    }
    for suite in ["suite", "climb", "f32", "formats", "random", "serving"] {
        let name = &format!("bench/{suite}.csv");
        let text = fs::read_to_string(root().join(name)).unwrap();
        let small = |cell| str::parse(cell).map_or(cell.into(), |size: u32| size.min(16).to_string());
        let mut rows: Vec<Vec<_>> = text.lines().map(|line| line.split(',').map(small).collect()).collect();
        rows.dedup_by_key(|row| row[0].clone());
        folder.write(name, rows.iter().map(|row| row.join(",") + "\n").collect::<String>());
    }
    folder
}

/// An index that no machine has, for commands that can only be seen to get as far as opening their device.
const ABSENT: &str = "cuda:99";

/// Moves a command that measures a GPU to where it is quick.
fn without_gpu(mut arguments: Vec<&str>) -> Vec<&str> {
    let instead: &[&str] = match arguments[0] {
        "bench" if arguments.iter().any(|word| word.starts_with("--random") || *word == "--wide") => {
            &["--device", ABSENT]
        }
        "bench" => &["--device", "cpu"],
        "selftest" => &["--device", "cpu", "--seconds", "1"],
        "tune" => &["--device", "sim:sm_90a"],
        _ => return arguments,
    };
    if let Some(at) = arguments.iter().position(|&word| word == "--device") {
        arguments.drain(at..at + 2);
    }
    [&arguments, instead].concat()
}

#[test]
fn each_page_s_commands_succeed_in_order() {
    let mut ran = 0;
    for (path, page) in pages() {
        let folder = checkout();
        for (arguments, fails) in code_lines(&page).iter().filter_map(|line| command(line)) {
            let arguments = without_gpu(arguments);
            let (status, _, errors) = texts(folder.command("").args(&arguments).output().unwrap());
            let want = fails || arguments.contains(&ABSENT);
            assert_eq!(status, Some(want.into()), "{}: {arguments:?}: {errors}", path.display());
            ran += 1;
        }
    }
    assert!(ran > 30, "only {ran} commands were found");
}

#[test]
fn each_script_that_a_page_runs_is_there() {
    for (path, page) in pages() {
        for line in code_lines(&page) {
            for script in line.split_whitespace().filter(|word| word.ends_with(".py")) {
                assert!(root().join(script).exists(), "{}: {script}", path.display());
            }
        }
    }
}

#[test]
fn each_page_with_rust_is_tested() {
    let read = |file| fs::read_to_string(root().join("crates/warploom").join(file)).unwrap();
    let library =
        ["src/lib.rs", "tests/api/tutorial.rs", "../warploom-gemm/tests/layers.rs"].map(read).concat();
    for (path, _) in pages().filter(|(_, page)| page.contains("```rust")) {
        let name = path.file_name().unwrap().to_str().unwrap();
        assert!(library.contains(&format!("/{name}\")")), "include {name} at the end of warploom's lib.rs");
    }
}

/// The anchors of a page's headings.
fn anchors(page: &str) -> Vec<String> {
    let headings =
        page.lines().filter(|line| line.starts_with('#')).map(|line| line.trim_start_matches(['#', ' ']));
    let is_dropped = |letter: char| !letter.is_alphanumeric() && !matches!(letter, ' ' | '-' | '_');
    headings.map(|heading| heading.to_lowercase().replace(is_dropped, "").replace(' ', "-")).collect()
}

#[test]
fn each_link_leads_to_a_file_and_a_heading() {
    for (path, page) in pages() {
        let links = page.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains([':', ' '])) {
            let (file, anchor) =
                link.split_once('#').map_or((link, None), |(file, anchor)| (file, Some(anchor)));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has = |anchor: &str| anchors(&fs::read_to_string(&target).unwrap()).contains(&anchor.into());
            assert!(target.exists() && anchor.is_none_or(has), "{}: {link}", path.display());
        }
    }
}

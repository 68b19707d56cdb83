//! The README's commands work as they are written.

use crate::Folder;

#[test]
fn the_readme_s_commands_succeed_in_order() {
    let readme = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../README.md")).unwrap();
    let arguments = |line: &str| {
        let line = line.strip_prefix("warploom ").or(line.strip_prefix("cargo run --release -- "))?;
        Some(line.split(" #").next()?.to_owned())
    };
    // The benchmark needs a GPU, and minutes.
    let commands: Vec<_> =
        readme.lines().filter_map(arguments).filter(|line| !line.starts_with("bench")).collect();
    assert!(commands[0].starts_with("matmul") && commands.len() > 3, "{commands:?}");
    let folder = Folder::new();
    commands.iter().for_each(|arguments| _ = folder.succeeds(arguments));
}

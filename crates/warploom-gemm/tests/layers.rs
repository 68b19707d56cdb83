//! The crate's layers import only from those before them, so no part can come to depend on the whole design.

use std::fs;
use std::path::Path;

/// The top-level modules, lowest first. `docs/architecture.md` describes each.
const LAYERS: [&str; 16] = [
    "math",
    "plan",
    "problem",
    "tile",
    "decode",
    "schedule",
    "stage",
    "load",
    "mma",
    "reduce",
    "epilogue",
    "auxiliary",
    "pipeline",
    "compose",
    "planner",
    "joint",
];

/// The text of a source file, or of all in a folder.
fn source(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| source(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

#[test]
fn each_layer_imports_only_from_those_before_it() {
    let entries = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap();
    for path in entries.map(|entry| entry.unwrap().path()).filter(|path| !path.ends_with("lib.rs")) {
        let (name, text) = (path.file_stem().unwrap().to_str().unwrap(), source(&path));
        let rank =
            LAYERS.iter().position(|layer| *layer == name).unwrap_or_else(|| panic!("{name} is in no layer"));
        assert!(
            !text.contains("super::super"),
            "{name} must name other layers by their paths from the crate's root"
        );
        for path in text.split("crate::").skip(1) {
            let imported: String = path.chars().take_while(|&it| it.is_alphanumeric() || it == '_').collect();
            assert!(
                LAYERS[..=rank].contains(&&*imported),
                "{name} imports crate::{}",
                path.lines().next().unwrap()
            );
        }
    }
}

#[test]
fn the_architecture_page_lists_the_layers_and_quotes_the_source() {
    let (page, code) = (include_str!("../../../docs/architecture.md"), source(Path::new("src")));
    let rows = LAYERS.map(|layer| page.find(&format!("\n| `{layer}` |")).expect(layer));
    assert!(rows.is_sorted());
    let unindented = |text: &str| text.lines().map(str::trim).collect::<Vec<_>>().join("\n");
    let (code, blocks) = (unindented(&code), page.split("```rust").skip(1));
    for quote in blocks.flat_map(|block| block.split("```").next().unwrap().split("// ...")) {
        assert!(code.contains(&unindented(quote)), "the source no longer has:{quote}");
    }
}

//! Checks the dependency order of the daemon's modules, which `docs/architecture.md` describes.

use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

/// The top-level modules. Each may import only those before it.
const LAYERS: [&str; 19] = [
    "duration",
    "reply_text",
    "problem",
    "mime",
    "config",
    "net",
    "auth",
    "storage",
    "clock",
    "events",
    "redis_limiter",
    "transport",
    "intake",
    "smtp_server",
    "pickup",
    "delivery",
    "components",
    "admin",
    "cli",
];

/// Returns the Rust files under `path`, except for unit test modules.
fn list_source_files(path: &Path) -> Vec<PathBuf> {
    if path.file_stem().is_some_and(|stem| stem == "tests") {
        Vec::new()
    } else if path.is_dir() {
        let entries = path.read_dir().unwrap();
        entries
            .flat_map(|entry| list_source_files(&entry.unwrap().path()))
            .collect()
    } else {
        Vec::from_iter(
            path.extension()
                .is_some_and(|extension| extension == "rs")
                .then(|| path.into()),
        )
    }
}

#[test]
fn modules_import_only_lower_layers() {
    let source_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let import_pattern = Regex::new(r"\bcrate::(\w+|\{[^}]*\})").unwrap();
    let mut violations = Vec::new();
    for path in list_source_files(&source_directory) {
        let relative_path = path
            .strip_prefix(&source_directory)
            .unwrap()
            .with_extension("");
        let module = relative_path.iter().next().unwrap().to_str().unwrap();
        if matches!(module, "lib" | "main") {
            continue;
        }
        let layer_index = LAYERS.iter().position(|layer| *layer == module);
        let higher_layers = &LAYERS[layer_index.expect("every module has a layer") + 1..];
        for import in import_pattern.captures_iter(&fs::read_to_string(&path).unwrap()) {
            let mut names = import[1].split(['{', '}', ',', ':', ' ', '\n']);
            if names.any(|name| higher_layers.contains(&name)) {
                violations.push(format!(
                    "{} imports {}",
                    relative_path.display(),
                    &import[0]
                ));
            }
        }
    }
    assert_eq!(violations, Vec::<String>::new());
}

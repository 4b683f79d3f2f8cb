//! Each of core's modules uses only those below it.

use std::fs;
use std::path::Path;

/// From the bottom up, as in ARCHITECTURE.md.
const LAYERS: &[&str] = &[
    "text",
    "slots",
    "sync",
    "types",
    "driver",
    "device",
    "gauge",
    "ledger",
    "shortage",
    "tlsf",
    "policy",
    "heap",
    "plan",
    "source",
    "execute",
    "pinned",
    "buffer",
    "pool",
    "paged",
    "allocator",
    "array",
    "backend",
    "sim",
    "trace",
    "history",
];

fn code_in(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code_in(&entry.unwrap().path())).collect();
    }
    fs::read_to_string(path).unwrap().lines().filter(|line| !line.trim_start().starts_with("//")).collect()
}

#[test]
#[cfg_attr(miri, ignore = "it reads files")]
fn no_module_names_one_above_it() {
    let position = |name: &str| LAYERS.iter().position(|layer| *layer == name);
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        if name == "lib" {
            continue;
        }
        let own = position(name).unwrap_or_else(|| panic!("{name} has no layer"));
        for after in code_in(&path).split("crate::").skip(1) {
            let used = after.split(|letter: char| !letter.is_alphanumeric()).next().unwrap();
            assert!(position(used).is_some_and(|used| used <= own), "{name} uses crate::{}", &after[..30]);
        }
    }
}

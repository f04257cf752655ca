//! The crate's modules import in one direction only. `docs/contributing/architecture.md` describes them.
#![cfg(test)]

use std::fs;
use std::path::Path;

/// Each module may import only from those before it.
const LAYERS: [&str; 13] = [
    "os",
    "model",
    "protocol",
    "agent",
    "machine",
    "output",
    "transport",
    "planner",
    "head",
    "join",
    "jobs",
    "supervisor",
    "simulation",
];

/// The names that follow `crate::` in `code`, outside comments.
fn imports(code: &str) -> Vec<String> {
    let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code = lines.collect::<Vec<_>>().join(" ");
    let name = |path: &str| {
        let path = path.trim_start();
        path[..path.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(path.len())]
            .to_owned()
    };
    let paths = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group[..group.find("};").unwrap()].split(',').collect(),
        None => vec![rest],
    });
    paths.map(name).filter(|name| !name.is_empty()).collect()
}

/// The imports under `path` that `layer` may not have. `depth` is 1 for the layer's own module.
fn violations(path: &Path, layer: usize, depth: usize) -> Vec<String> {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
        let depth_of = |entry: &Path| depth + usize::from(!entry.ends_with("mod.rs"));
        return entries.flat_map(|entry| violations(&entry, layer, depth_of(&entry))).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    // A path through `super` or through a re-export in `lib.rs` would hide where it leads.
    let code = code.replace(&"super::".repeat(depth), "crate::");
    let is_allowed = |name: &String| name == "seeded" || LAYERS[..=layer].contains(&name.as_str());
    let wrong = imports(&code).into_iter().filter(|name| !is_allowed(name));
    wrong.map(|name| format!("{} imports crate::{name}", path.display())).collect()
}

#[test]
fn each_module_imports_only_from_the_layers_before_it() {
    let mut found = Vec::new();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap();
        if name != "lib" {
            let layer = LAYERS.iter().position(|layer| name == *layer);
            found.extend(violations(
                &path,
                layer.expect("a new module needs a place in LAYERS"),
                1,
            ));
        }
    }
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn an_import_from_a_later_layer_is_found_in_any_spelling() {
    let folder = tempfile::tempdir().unwrap();
    for code in [
        "use crate::head::Control;",
        "use crate::{os, head};",
        "use super::super::head;",
        "crate::Event",
    ] {
        fs::write(folder.path().join("session.rs"), code).unwrap();
        assert_eq!(violations(folder.path(), 3, 1).len(), 1, "{code}");
    }
}

//! Keeps CONTRIBUTING.md true: imports point down its list, and no two modules need each other.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

const LAYERS: [&str; 7] = ["model", "policy", "engine", "aws", "files", "http", "cli"];

type Module = Vec<String>;

/// Each module under `folder`, with its text.
fn modules(folder: &Path, parent: &Module) -> Vec<(Module, String)> {
    let mut found = Vec::new();
    for path in fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let mut module = parent.clone();
        module.extend((name != "mod").then(|| name.to_owned()));
        if path.is_dir() {
            found.extend(modules(&path, &module));
        } else {
            found.push((module, fs::read_to_string(&path).unwrap()));
        }
    }
    found
}

/// The paths that start at `crate::` or `super::`, as far as they are plain words.
fn imports(module: &Module, text: &str) -> Vec<Module> {
    let (product, tests) = text.split_once("mod tests {").unwrap_or((text, ""));
    let mut found = Vec::new();
    for (text, is_test) in [(product, false), (tests, true)] {
        let words = text.split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':');
        for word in words {
            let mut steps = word.split("::").map(String::from);
            let start = match steps.next().as_deref() {
                Some("crate") => &[],
                Some("super") if !is_test => &module[..module.len() - 1],
                _ => continue,
            };
            found.push(start.iter().cloned().chain(steps).collect());
        }
    }
    found
}

/// From each module, to the siblings that it or anything in it imports.
fn needs() -> BTreeMap<Module, BTreeSet<Module>> {
    let all = modules(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("src"),
        &Vec::new(),
    );
    let mut needs = BTreeMap::<_, BTreeSet<_>>::new();
    for (module, text) in all
        .iter()
        .filter(|(module, _)| LAYERS.contains(&&*module[0]))
    {
        for import in imports(module, text) {
            let Some(fork) = module
                .iter()
                .zip(&import)
                .position(|(one, other)| one != other)
            else {
                continue;
            };
            // Tests may use the simulation, which uses everything.
            if import[0] != "sim" && all.iter().any(|(other, _)| other[..] == import[..=fork]) {
                needs
                    .entry(module[..=fork].to_vec())
                    .or_default()
                    .insert(import[..=fork].to_vec());
            }
        }
    }
    needs
}

#[test]
fn imports_point_down() {
    let needs = needs();
    assert!(needs[&vec!["cli".to_owned()]].len() > 4);
    for (index, layer) in LAYERS.iter().enumerate() {
        for needed in needs.get(&vec![layer.to_string()]).into_iter().flatten() {
            assert!(
                !LAYERS[index..].contains(&&*needed[0]),
                "{layer} imports {needed:?}"
            );
        }
    }
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let mut needs = needs();
    // Takes away what needs nothing that is left, or is needed by nothing. Only circles remain.
    loop {
        let before = needs.clone();
        needs.retain(|module, needed| {
            needed.retain(|other| before.contains_key(other));
            !needed.is_empty() && before.values().any(|others| others.contains(module))
        });
        if needs == before {
            break;
        }
    }
    let named = |(module, needed): (&Module, &BTreeSet<Module>)| {
        format!("{} needs {needed:?}\n", module.join("/"))
    };
    assert!(
        needs.is_empty(),
        "{}",
        needs.iter().map(named).collect::<String>()
    );
}

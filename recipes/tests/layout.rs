//! Holds the source to the rules of docs/architecture.md.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

const CRATES: [&str; 9] =
    ["pickle", "torch-ext", "runtime", "stages", "data", "trainer", "recipes", "cli", "python"];

/// Lists a crate's files, each with its code but for comments and tests.
fn sources(name: &str) -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(name).join("src");
    let files = walkdir::WalkDir::new(&root).into_iter().map(|entry| entry.unwrap().into_path());
    let is_code = |file: &PathBuf| {
        file.extension().is_some_and(|it| it == "rs") && !file.ends_with("tests.rs")
    };
    let read = |file: PathBuf| {
        let text = fs::read_to_string(&file).unwrap();
        let lines = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
        let code = Vec::from_iter(lines.filter(|line| !line.trim().starts_with("//"))).join("\n");
        (file.strip_prefix(&root).unwrap().to_owned(), code)
    };
    files.filter(is_code).map(read).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|it| !it.is_empty())
}

/// Returns the top-level modules that lie on a circle of imports, or that lead to one.
fn in_circles(files: &[(PathBuf, String)]) -> Vec<String> {
    let module = |file: &Path| words(file.to_str().unwrap()).next().unwrap().to_owned();
    let (roots, files): (Vec<_>, Vec<_>) =
        files.iter().partition(|it| ["lib", "main"].contains(&&*module(&it.0)));
    let mut homes = BTreeMap::from_iter(files.iter().map(|it| (module(&it.0), module(&it.0))));
    for export in roots[0].1.split("pub use ").skip(1).map(|rest| rest.split(';').next().unwrap()) {
        homes.extend(
            words(export).map(|name| (name.to_owned(), words(export).next().unwrap().to_owned())),
        );
    }
    let mut imports: BTreeMap<String, BTreeSet<&String>> = BTreeMap::new();
    for (file, code) in files {
        let is_top = file.components().count() == 1 + usize::from(file.ends_with("mod.rs"));
        let code = if is_top { code.replace("super::", "crate::") } else { code.clone() };
        for path in code.split("crate::").skip(1) {
            let list =
                path.strip_prefix('{').map(|list| list.split(';').next().unwrap().split(','));
            let names = list.map_or(vec![path], Vec::from_iter);
            let used = names.into_iter().filter_map(|name| homes.get(words(name).next()?));
            imports
                .entry(module(file))
                .or_default()
                .extend(used.filter(|home| **home != module(file)));
        }
    }
    while let Some(leaf) =
        imports.keys().find(|it| imports[*it].iter().all(|used| !imports.contains_key(*used)))
    {
        imports.remove(&leaf.clone());
    }
    imports.into_keys().collect()
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let planted = [
        ("lib.rs", "pub use b::Thing;"),
        ("a/x.rs", "use crate::{Thing, c};"),
        ("b.rs", "crate::a::f()"),
        ("c.rs", ""),
    ];
    assert_eq!(in_circles(&planted.map(|(file, code)| (file.into(), code.to_owned()))), ["a", "b"]);
    for name in CRATES {
        assert_eq!(in_circles(&sources(name)), [""; 0], "{name}");
    }
}

#[test]
fn shared_code_names_no_model() {
    let names_one = |(_, code): &(PathBuf, String)| {
        let code = code.to_lowercase().replace('_', "");
        ["bert", "gnmt", "diffusion", "frozenintime"].iter().any(|name| code.contains(name))
    };
    // These know the hub's names, and the types of the `tokenizers` crate.
    let is_exempt = |file: &PathBuf| {
        ["hub.rs", "word_list.rs", "vocabulary.rs"].iter().any(|it| file.ends_with(it))
    };
    let found = |name| {
        let files = sources(name).into_iter().filter(names_one).map(|(file, _)| file);
        Vec::from_iter(files.filter(|file| !is_exempt(file)))
    };
    assert!(found("recipes").len() > 10);
    for name in CRATES.into_iter().filter(|name| !["stages", "recipes"].contains(name)) {
        assert_eq!(found(name), Vec::<PathBuf>::new(), "{name}");
    }
}

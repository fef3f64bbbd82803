//! Keeps the manual and the published configs in step with the keys that the recipes read.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use baton_recipes::{MODELS, Model, model_of};
use baton_trainer::config::{ANY_KEY, Notes, Override, read_document};
use serde_json::{Value, json};

const SHARED_PAGES: [&str; 3] = ["docs/config.md", "docs/storage.md", "docs/memory.md"];

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

fn page(name: &str) -> String {
    std::fs::read_to_string(repository(name)).unwrap()
}

/// Returns the parts of all dotted names that stand in backticks. `*_layers` is two of GNMT's keys.
fn quoted(text: &str) -> BTreeSet<String> {
    let spans = text.split("```").step_by(2).flat_map(|prose| prose.split('`').skip(1).step_by(2));
    let words = spans.flat_map(|span| span.split(['.', ':', ' ']));
    let spellings =
        |word: &str| ["encoder", "decoder"].map(|stack| word.replace("*_", &format!("{stack}_")));
    words.flat_map(spellings).collect()
}

fn names_in(model: &Model) -> BTreeSet<String> {
    let paths = model.keys();
    paths
        .iter()
        .flat_map(|(path, _)| path.split('.'))
        .filter(|&key| key != ANY_KEY)
        .map(String::from)
        .collect()
}

#[test]
fn the_manual_names_every_key() {
    let mut unnamed = Vec::new();
    for model in MODELS {
        let own = model.recipe.manual;
        let named: BTreeSet<_> =
            SHARED_PAGES.iter().chain([&own]).flat_map(|name| quoted(&page(name))).collect();
        unnamed.extend(names_in(model).difference(&named).map(|key| format!("{own}: {key}")));
    }
    assert_eq!(unnamed, [""; 0]);
}

#[test]
fn every_key_in_the_manuals_tables_is_read() {
    let mut checked = 0;
    let own_pages = MODELS[1..].iter().map(|model| (model.recipe.manual, model));
    for (name, model) in own_pages.chain([(SHARED_PAGES[0], &MODELS[0])]) {
        let (text, known) = (page(name), names_in(model));
        let has_defaults = |table: &&str| {
            table.starts_with('|') && table.lines().next().unwrap().contains("| Default |")
        };
        for table in
            text.split("\n\n").filter(has_defaults).filter(|table| !table.starts_with("| Option"))
        {
            for key in table.lines().skip(2).flat_map(|row| quoted(row.split('|').nth(1).unwrap()))
            {
                assert!(known.contains(&key), "{name} has `{key}`, which is not read");
                checked += 1;
            }
        }
    }
    assert!(checked > 150, "only {checked} keys were found");
}

/// Returns all that was read, and the keys that are said to have no effect. It is `None` for a
/// refused config.
fn reading(document: &Value) -> Option<(String, Vec<String>)> {
    let notes = RefCell::new(Notes::default());
    let parts = model_of(document)?.recipe.parse(document, &notes).ok()?;
    let Notes { faults, without_effect, .. } = notes.into_inner();
    faults.is_empty().then(|| (format!("{parts:?}"), without_effect))
}

fn leaves(path: &str, value: &Value) -> Vec<(String, Value)> {
    let Some(map) = value.as_object().filter(|map| !map.is_empty()) else {
        return vec![(path[1..].to_owned(), value.clone())];
    };
    map.iter().flat_map(|(key, inner)| leaves(&format!("{path}.{key}"), inner)).collect()
}

fn other_values(value: &Value) -> Vec<Value> {
    match value {
        Value::Bool(flag) => vec![json!(!flag)],
        Value::Number(number) => {
            let number = number.as_f64().unwrap();
            [number + 1.0, number + 2.0, number * 2.0, number / 2.0]
                .into_iter()
                .filter(|&it| it != number)
                .map(Value::from)
                .collect()
        }
        Value::String(text) => vec![json!(format!("{text}x"))],
        Value::Array(list) if !list.is_empty() => {
            let with_first =
                |first| Value::from_iter([first].into_iter().chain(list[1..].iter().cloned()));
            other_values(&list[0]).into_iter().map(with_first).chain([json!(list[1..])]).collect()
        }
        _ => vec![json!("x")],
    }
}

/// Returns the keys that take another value without a word and without any change in what is read.
/// That nothing read goes unused is the compiler's check.
fn ignored_keys(document: &Value) -> BTreeSet<String> {
    let (original, without_effect) = reading(document).expect("the config loads");
    let is_ignored = |(path, value): &(String, Value)| {
        let changed = |other| {
            let mut document = document.clone();
            Override::new(path, other).apply(&mut document).unwrap();
            reading(&document)
        };
        let is_listed = |keys: &[String]| {
            keys.iter().any(|key| format!("{path}.").starts_with(&format!("{key}.")))
        };
        let accepted: Vec<_> = other_values(value).into_iter().filter_map(changed).collect();
        let is_silent =
            |(read, listed): &(String, Vec<String>)| *read == original && !is_listed(listed);
        !is_listed(&without_effect) && !accepted.is_empty() && accepted.iter().all(is_silent)
    };
    leaves("", document).into_iter().filter(is_ignored).map(|(path, _)| path).collect()
}

#[test]
fn the_key_that_only_editors_read_is_found_to_be_ignored() {
    let mut document = read_document(&repository("configs/finetune.json")).unwrap();
    assert_eq!(ignored_keys(&document), BTreeSet::new());
    document["pipeline"]["gradientAccumulation"] = 3.into();
    document["$schema"] = "schema.json".into();
    assert_eq!(ignored_keys(&document), ["$schema".to_owned()].into());
}

#[test]
#[ignore = "needs BATON_SAMPLES"]
fn every_key_of_the_published_configs_acts_or_is_said_to_have_no_effect() {
    let folder = Path::new(&std::env::var_os("BATON_SAMPLES").unwrap()).join("configs/target");
    // GNMT's is Python. Another test holds the shipped JSON to its keys and values.
    let files = [
        folder.join("webvid2m-8ipu-2f.json"),
        folder.join("bert_large.json"),
        repository("configs/gnmt.json"),
    ];
    let mut ignored = BTreeSet::new();
    for file in files {
        ignored.extend(ignored_keys(&read_document(&file).unwrap()));
    }
    let [one, other] = ["diffusion_auto_encoder", "transformer_ardm"].map(|model| {
        let mut document = read_document(&folder.join("config_tpu_v3-32.json")).unwrap();
        document["model"] = model.into();
        ignored_keys(&document)
    });
    ignored.extend(&one & &other);
    assert_eq!(ignored, BTreeSet::new());
}

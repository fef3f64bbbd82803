//! The config's JSON Schema, gathered from what the readers ask for, so that it cannot fall behind them.

use std::cell::RefCell;

use serde_json::{Value, json};

use super::family::{READERS, Reader};
use super::pipeline::BLOCK_NAMES;
use super::section::{ANY_KEY, Notes};
use super::{Parts, remove_key};

/// It knows the keys and their types. What one key requires of another, only the readers check.
pub fn schema() -> Value {
    let has_mark = |reader: &Reader| json!({"anyOf": Value::from_iter(reader.marks.iter().map(|key| json!({"required": [key]})))});
    let case = |reader: &Reader| json!({"if": has_mark(reader), "then": of_dialect(reader)});
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Baton config",
        "type": "object",
        "allowComments": true,
        "allowTrailingCommas": true,
        "allOf": Value::from_iter(READERS.iter().map(case)),
    })
}

/// Every key of a dialect by its path, with one of the things that are known of it.
pub(super) fn keys_of(reader: &Reader) -> Vec<(String, Value)> {
    let notes = RefCell::new(Notes { known: Some(Vec::new()), ..Notes::default() });
    for mut specimen in (reader.specimens)() {
        for block in BLOCK_NAMES {
            specimen[block] = json!({"pipelined_layers": {ANY_KEY: 0}, "available_memory_proportion": {ANY_KEY: 1}, "executable_cache_dir": ""});
            // A specimen lacks most of what a config needs, and its faults are of no interest.
            drop(Parts::read(reader, &specimen, &notes));
            remove_key(&mut specimen, block);
        }
    }
    notes.into_inner().known.unwrap_or_default()
}

fn of_dialect(reader: &Reader) -> Value {
    let mut root = json!({"title": reader.name});
    for (path, facts) in keys_of(reader) {
        let node = path.split('.').fold(&mut root, child);
        for (fact, value) in facts.as_object().into_iter().flatten() {
            node[fact] = value.clone();
            match (fact.as_str(), &mut node[fact]) {
                // A key that is null counts as absent.
                ("type", Value::Array(types)) => types.push("null".into()),
                (_, Value::Null) => remove_key(node, fact),
                _ => {}
            }
        }
    }
    root
}

fn child<'a>(object: &'a mut Value, key: &str) -> &'a mut Value {
    const OTHERS: &str = "additionalProperties";
    if key != ANY_KEY && object[OTHERS].is_null() {
        object[OTHERS] = false.into();
    }
    let node = if key == ANY_KEY { &mut object[OTHERS] } else { &mut object["properties"][key] };
    if !node.is_object() {
        *node = json!({});
    }
    node
}

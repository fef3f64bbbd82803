//! Gathers the config's JSON Schema from the keys that the recipes ask for, so that it cannot fall
//! behind.

use baton_recipes::{MODELS, Model};
use baton_trainer::config::{ANY_KEY, remove_key};
use serde_json::{Value, json};

/// Returns a schema of the keys and their types. Only the recipes check what one key requires of another.
pub fn schema() -> Value {
    let has_mark = |model: &Model| json!({"anyOf": Value::from_iter(model.recipe.marks.iter().map(|key| json!({"required": [key]})))});
    let case = |model: &Model| json!({"if": has_mark(model), "then": of_dialect(model)});
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Baton config",
        "type": "object",
        "allowComments": true,
        "allowTrailingCommas": true,
        "allOf": Value::from_iter(MODELS.iter().map(case)),
    })
}

fn of_dialect(model: &Model) -> Value {
    let mut root = json!({"title": model.recipe.name});
    for (path, facts) in model.keys() {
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

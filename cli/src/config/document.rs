//! A config file as JSON, and the changes that `--set` makes to it.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jsonc_parser::ast;
use serde_json::{Map, Value};

use super::pipeline::BLOCK_NAMES;

const MAX_BYTES: u64 = 1 << 20;
const MAX_KEY_DEPTH: usize = 16;

/// Reads JSON as editors save it: a byte-order mark, comments and trailing commas are allowed.
pub fn read(path: &Path) -> Result<Value> {
    let read = || {
        let mut text = String::new();
        File::open(path)?.take(MAX_BYTES + 1).read_to_string(&mut text)?;
        ensure!(
            text.len() as u64 <= MAX_BYTES,
            "it is over 1 MiB, which is the limit for a config"
        );
        let text = text.trim_start_matches('\u{feff}');
        match jsonc_parser::parse_to_ast(text, &Default::default(), &Default::default())?.value {
            Some(root @ ast::Value::Object(_)) => convert(root, ""),
            _ => bail!("it must hold one JSON object"),
        }
    };
    read().with_context(|| path.display().to_string())
}

fn convert(value: ast::Value, path: &str) -> Result<Value> {
    Ok(match value {
        ast::Value::Object(object) => {
            let mut map = Map::new();
            for property in object.properties {
                let key = property.name.into_string();
                let path = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
                let repeated = map.insert(key, convert(property.value, &path)?).is_some();
                ensure!(!repeated, "`{path}` is given twice; keep one");
            }
            map.into()
        }
        ast::Value::Array(array) => array
            .elements
            .into_iter()
            .map(|element| convert(element, path))
            .collect::<Result<_>>()?,
        ast::Value::StringLit(text) => text.value.into(),
        ast::Value::NumberLit(number) => serde_json::from_str(number.value)
            .map_err(|_| anyhow!("`{path}`: {} is not a JSON number", number.value))?,
        ast::Value::BooleanLit(flag) => flag.value.into(),
        ast::Value::NullKeyword(_) => Value::Null,
    })
}

/// One `--set a.b.c=VALUE`.
#[derive(Debug, Clone)]
pub struct Override {
    keys: Vec<String>,
    value: Value,
}

impl FromStr for Override {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "write it as a.b.c=VALUE";
        let (path, value) = text.split_once('=').ok_or(EXPECTED)?;
        let keys: Vec<String> = path.trim().split('.').map(str::to_owned).collect();
        if keys.len() > MAX_KEY_DEPTH || keys.iter().any(String::is_empty) {
            return Err(EXPECTED);
        }
        Ok(Self { keys, value: serde_json::from_str(value).unwrap_or_else(|_| value.into()) })
    }
}

impl Override {
    /// Makes the objects on the way, and counts a list's entries from 0.
    pub fn apply(&self, document: &mut Value) -> Result<()> {
        let mut keys: Vec<&str> = self.keys.iter().map(String::as_str).collect();
        // Either name of the pipeline block reaches the one that the config has.
        if BLOCK_NAMES.contains(&keys[0]) {
            keys[0] = BLOCK_NAMES
                .into_iter()
                .find(|name| document.get(name).is_some())
                .unwrap_or(keys[0]);
        }
        let mut place = document;
        for (depth, &key) in keys.iter().enumerate() {
            let (path, parent) = (keys.join("."), keys[..depth].join("."));
            if self.value.is_null() && !place.is_array() {
                let absent = place.get(key).is_none();
                if let (Some(map), true) =
                    (place.as_object_mut(), absent || depth + 1 == keys.len())
                {
                    map.shift_remove(key);
                    return Ok(());
                }
            }
            place = match place {
                Value::Object(_) | Value::Null => &mut place[key],
                Value::Array(list) => {
                    let entries = list.len();
                    let entry = key.parse().ok().and_then(|index: usize| list.get_mut(index));
                    entry.ok_or_else(|| {
                        anyhow!("--set {path}: `{parent}` is a list of {entries}, numbered from 0")
                    })?
                }
                other => bail!("--set {path}: `{parent}` is {other}, which has no keys"),
            };
        }
        *place = self.value.clone();
        Ok(())
    }
}

//! Reads a config file as JSON, and applies the changes of `--set` to it.

use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jsonc_parser::{ParseOptions, ast};
use serde_json::{Map, Number, Value};

use super::pipeline::BLOCK_NAMES;
use crate::bad_input;

const FAULTS_SHOWN: usize = 100;
const MAX_BYTES: u64 = 1 << 20;
const MAX_DEPTH: usize = 16;
const MAX_KEY_BYTES: usize = 256;

/// Reads JSON as editors save it: a byte-order mark, comments and trailing commas are allowed.
pub fn read(path: &Path) -> Result<Value> {
    let (document, faults) = read_with_faults(path)?;
    refuse(path, &faults).map(|()| document)
}

/// Reads like [`read`], but returns the faults in single keys, to be shown with the config's others.
pub fn read_with_faults(path: &Path) -> Result<(Value, Vec<String>)> {
    let read = || {
        let mut bytes = Vec::new();
        baton_data::storage::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(
            bytes.len() as u64 <= MAX_BYTES,
            "it is over 1 MiB, which is the limit for a config"
        );
        let (text, mut faults) = (utf8(&bytes)?.trim_start_matches('\u{feff}'), Vec::new());
        // With these, the backslashes of a Windows path would vanish without a word.
        let options = ParseOptions { allow_extended_string_escapes: false, ..Default::default() };
        let parsed = jsonc_parser::parse_to_ast(text, &Default::default(), &options);
        let parsed = parsed.map_err(|error| {
            let line = text.lines().nth(error.line_display() - 1).unwrap_or_default();
            let near = line.chars().skip(error.column_display().saturating_sub(40)).take(80);
            anyhow!("{error}, near `{}`", near.collect::<String>().trim())
        });
        match parsed?.value {
            Some(root @ ast::Value::Object(_)) => Ok((convert(root, "", 0, &mut faults)?, faults)),
            _ => bail!("it must hold one JSON object"),
        }
    };
    read().with_context(|| path.display().to_string())
}

fn utf8(bytes: &[u8]) -> Result<&str> {
    ensure!(!bytes.contains(&0), "it is UTF-16, UTF-32 or not text at all. Save it as UTF-8");
    str::from_utf8(bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
        anyhow!("line {line} is in another encoding than UTF-8. Save the file as UTF-8")
    })
}

fn convert(value: ast::Value, path: &str, depth: usize, faults: &mut Vec<String>) -> Result<Value> {
    ensure!(depth <= MAX_DEPTH, "`{path}` is nested deeper than the limit of {MAX_DEPTH} levels");
    Ok(match value {
        ast::Value::Object(object) => {
            let mut map = Map::new();
            for property in object.properties {
                let key = property.name.into_string();
                ensure!(
                    key.len() <= MAX_KEY_BYTES,
                    "the key `{key:.40}...` is over the limit of {MAX_KEY_BYTES} bytes"
                );
                let path = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
                if map.insert(key, convert(property.value, &path, depth + 1, faults)?).is_some() {
                    faults.push(format!("`{path}` is given twice; keep one"));
                }
            }
            map.into()
        }
        ast::Value::Array(array) => {
            let converted = |element| convert(element, path, depth + 1, faults);
            array.elements.into_iter().map(converted).collect::<Result<_>>()?
        }
        ast::Value::StringLit(text) => text.value.into(),
        // What is no finite number stays text, which its key then refuses.
        ast::Value::NumberLit(number) => as_number(number.value).unwrap_or(number.value.into()),
        ast::Value::BooleanLit(flag) => flag.value.into(),
        ast::Value::NullKeyword(_) => Value::Null,
    })
}

/// Parses JSON's numbers, and also `.5`, `5.` and `+5`.
fn as_number(text: &str) -> Option<Value> {
    let typed = || Number::from_f64(text.parse().ok()?);
    serde_json::from_str(text).ok().or_else(typed).map(Value::Number)
}

/// Removes a key, and keeps the order of the others.
pub fn remove_key(object: &mut Value, key: &str) {
    if let Some(map) = object.as_object_mut() {
        map.shift_remove(key);
    }
}

/// Returns a path as a config must spell it, where one dollar sign would start a variable.
pub fn literal_path(path: &Path) -> Result<String> {
    let text = path.to_str().ok_or_else(|| bad_input!("{} must have a UTF-8 path", path.display()));
    Ok(text?.replace('$', "$$"))
}

/// Fails with all of a file's faults, if it has any.
pub fn refuse(file: &Path, faults: &[String]) -> Result<()> {
    match faults {
        [] => Ok(()),
        [fault] => Err(bad_input!("{}: {fault}", file.display())),
        _ => Err(bad_input!(
            "{} has {} faults:\n  {}{}",
            file.display(),
            faults.len(),
            faults[..faults.len().min(FAULTS_SHOWN)].join("\n  "),
            if faults.len() > FAULTS_SHOWN { "\n  ..." } else { "" }
        )),
    }
}

/// An override is one change to a config. It parses from `a.b.c=VALUE`, as `--set` takes it.
#[derive(Debug, Clone)]
pub struct Override {
    keys: Vec<String>,
    value: Value,
    /// This is a JSON pointer that must lead somewhere, with the message for when it does not.
    needs: Option<(String, String)>,
}

impl FromStr for Override {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "write it as a.b.c=VALUE";
        let (path, value) = text.split_once('=').ok_or(EXPECTED)?;
        let keys: Vec<String> = path.trim().split('.').map(str::to_owned).collect();
        if keys.len() > MAX_DEPTH || keys.iter().any(String::is_empty) {
            return Err(EXPECTED);
        }
        // `.5` is a number, but `007` may be a name.
        let fraction = || as_number(value).filter(|_| value.starts_with('.'));
        let json = serde_json::from_str(value).ok().or_else(fraction);
        Ok(Self { keys, value: json.unwrap_or_else(|| value.into()), needs: None })
    }
}

impl Override {
    /// Sets the key at a dotted `path`. `null` removes it.
    pub fn new(path: &str, value: Value) -> Self {
        Self { keys: path.split('.').map(str::to_owned).collect(), value, needs: None }
    }

    /// Makes the override fail with `otherwise` in a config that has no key at `path`.
    #[doc(hidden)]
    pub fn only_with(self, path: &str, otherwise: String) -> Self {
        Self { needs: Some((format!("/{}", path.replace('.', "/")), otherwise)), ..self }
    }

    #[doc(hidden)]
    pub fn is_within(&self, block: &str) -> bool {
        self.keys[0] == block
    }

    /// Changes the `document`. It makes the objects on the way, and counts a list's entries from 0.
    pub fn apply(&self, document: &mut Value) -> Result<()> {
        if let Some((pointer, otherwise)) = &self.needs {
            ensure!(document.pointer(pointer).is_some(), "{otherwise}");
        }
        let mut keys: Vec<&str> = self.keys.iter().map(String::as_str).collect();
        // Either name of the pipeline block reaches the one that the config has.
        if BLOCK_NAMES.contains(&keys[0]) {
            let present = BLOCK_NAMES.into_iter().find(|name| document.get(name).is_some());
            keys[0] = present.unwrap_or(keys[0]);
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

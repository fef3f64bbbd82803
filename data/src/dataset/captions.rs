//! Finds a sample's captions in the small files that go with it, in a folder or a shard.

use std::io::Read;

use serde_json::{Map, Value};

use super::Columns;
use super::table::{MAX_CELL_BYTES, NOT_UTF8, names_column, trim};
use crate::text::decoded;

/// A file of notes may have this many bytes. Those of yt-dlp list every format, and are the largest.
pub(super) const MAX_NOTES_BYTES: u64 = 16 << 20;
/// This key lists all of a sample's captions, where its text file has only one.
const ALL_CAPTIONS: &str = "captions";

/// Holds a sample's text and JSON files, each with its ending in lower case, such as `info.json`.
#[derive(Default)]
pub(super) struct Notes(pub Vec<(String, Vec<u8>)>);

impl Notes {
    /// Tells whether a file with this ending may hold a caption.
    pub fn are_in(ending: &str, columns: &Columns) -> bool {
        matches!(ending, "txt" | "text" | "caption" | "json" | "info.json")
            || is_named(ending, columns)
    }

    /// Returns at least one caption, or what is wrong.
    pub fn captions(&self, columns: &Columns) -> Result<Vec<String>, String> {
        let file = |is_it: &dyn Fn(&str) -> bool| self.0.iter().find(|(ending, _)| is_it(ending));
        let json = file(&|ending| ending.ends_with("json"));
        let plain = file(&|ending| match columns.caption {
            Some(_) => is_named(ending, columns),
            None => !ending.ends_with("json"),
        });
        let plain = plain.map(text).transpose()?.filter(|text| !text.is_empty());
        let [_, mut keys, ..] = columns.names();
        if columns.caption.is_none() {
            keys.truncate(if plain.is_some() { 0 } else { keys.len() });
            keys.insert(0, ALL_CAPTIONS);
        }
        // Beside a text, JSON is parsed only for a list of captions.
        let is_needed = |json: &String| plain.is_none() || json.contains("\"captions\"");
        let json =
            json.map(text).transpose().or_else(|why| plain.as_ref().map(|_| None).ok_or(why))?;
        let listed = match json.filter(is_needed).map(|json| object(&json)) {
            Some(Ok(object)) => {
                keys.iter().map(|key| texts_under(&object, key)).find(|it| !it.is_empty())
            }
            Some(Err(why)) if plain.is_none() => return Err(why),
            _ => None,
        };
        match listed.or(plain.map(|text| vec![text])) {
            Some(all) if all.iter().any(|caption| caption.len() > MAX_CELL_BYTES) => {
                Err(format!("its caption is over the limit of {} KiB", MAX_CELL_BYTES >> 10))
            }
            Some(all) => Ok(all),
            None => Err(match &columns.caption {
                Some(name) => format!("it has no caption under `{name}`"),
                None => {
                    "it has no caption in a .txt file, or under `caption` in a .json file".into()
                }
            }),
        }
    }
}

fn is_named(ending: &str, columns: &Columns) -> bool {
    columns.caption.as_ref().is_some_and(|name| names_column(ending, name))
}

fn text((ending, bytes): &(String, Vec<u8>)) -> Result<String, String> {
    if bytes.len() as u64 > MAX_NOTES_BYTES {
        return Err(format!(
            "its .{ending} file is over the limit of {} MiB",
            MAX_NOTES_BYTES >> 20
        ));
    }
    let mut text = String::new();
    match str::from_utf8(bytes) {
        Ok(plain) => text.push_str(plain),
        Err(_) => _ = decoded(std::io::Cursor::new(bytes.clone())).read_to_string(&mut text),
    }
    if text.contains('\0') || text.is_empty() && bytes.len() > 2 {
        return Err(format!("in its .{ending} file, {NOT_UTF8}"));
    }
    Ok(trim(&text).replace("\r\n", "\n"))
}

fn object(json: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(json).map_err(|error| format!("its .json file is not one object: {error}"))
}

/// Returns the text, or the list of texts, under a key. With dots, the key may lead into objects.
fn texts_under(object: &Map<String, Value>, key: &str) -> Vec<String> {
    let under = |name| object.iter().find(|(it, _)| names_column(it, name)).map(|(_, value)| value);
    let values = match (under(key), key.split_once('.')) {
        (Some(Value::Array(list)), _) => &list[..],
        (Some(value), _) => std::slice::from_ref(value),
        (None, Some((outer, rest))) => {
            let inner = under(outer).and_then(Value::as_object);
            return inner.map_or(Vec::new(), |inner| texts_under(inner, rest));
        }
        (None, None) => &[],
    };
    let texts = values.iter().filter_map(Value::as_str).map(trim);
    texts.filter(|text| !text.is_empty()).map(str::to_owned).collect()
}

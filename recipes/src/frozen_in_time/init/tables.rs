//! Finds the user's table of clips, and holds some of them out.

use std::collections::HashSet;
use std::path::{Path, PathBuf, absolute};

use anyhow::Result;
use baton_data::{Dataset, Source, Split};
use baton_trainer::bad_input;
use baton_trainer::error::OrBadInput;
use baton_trainer::text::{counted, printable};
use serde_json::json;
use tracing::warn;

const ENDINGS: [&str; 3] = ["csv", "tsv", "jsonl"];
/// Much else has this ending, so such a file counts only in a folder that has none of the others.
const LIST_ENDING: &str = "json";
const TRAINING_NAMES: [&str; 2] = ["train", "training"];
/// Validation picks the best checkpoint, so a set made for that comes before a test set.
const HELD_OUT_NAMES: [&str; 5] = ["val", "valid", "validation", "dev", "test"];
/// A contrast or a ranking needs at least two items, in each of the two sets.
const LEAST_ITEMS: usize = 4;

pub struct Item {
    /// The path is relative to the sets' folder, unless the clip lies outside it.
    pub path: PathBuf,
    pub captions: Vec<String>,
}

/// Holds the training set and the held-out one.
pub struct Sets {
    /// This path is absolute, as are those of the tables.
    pub folder: PathBuf,
    pub tables: [PathBuf; 2],
    pub items: [Vec<Item>; 2],
    /// It is set if the tables are still to be written.
    are_new: bool,
}

impl Sets {
    /// Takes the user's own split if the folder has one. New tables will lie beside the `config`.
    pub fn find(data: &Path, config: &Path) -> Result<Self> {
        let (data, config) = (absolute(data).or_bad_input()?, absolute(config).or_bad_input()?);
        let (folder, found) = match data.metadata() {
            Ok(file) if file.is_dir() => (data.clone(), tables_in(&data)?),
            Ok(_) => (data.parent().unwrap_or(&data).to_owned(), vec![data.clone()]),
            Err(error) => return Err(bad_input!("{}: {error}", data.display())),
        };
        let named = |names: &[&str]| {
            let is = |name: &str, table: &Path| {
                table.file_stem().is_some_and(|it| it.eq_ignore_ascii_case(name))
            };
            names.iter().find_map(|name| found.iter().find(|table| is(name, table))).cloned()
        };
        let new_tables =
            ["train.jsonl", "held-out.jsonl"].map(|ending| config.with_extension(ending));
        if let (Some(training), Some(held_out)) = (named(&TRAINING_NAMES), named(&HELD_OUT_NAMES)) {
            let [one, other] =
                [&training, &held_out].map(|table| read(&folder, table, LEAST_ITEMS / 2));
            let ((one, first_is_whole), (other, second_is_whole)) = (one?, other?);
            let (items, are_new) = ([one, other], !(first_is_whole && second_is_whole));
            warn_of_overlap(&items, &held_out);
            let tables = if are_new { new_tables } else { [training, held_out] };
            return Ok(Self { folder, tables, items, are_new });
        }
        let place = folder.display();
        let table = match &found[..] {
            [only] => only,
            [] => {
                return Err(bad_input!(
                    "{place} has no .csv, .tsv, .jsonl or .json table. Write one with the columns `path` and `caption`, \
                     and a row such as `dog.mp4,a dog runs on a beach`"
                ));
            }
            several => {
                let names = several.iter().filter_map(|table| table.file_name()).take(10);
                let names = Vec::from_iter(names.map(|name| printable(name.display()))).join(", ");
                return Err(bad_input!(
                    "{place} has several tables ({names}). Give one in place of the folder"
                ));
            }
        };
        let items = hold_out(read(&folder, table, LEAST_ITEMS)?.0);
        Ok(Self { folder, tables: new_tables, items, are_new: true })
    }

    /// Returns the deepest folder that has all the clips, which a table may name outside its own.
    pub fn clips_folder(&self) -> PathBuf {
        let clips = self.items.iter().flatten().map(|item| self.folder.join(&item.path));
        let folders = clips.filter_map(|clip| clip.parent()?.canonicalize().ok());
        let shared = |one: PathBuf, other: PathBuf| {
            one.iter().zip(&other).take_while(|(a, b)| a == b).map(|(part, _)| part).collect()
        };
        folders.reduce(shared).unwrap_or_else(|| self.folder.clone())
    }

    pub fn new_files(&self) -> impl Iterator<Item = &Path> {
        self.tables.iter().filter(|_| self.are_new).map(PathBuf::as_path)
    }

    pub fn write(&self) -> Result<()> {
        for (file, items) in self.new_files().zip(&self.items) {
            let mut lines = String::new();
            for Item { path, captions } in items {
                let line = |caption| {
                    format!("{}\n", json!({"path": path.to_string_lossy(), "caption": caption}))
                };
                lines.extend(captions.iter().map(line));
            }
            baton_trainer::files::write(file, lines)?;
        }
        Ok(())
    }
}

/// Lists a folder's tables, except hidden ones and those that an earlier `init` wrote.
fn tables_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        std::fs::read_dir(folder).map_err(|error| bad_input!("{}: {error}", folder.display()))?;
    let may_be_table = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_ours = name.ends_with(".train.jsonl") || name.ends_with(".held-out.jsonl");
        !name.starts_with(['.', '~']) && !is_ours
    };
    let has_ending =
        |path: &Path, known| path.extension().is_some_and(|end| end.eq_ignore_ascii_case(known));
    let (mut tables, others): (Vec<_>, Vec<_>) = (entries.flatten().map(|entry| entry.path()))
        .filter(may_be_table)
        .partition(|path| ENDINGS.iter().any(|known| has_ending(path, known)));
    if tables.is_empty() {
        // A config, or a camera's notes on a clip, is an object.
        let is_list =
            |path: &PathBuf| has_ending(path, &LIST_ENDING) && baton_data::is_json_list(path);
        tables.extend(others.into_iter().filter(is_list));
    }
    tables.sort();
    Ok(tables)
}

/// Returns the table's items whose files exist, and whether those are all. There must be at least
/// `least`.
fn read(folder: &Path, table: &Path, least: usize) -> Result<(Vec<Item>, bool)> {
    let source = Source::Manifest { data_dir: folder.to_owned(), manifest: table.to_owned() };
    let dataset = Dataset::open(&source, Split::Training)?;
    if let dropped @ [first, ..] = dataset.dropped_rows() {
        warn!("left out {}. The first is in {first}", counted(dropped.len(), "row"));
    }
    let (mut items, mut absent) = (Vec::new(), Vec::new());
    for (item, path) in (0..dataset.len()).filter_map(|item| Some((item, dataset.path(item)?))) {
        if path.is_file() {
            let captions = dataset.captions(item).map(str::to_owned).collect();
            items.push(Item {
                path: path.strip_prefix(folder).unwrap_or(&path).to_owned(),
                captions,
            });
        } else {
            absent.push(path);
        }
    }
    let table = table.display();
    if let Some(first) = absent.first() {
        let (files, first) = (counted(absent.len(), "file"), printable(first.display()));
        let found = format!("{table} names {files} that cannot be found, such as {first}");
        if absent.len() >= items.len() {
            return Err(bad_input!("{found}. Paths are taken from the table's folder"));
        }
        warn!("{found}. Training goes without them");
    }
    match items.len() >= least {
        true => Ok((items, absent.is_empty())),
        false => Err(bad_input!(
            "{table} has {}, and at least {least} are needed",
            counted(items.len(), "clip")
        )),
    }
}

/// Holds out a tenth of the items, or up to a fifth to have twenty, and at most a thousand. The
/// choice depends on the paths alone, so the order of rows does not matter and a clip's captions
/// stay together.
fn hold_out(mut items: Vec<Item>) -> [Vec<Item>; 2] {
    let count = (items.len() / 10).clamp((items.len() / 5).clamp(2, 20), 1000);
    items.sort_by_cached_key(|item| {
        *blake3::hash(item.path.as_os_str().as_encoded_bytes()).as_bytes()
    });
    let mut sets = [items.split_off(count), items];
    sets.iter_mut().for_each(|set| set.sort_by(|a, b| a.path.cmp(&b.path)));
    sets
}

fn warn_of_overlap([training, held_out]: &[Vec<Item>; 2], table: &Path) {
    let trained: HashSet<_> = training.iter().map(|item| &item.path).collect();
    let shared = held_out.iter().filter(|item| trained.contains(&item.path)).count();
    if shared > 0 {
        let (table, clips) = (table.display(), counted(shared, "clip"));
        warn!("{table} shares {clips} with the training set, so its scores will flatter");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held_out(numbers: impl Iterator<Item = usize>) -> Vec<PathBuf> {
        let item = |number| Item { path: format!("{number}.mp4").into(), captions: Vec::new() };
        let [_, held_out] = hold_out(numbers.map(item).collect());
        held_out.into_iter().map(|item| item.path).collect()
    }

    #[test]
    fn the_held_out_part_grows_with_the_set_and_ignores_its_order() {
        assert_eq!(
            [4, 33, 150, 900, 20_000].map(|size| held_out(0..size).len()),
            [2, 6, 20, 90, 1000]
        );
        assert_eq!(held_out(0..50), held_out((0..50).rev()));
    }
}

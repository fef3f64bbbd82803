//! Tells in which form the user's data is, and whether it comes with a split of its own.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_data::{Source, is_coco, media, storage};
use baton_trainer::text::printable;
use baton_trainer::{bad_input, files};

use crate::frozen_in_time::config::of_shards;
use crate::frozen_in_time::prepare;

const TABLE_ENDINGS: [&str; 3] = ["csv", "tsv", "jsonl"];
const TRAINING_NAMES: [&str; 2] = ["train", "training"];
/// Validation picks the best checkpoint, so a set made for that comes before a test set.
const HELD_OUT_NAMES: [&str; 6] = ["val", "valid", "validation", "dev", "inference", "test"];
/// Hugging Face's table has this name.
const METADATA: &str = "metadata";

/// Returns the set to train on, and the held-out one if the data has its own. `data` is absolute, or
/// in a bucket.
pub fn find(data: &Path) -> Result<(Source, Option<Source>)> {
    let folder = data.parent().unwrap_or(data).to_owned();
    if has_ending(data, "tar") && !files::is_folder(data)? {
        let name = data.file_name().map(|name| name.to_string_lossy().into());
        return Ok((of_shards(folder, name), None));
    }
    if storage::is_remote(data) {
        let files =
            storage::files(data).map_err(|error| bad_input!("{}: {error}", data.display()))?;
        let fix = "`init` reads only shards from a bucket, so run it on a copy or write the config by hand";
        return shards(data, &files)
            .ok_or_else(|| bad_input!("{} has no .tar file. {fix}", data.display()));
    }
    match data.metadata() {
        Ok(file) if file.is_dir() => in_folder(data),
        Ok(_) if has_ending(data, "json") && is_coco(data) => Ok((coco(data), None)),
        Ok(_) => Ok((table(data), None)),
        Err(error) => Err(bad_input!("{}: {error}", data.display())),
    }
}

fn in_folder(folder: &Path) -> Result<(Source, Option<Source>)> {
    let entries = entries(folder)?;
    let is_named =
        |path: &Path, name: &str| path.file_stem().is_some_and(|it| it.eq_ignore_ascii_case(name));
    let tables = tables(&entries);
    if let Some([training, held_out]) = split(&tables, is_named) {
        return Ok((table(training), Some(table(held_out))));
    }
    if let Some(metadata) = tables.iter().find(|table| is_named(table, METADATA)) {
        return Ok((table(metadata), None));
    }
    if !tables.is_empty() {
        return Ok((table(only(folder, "tables", &tables)?), None));
    }
    let annotations = coco_files(folder, &entries);
    if let Some([training, held_out]) = split(&annotations, has_word) {
        return Ok((coco(training), Some(coco(held_out))));
    }
    if !annotations.is_empty() {
        return Ok((coco(only(folder, "files of captions", &annotations)?), None));
    }
    let folders = Vec::from_iter(entries.into_iter().filter(|entry| entry.is_dir()));
    if let Some([training, held_out]) = split(&folders, is_named) {
        return Ok((in_folder(training)?.0, Some(in_folder(held_out)?.0)));
    }
    if let [only] = &folders[..]
        && TRAINING_NAMES.iter().any(|name| is_named(only, name))
    {
        return in_folder(only);
    }
    let files =
        storage::files(folder).map_err(|error| bad_input!("{}: {error}", folder.display()))?;
    shards(folder, &files).or_else(|| Some((without_table(folder, &files)?, None))).ok_or_else(|| {
        bad_input!(
            "{} has no .csv, .tsv, .jsonl or .json table, no .tar shards, no .txt or .json beside its clips, \
             and no folder for each class. Write a table with the columns `path` and `caption`, and a row \
             such as `dog.mp4,a dog runs on a beach`",
            folder.display()
        )
    })
}

/// Lists what is in a folder, except what is hidden and the tables that an earlier `init` wrote.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries =
        std::fs::read_dir(folder).map_err(|error| bad_input!("{}: {error}", folder.display()))?;
    let is_users = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_ours = name.ends_with(".train.jsonl") || name.ends_with(".held-out.jsonl");
        !name.starts_with(['.', '~']) && !is_ours
    };
    let mut entries = Vec::from_iter(entries.flatten().map(|entry| entry.path()).filter(is_users));
    entries.sort();
    Ok(entries)
}

/// Much else ends in `.json`, so such a file counts only if it is a list and there is no other table.
fn tables(entries: &[PathBuf]) -> Vec<PathBuf> {
    let those = |test: &dyn Fn(&Path) -> bool| {
        Vec::from_iter(entries.iter().filter(|it| test(it)).cloned())
    };
    let plain = those(&|path| TABLE_ENDINGS.iter().any(|known| has_ending(path, known)));
    if plain.is_empty() {
        those(&|path| has_ending(path, "json") && baton_data::is_json_list(path))
    } else {
        plain
    }
}

/// Looks among a folder's `entries` and in its `annotations`.
fn coco_files(folder: &Path, entries: &[PathBuf]) -> Vec<PathBuf> {
    let inner = self::entries(&folder.join("annotations")).unwrap_or_default();
    let clips: HashSet<_> =
        entries.iter().filter(|it| media::is_media(it)).map(|it| it.with_extension("")).collect();
    let may_be =
        |path: &&PathBuf| has_ending(path, "json") && !clips.contains(&path.with_extension(""));
    let mut files = Vec::from_iter(entries.iter().chain(&inner).filter(may_be).cloned());
    // COCO's files of boxes lie beside those of captions, and are slow to parse.
    if files.iter().any(|file| has_word(file, "captions")) {
        files.retain(|file| has_word(file, "captions"));
    }
    files.retain(|file| is_coco(file));
    files
}

/// Takes the shards among a folder's `files`, split by their names or their folders' if those tell.
fn shards(folder: &Path, files: &[PathBuf]) -> Option<(Source, Option<Source>)> {
    let records = files.iter().filter(|file| file.ends_with(prepare::RECORD));
    let prepared = Vec::from_iter(records.filter_map(|it| it.parent()).filter(|&it| it != folder));
    let is_copy = |file: &Path| prepared.iter().any(|copies| file.starts_with(copies));
    let shards = files.iter().filter(|file| has_ending(file, "tar") && !is_copy(file));
    let shards = Vec::from_iter(shards.filter_map(|file| file.strip_prefix(folder).ok()));
    let named = |name: &&str| {
        let own =
            shards.iter().filter(|shard| shard.iter().any(|part| has_word(part.as_ref(), name)));
        let own = own.map(|shard| shard.to_str().filter(|it| !it.contains(['{', '}', ',', '*'])));
        let own = own.collect::<Option<Vec<_>>>().filter(|own| !own.is_empty())?;
        Some(match own.iter().all(|shard| shard.starts_with(&format!("{name}/"))) {
            true => of_shards(folder.join(name), None),
            false => of_shards(folder.to_owned(), Some(format!("{{{}}}", own.join(",")))),
        })
    };
    match TRAINING_NAMES.iter().find_map(named).zip(HELD_OUT_NAMES.iter().find_map(named)) {
        Some((training, held_out)) => {
            let is_named = |shard: &&&Path| {
                let has = |name: &&str| shard.iter().any(|part| has_word(part.as_ref(), name));
                TRAINING_NAMES.iter().chain(&HELD_OUT_NAMES).any(has)
            };
            if let Some(other) = shards.iter().find(|shard| !is_named(shard)) {
                let other = printable(other.display());
                tracing::warn!(
                    "shards that are named for neither training nor validation are left out, such as {other}"
                );
            }
            Some((training, Some(held_out)))
        }
        None => (!shards.is_empty()).then(|| (of_shards(folder.to_owned(), None), None)),
    }
}

/// Takes captions from beside the clips if a good part has them, and else from two or more folders' names.
fn without_table(folder: &Path, files: &[PathBuf]) -> Option<Source> {
    let (clips, others): (Vec<_>, Vec<_>) = files.iter().partition(|file| media::is_media(file));
    let notes = others
        .into_iter()
        .filter(|it| ["txt", "text", "caption", "json"].iter().any(|end| has_ending(it, end)));
    let stem = |file: &Path| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        file.with_file_name(name.split('.').next().unwrap_or_default())
    };
    let noted: HashSet<_> = notes.map(|file| stem(file)).collect();
    let with_notes = clips.iter().filter(|clip| noted.contains(&stem(clip))).count();
    let classes: HashSet<_> =
        clips.iter().filter_map(|it| it.parent()).filter(|&it| it != folder).collect();
    match (with_notes, classes.len()) {
        (0, ..2) => None,
        (_, 2..) if 4 * with_notes < clips.len() => Some(Source::ClassFolders(folder.to_owned())),
        _ => Some(Source::Folder(folder.to_owned())),
    }
}

/// Finds the one for training and the one to hold out among these, by what they are `called`.
fn split(all: &[PathBuf], called: impl Fn(&Path, &str) -> bool) -> Option<[&PathBuf; 2]> {
    let first =
        |names: &[&str]| names.iter().find_map(|name| all.iter().find(|it| called(it, name)));
    Some([first(&TRAINING_NAMES)?, first(&HELD_OUT_NAMES)?]).filter(|[one, other]| one != other)
}

fn only<'a>(folder: &Path, what: &str, found: &'a [PathBuf]) -> Result<&'a Path> {
    if let [only] = found {
        return Ok(only);
    }
    let names = found.iter().filter_map(|file| file.file_name()).take(10);
    let names = Vec::from_iter(names.map(|name| printable(name.display()))).join(", ");
    Err(bad_input!(
        "{} has several {what} ({names}). Give one in place of the folder",
        folder.display()
    ))
}

fn table(file: &Path) -> Source {
    Source::Manifest {
        data_dir: file.parent().unwrap_or(file).to_owned(),
        manifest: file.to_owned(),
    }
}

fn coco(file: &Path) -> Source {
    let folder = file.parent().unwrap_or(file);
    let above = folder.parent().filter(|_| folder.ends_with("annotations"));
    Source::Coco { data_dir: above.unwrap_or(folder).to_owned(), annotations: file.to_owned() }
}

fn has_ending(path: &Path, ending: &str) -> bool {
    path.extension().is_some_and(|it| it.eq_ignore_ascii_case(ending))
}

/// Tells whether a run of letters in the file's name is this word, as `val` is in `captions_val2017.json`.
fn has_word(path: &Path, word: &str) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.split(|letter: char| !letter.is_alphabetic()).any(|run| run.eq_ignore_ascii_case(word))
}

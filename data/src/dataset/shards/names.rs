//! Lists the shards that a folder has or a pattern names.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::{Error, Result, storage};

const MAX_SHARDS: usize = 1_000_000;
/// This file marks a folder that `baton prepare` has written.
const PREPARED: &str = "prepare.json";

/// Lists a folder's `.tar` files by path, or the names of a pattern in its order. Prepared shards in a
/// subfolder are left out, since they repeat the samples from which they were made.
pub(super) fn list(folder: &Path, pattern: Option<&str>) -> Result<Vec<PathBuf>> {
    if let Some(pattern) = pattern {
        let names =
            expand(pattern).map_err(|why| Error::new(format!("`shards` is {pattern}; {why}")))?;
        return Ok(names.iter().map(|name| folder.join(name)).collect());
    }
    let files = storage::files(folder).map_err(|error| Error::in_file(folder, error))?;
    let ends_with = |file: &Path, ending| file.to_string_lossy().to_lowercase().ends_with(ending);
    let (shards, others): (Vec<_>, _) = files.into_iter().partition(|file| ends_with(file, ".tar"));
    let marks = others.iter().filter(|file| file.ends_with(PREPARED));
    let prepared: HashSet<_> =
        marks.filter_map(|mark| mark.parent()).filter(|&it| it != folder).collect();
    let (copies, shards): (Vec<_>, Vec<_>) =
        shards.into_iter().partition(|shard| shard.ancestors().any(|it| prepared.contains(it)));
    if !shards.is_empty() {
        return Ok(shards);
    }
    if let Some(place) = copies.first().and_then(|copy| copy.parent()) {
        let fix = format!("to read those, set `data_dir` to a folder such as {}", place.display());
        return Err(Error::in_file(folder, format!("it has only prepared shards; {fix}")));
    }
    Err(match others.iter().find(|file| ends_with(file, ".tar.gz") || ends_with(file, ".tgz")) {
        Some(packed) => Error::in_file(packed, super::scan::COMPRESSED),
        None => Error::in_file(folder, "it has no .tar file; check `data_dir`"),
    })
}

/// Expands braces as a shell and WebDataset do: `{08..10}` counts, and `{a,b}` lists.
fn expand(pattern: &str) -> std::result::Result<Vec<String>, String> {
    const FORM: &str = "write it as train-{00000..00099}.tar, or leave it out for all .tar files";
    let too_many = || format!("the limit is {MAX_SHARDS} shards");
    let (mut names, mut rest) = (vec![String::new()], pattern);
    if pattern.contains('*') {
        return Err(FORM.into());
    }
    while let Some((before, inside)) = rest.split_once('{') {
        let (inside, after) =
            inside.split_once('}').filter(|it| !it.0.contains('{')).ok_or(FORM)?;
        let choices: Vec<_> = match inside.split_once("..") {
            None => inside.split(',').map(|choice| choice.trim().to_owned()).collect(),
            Some((first, last)) => {
                let width = first.len();
                match (first.parse::<usize>(), last.parse::<usize>()) {
                    (Ok(first), Ok(last)) if first <= last && last - first >= MAX_SHARDS => {
                        return Err(too_many());
                    }
                    (Ok(first), Ok(last)) if first <= last && width <= 20 => {
                        (first..=last).map(|number| format!("{number:0width$}")).collect()
                    }
                    _ => return Err(FORM.into()),
                }
            }
        };
        if names.len() * choices.len() > MAX_SHARDS {
            return Err(too_many());
        }
        let longer = names
            .iter()
            .flat_map(|name| choices.iter().map(move |it| format!("{name}{before}{it}")));
        (names, rest) = (longer.collect(), after);
    }
    Ok(names.into_iter().map(|name| name + rest).collect())
}

#[test]
fn braces_count_and_list() {
    assert_eq!(
        expand("{a,b}-{09..10}.tar").unwrap(),
        ["a-09.tar", "a-10.tar", "b-09.tar", "b-10.tar"]
    );
    assert_eq!(expand("{9..10}").unwrap(), ["9", "10"]);
    for pattern in ["{1..", "{2..1}", "{a..b}", "*.tar", "{0..9999999999}", "{0..9999}{0..9999}"] {
        assert!(expand(pattern).is_err(), "{pattern}");
    }
}

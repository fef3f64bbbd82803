//! Makes a training set and a held-out one of the user's data.
//!
//! Shards, and tables that are split already, are used where they are. All else is listed in two new tables.

use std::collections::HashSet;
use std::path::{Path, PathBuf, absolute};

use anyhow::Result;
use baton_data::{Columns, Dataset, Item, Location, Segment, Source, Split, media, storage};
use baton_trainer::bad_input;
use baton_trainer::config::literal_path;
use baton_trainer::error::OrBadInput;
use baton_trainer::text::{counted, printable};
use serde_json::{Map, Value, json};
use tracing::{info, warn};

use super::forms;
use crate::frozen_in_time::loading::left_out;

/// A contrast or a ranking needs at least two items, in each of the two sets.
const LEAST_ITEMS: usize = 4;
const SAMPLE_ITEMS: usize = 256;

pub struct Sets {
    /// These are the training set and the held-out one.
    pub parts: [Part; 2],
    /// This is the deepest folder that has all the clips. Shards have none.
    pub clips_folder: Option<PathBuf>,
    /// These tables are still to be written, each with its text.
    new_tables: Vec<(PathBuf, String)>,
}

pub struct Part {
    pub len: usize,
    pub most_captions: usize,
    pub has_only_pictures: bool,
    /// It is set if the captions repeat as class labels do.
    pub has_labels: bool,
    /// These items are spread over the set.
    pub sample: Vec<Item>,
    /// These keys point a loader at the set.
    pub keys: Map<String, Value>,
}

/// A row is an item of a file that exists.
#[derive(Clone)]
struct Row {
    /// The path is relative to the sets' folder, unless the clip lies outside it.
    path: PathBuf,
    segment: Option<Segment>,
    captions: Vec<String>,
}

impl Sets {
    /// Takes the user's own split if the data has one. New tables will lie beside the `config`.
    pub fn find(data: &Path, config: &Path, columns: &Columns) -> Result<Self> {
        let data = if storage::is_remote(data) {
            data.to_owned()
        } else {
            absolute(data).or_bad_input()?
        };
        let (training, held_out) = forms::find(&data)?;
        let are_shards = |source: &Source| matches!(source, Source::WebDataset { .. });
        match (are_shards(&training), held_out.as_ref().map(are_shards)) {
            (true, None | Some(true)) => {
                return Self::of_shards(&training, held_out.as_ref(), columns);
            }
            (false, None | Some(false)) => {}
            _ => {
                return Err(bad_input!(
                    "only one part of {} is in shards. Give the part to train on",
                    data.display()
                ));
            }
        }
        let folder = match &training {
            Source::Manifest { data_dir, .. } | Source::Coco { data_dir, .. } if !data.is_dir() => {
                data_dir
            }
            _ => &data,
        };
        let (rows, own_tables) = match &held_out {
            None => (hold_out(read(&training, folder, columns, LEAST_ITEMS)?.0), None),
            Some(held_out) => {
                let [one, other] =
                    [&training, held_out].map(|it| read(it, folder, columns, LEAST_ITEMS / 2));
                let ((one, first_table), (other, second_table)) = (one?, other?);
                let rows = [one, other];
                warn_of_overlap(&rows, place(held_out));
                (rows, first_table.zip(second_table).map(<[_; 2]>::from))
            }
        };
        let (config, mut new_tables) = (absolute(config).or_bad_input()?, Vec::new());
        let tables = own_tables.unwrap_or_else(|| {
            let tables =
                ["train.jsonl", "held-out.jsonl"].map(|ending| config.with_extension(ending));
            new_tables.extend(tables.iter().cloned().zip(rows.iter().map(|rows| table_of(rows))));
            tables
        });
        let [training, held_out] = [0, 1].map(|at| Part::of_rows(&rows[at], folder, &tables[at]));
        Ok(Self {
            parts: [training?, held_out?],
            clips_folder: clips_folder(&rows, folder),
            new_tables,
        })
    }

    fn of_shards(training: &Source, held_out: Option<&Source>, columns: &Columns) -> Result<Self> {
        let open = |source, least| -> Result<Dataset> {
            let dataset = open(source, columns)?;
            check_enough(place(source), dataset.len(), least).map(|()| dataset)
        };
        let parts = match held_out {
            Some(held_out) => [training, held_out]
                .map(|it| Part::of_shards(it, &open(it, LEAST_ITEMS / 2)?, columns)),
            None => {
                let whole = open(training, LEAST_ITEMS)?;
                let count = held_out_count(whole.len());
                [Split::Training, Split::Inference].map(|split| {
                    let mut part =
                        Part::of_shards(training, &whole.clone().hold_out(count, split)?, columns)?;
                    part.keys.insert("hold_out".into(), count.into());
                    Ok(part)
                })
            }
        };
        let [training, held_out] = parts;
        Ok(Self { parts: [training?, held_out?], clips_folder: None, new_tables: Vec::new() })
    }

    pub fn new_files(&self) -> impl Iterator<Item = &Path> {
        self.new_tables.iter().map(|(file, _)| &**file)
    }

    pub fn write(&self) -> Result<()> {
        self.new_tables.iter().try_for_each(|(file, text)| baton_trainer::files::write(file, text))
    }
}

impl Part {
    fn of_rows(rows: &[Row], folder: &Path, table: &Path) -> Result<Self> {
        let item = |Row { path, segment, captions }: &Row| {
            let mut location = Location::from(folder.join(path));
            location.segment = *segment;
            Item { location: Some(location), captions: captions.clone() }
        };
        let mut keys = Map::new();
        keys.insert("data_dir".into(), literal_path(folder)?.into());
        keys.insert("manifest".into(), literal_path(table)?.into());
        if rows.iter().any(|row| row.segment.is_some()) {
            keys.insert("segments".into(), true.into());
        }
        Ok(Self {
            len: rows.len(),
            most_captions: rows.iter().map(|row| row.captions.len()).max().unwrap_or(1),
            has_only_pictures: rows.iter().all(|row| media::is_image(&row.path)),
            has_labels: are_labels(rows.iter().flat_map(|row| &row.captions)),
            sample: rows.iter().step_by(rows.len().div_ceil(SAMPLE_ITEMS)).map(item).collect(),
            keys,
        })
    }

    fn of_shards(source: &Source, dataset: &Dataset, columns: &Columns) -> Result<Self> {
        let mut keys = Map::new();
        keys.insert("dataset_name".into(), "WebDataset".into());
        keys.insert("data_dir".into(), literal_path(place(source))?.into());
        if let Source::WebDataset { shards: Some(pattern), .. } = source {
            keys.insert("shards".into(), pattern.clone().into());
        }
        for (key, name) in [("path", &columns.path), ("caption", &columns.caption)] {
            name.iter().for_each(|name| {
                keys.entry("columns").or_insert(json!({}))[key] = name.clone().into()
            });
        }
        let sample = (0..dataset.len()).step_by(dataset.len().div_ceil(SAMPLE_ITEMS));
        let sample = sample.map(|item| dataset.item(item)).collect::<Result<Vec<_>, _>>()?;
        // In a set that is sorted by class, only neighbours share a label.
        let first = dataset.items().take(SAMPLE_ITEMS).collect::<Result<Vec<_>, _>>()?;
        Ok(Self {
            len: dataset.len(),
            most_captions: dataset.most_captions(),
            has_only_pictures: dataset.has_only_images(),
            has_labels: [&sample, &first]
                .iter()
                .any(|items| are_labels(items.iter().flat_map(|it| &it.captions))),
            sample,
            keys,
        })
    }
}

/// Tells whether over a tenth of the captions repeat an earlier one.
fn are_labels<'a>(captions: impl Iterator<Item = &'a String> + Clone) -> bool {
    10 * HashSet::<_>::from_iter(captions.clone()).len() < 9 * captions.count()
}

/// Returns the file or folder by which messages name a source.
fn place(source: &Source) -> &Path {
    match source {
        Source::Manifest { manifest: file, .. } | Source::Coco { annotations: file, .. } => file,
        Source::WebDataset { data_dir: folder, .. }
        | Source::Folder(folder)
        | Source::ClassFolders(folder) => folder,
        _ => unreachable!("`init` finds no other form"),
    }
}

/// Opens a source, with segments if it has times, and says how it is read and what is left out.
fn open(source: &Source, columns: &Columns) -> Result<Dataset> {
    let mut dataset = Dataset::open_with(source, Split::Training, columns)?;
    let mut form = match source {
        Source::Folder(_) => Some("the .txt or .json file beside each clip"),
        Source::ClassFolders(_) => Some("the name of each clip's folder"),
        _ => None,
    };
    if dataset.unused_times().is_some() {
        let mut columns = columns.clone();
        columns.segments = Some(true);
        dataset = Dataset::open_with(source, Split::Training, &columns).map_err(|error| {
            bad_input!("{error}. If these are no times within the video, give --no-segments")
        })?;
        form = Some("each row's segment, from `start` to `end`");
    }
    form.iter()
        .for_each(|form| info!("Of {}, Baton takes {form}", printable(place(source).display())));
    if let Some((what, first)) = left_out(&dataset) {
        warn!("left out {what}. The first is in {first}");
    }
    Ok(dataset)
}

/// Returns the items whose files exist, of which there must be at least `least`. It also returns the
/// source's table, if a loader can use that as it is.
fn read(
    source: &Source,
    folder: &Path,
    columns: &Columns,
    least: usize,
) -> Result<(Vec<Row>, Option<PathBuf>)> {
    let (mut rows, mut absent) = (Vec::new(), Vec::new());
    for item in open(source, columns)?.items() {
        let Item { location, captions } = item?;
        match location {
            Some(Location { file, segment, .. }) if file.is_file() => {
                rows.push(Row {
                    path: file.strip_prefix(folder).unwrap_or(&file).to_owned(),
                    segment,
                    captions,
                });
            }
            location => absent.extend(location.map(|location| location.file)),
        }
    }
    if let Some(first) = absent.first() {
        let (files, first) = (counted(absent.len(), "file"), printable(first.display()));
        let found = format!(
            "{} names {files} that cannot be found, such as {first}",
            place(source).display()
        );
        if absent.len() >= rows.len() {
            return Err(bad_input!("{found}. Paths are taken from the table's folder"));
        }
        warn!("{found}. Training goes without them");
    }
    check_enough(place(source), rows.len(), least)?;
    let is_table_here = matches!(source, Source::Manifest { data_dir, .. } if data_dir == folder);
    let is_usable = is_table_here && absent.is_empty() && *columns == Columns::default();
    Ok((rows, is_usable.then(|| place(source).to_owned())))
}

fn check_enough(place: &Path, items: usize, least: usize) -> Result<()> {
    match items >= least {
        true => Ok(()),
        false => Err(bad_input!(
            "{} has {}, and at least {least} are needed",
            place.display(),
            counted(items, "clip")
        )),
    }
}

/// It is a tenth of the items, or up to a fifth to have twenty, and at most a thousand.
fn held_out_count(items: usize) -> usize {
    (items / 10).clamp((items / 5).clamp(2, 20), 1000)
}

/// The choice depends on the paths alone, so the order of rows does not matter and a clip's captions
/// stay together. So do a video's segments, unless that would hold out over half of all.
fn hold_out(mut rows: Vec<Row>) -> [Vec<Row>; 2] {
    rows.sort_by_cached_key(|row| {
        (*blake3::hash(row.path.as_os_str().as_encoded_bytes()).as_bytes(), row.segment)
    });
    let least = held_out_count(rows.len());
    let whole_files = (least..=rows.len() / 2).find(|&at| rows[at - 1].path != rows[at].path);
    let mut sets = [rows.split_off(whole_files.unwrap_or(least)), rows];
    sets.iter_mut().for_each(|set| set.sort_by(|a, b| a.path.cmp(&b.path)));
    sets
}

fn table_of(rows: &[Row]) -> String {
    let mut lines = String::new();
    for Row { path, segment, captions } in rows {
        for caption in captions {
            let mut line = json!({"path": path.to_string_lossy(), "caption": caption});
            if let Some(segment) = segment {
                [line["start"], line["end"]] = segment.seconds().map(Into::into);
            }
            lines += &format!("{line}\n");
        }
    }
    lines
}

/// A table may name clips outside its own folder.
fn clips_folder(rows: &[Vec<Row>; 2], folder: &Path) -> Option<PathBuf> {
    let folders: HashSet<_> = rows.iter().flatten().filter_map(|row| row.path.parent()).collect();
    let shared = |one: PathBuf, other: PathBuf| {
        one.iter().zip(&other).take_while(|(a, b)| a == b).map(|(part, _)| part).collect()
    };
    folders.into_iter().filter_map(|inner| folder.join(inner).canonicalize().ok()).reduce(shared)
}

fn warn_of_overlap([training, held_out]: &[Vec<Row>; 2], table: &Path) {
    let trained: HashSet<_> = training.iter().map(|row| (&row.path, row.segment)).collect();
    let shared = held_out.iter().filter(|row| trained.contains(&(&row.path, row.segment))).count();
    if shared > 0 {
        let (table, clips) = (table.display(), counted(shared, "clip"));
        warn!("{table} shares {clips} with the training set, so its scores will flatter");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn held_out(numbers: impl Iterator<Item = usize>) -> Vec<PathBuf> {
        let row = |number| Row {
            path: format!("{number}.mp4").into(),
            segment: None,
            captions: Vec::new(),
        };
        let [_, held_out] = hold_out(numbers.map(row).collect());
        held_out.into_iter().map(|row| row.path).collect()
    }

    #[test]
    fn the_held_out_part_grows_with_the_set_and_ignores_its_order() {
        assert_eq!(
            [4, 33, 150, 900, 20_000].map(|size| held_out(0..size).len()),
            [2, 6, 20, 90, 1000]
        );
        assert_eq!(held_out(0..50), held_out((0..50).rev()));
    }

    #[test]
    fn the_segments_of_a_video_stay_together_where_they_can() {
        assert_eq!(held_out((0..70).map(|segment| segment / 5)).len(), 15);
        assert_eq!(held_out([0; 70].into_iter()).len(), 14);
    }
}

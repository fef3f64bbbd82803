//! Keeps an index on disk, as a folder with the embeddings, and with all that a search needs of the
//! model.
//!
//! The model's files are written once, and the one file of embeddings is replaced whole. So an index
//! can be searched while it grows, and after a crash. Every file has a checksum, but for format 1's.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_data::Fingerprint;
use baton_data::storage::drafts;
use baton_runtime::TensorFile;
use baton_stages::weights::Weights;
use baton_trainer::error::OrBadInput;
use baton_trainer::{bad_input, files};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tracing::warn;

use super::folder::Stamp;
use crate::frozen_in_time::config::MAX_LAYERS;

const FORMAT_VERSION: u64 = 2;
const DESCRIPTION: &str = "index.json";
const TEXT_WEIGHTS: &str = "text.safetensors";
const TOKENIZER: &str = "tokenizer.json";
const VIDEOS: &str = "videos.safetensors";
/// A file's own checksum has this key, in the description and in the embeddings' metadata.
const CHECKSUM: &str = "checksum";
const MISMATCH: &str = "it does not match its checksum";
/// `videos.safetensors` has these tensors, and its checksum takes them in this order.
const TENSORS: [&str; 4] = ["video", "stamps", "paths", "folder"];

pub struct IndexFolder {
    path: PathBuf,
    pub model: IndexModel,
    /// These are the checksums of the text tower's files, by name. It is `None` in format 1.
    checksums: Option<BTreeMap<String, String>>,
}

/// Holds the right to write an index, which lasts until it is dropped.
pub struct IndexLock {
    path: PathBuf,
    description: File,
}

/// Names a file of the index, and what is wrong with it.
#[derive(Debug, thiserror::Error)]
#[error("{} is damaged: {}", .0.display(), .1)]
struct Damage(PathBuf, String);

/// Describes the model that an index was made with.
#[derive(Serialize, Deserialize)]
pub struct IndexModel {
    /// The model was here when the index was made. Nothing is read from there.
    pub checkpoint: String,
    /// This hashes the weights of both towers.
    pub fingerprint: String,
    /// These settings also decide an embedding.
    pub settings: Map<String, Value>,
    pub text: TextSizes,
}

#[derive(Serialize, Deserialize)]
pub struct TextSizes {
    pub vocabulary: i64,
    pub positions: i64,
    pub width: i64,
    pub hidden: i64,
    pub heads: i64,
    pub layers: usize,
    pub epsilon: f64,
    pub max_tokens: usize,
    pub projects: bool,
    pub embedding_width: usize,
}

#[derive(Default)]
pub struct Videos {
    /// This path is absolute.
    pub folder: PathBuf,
    /// Each path is relative to the folder, and has its file's stamp and unit-length embedding.
    pub files: BTreeMap<PathBuf, (Stamp, Vec<f32>)>,
}

impl IndexFolder {
    pub fn open(path: &Path) -> Result<Self> {
        refuse_foreign(path)?;
        Self::read(path)?.map_err(Damage::refusal)
    }

    fn read(path: &Path) -> Result<Result<Self, Damage>> {
        let file = path.join(DESCRIPTION);
        let description = read_json(&file);
        if let Ok(Some(version)) = description.as_ref().map(|it| it["format_version"].as_u64())
            && version > FORMAT_VERSION
        {
            return Err(bad_input!("{}: format {version} needs a newer Baton", file.display()));
        }
        let parse = |mut description: Value| {
            let stated = description.as_object_mut().and_then(|keys| keys.shift_remove(CHECKSUM));
            let mut checksums = None;
            if stated.is_some() || description["format_version"] != 1 {
                ensure!(stated == Some(checksum_of(&description).into()), MISMATCH);
                checksums = Some(BTreeMap::deserialize(&description["files"])?);
            }
            let model = IndexModel::deserialize(description)?;
            ensure!(model.text.layers <= MAX_LAYERS, "`text.layers` is over {MAX_LAYERS}");
            Ok(Self { path: path.to_owned(), model, checksums })
        };
        Ok(description.and_then(parse).map_err(Damage::of(&file)))
    }

    pub fn text_weights(&self) -> Result<TensorFile> {
        TensorFile::open(&self.checked(TEXT_WEIGHTS).map_err(Damage::refusal)?).or_bad_input()
    }

    pub fn tokenizer(&self) -> Result<PathBuf> {
        self.checked(TOKENIZER).map_err(Damage::refusal)
    }

    fn checked(&self, name: &str) -> Result<PathBuf, Damage> {
        let file = self.path.join(name);
        let check = |checksums: &BTreeMap<_, _>| {
            ensure!(checksums.get(name) == Some(&checksum_of_file(&file)?), MISMATCH);
            Ok(())
        };
        self.checksums.iter().try_for_each(check).map_err(Damage::of(&file))?;
        Ok(file)
    }

    pub fn videos(&self) -> Result<Videos> {
        self.read_videos().map_err(Damage::refusal)
    }

    fn read_videos(&self) -> Result<Videos, Damage> {
        let file = self.path.join(VIDEOS);
        let read = || -> Result<_> {
            let bytes = fs::read(&file)?;
            let tensors = SafeTensors::deserialize(&bytes)?;
            let [values, stamps, paths, folder] = TENSORS.map(|name| tensors.tensor(name));
            let data @ [values, stamps, paths, folder] =
                [values?.data(), stamps?.data(), paths?.data(), folder?.data()];
            if self.checksums.is_some() {
                let (_, header) = SafeTensors::read_metadata(&bytes)?;
                let stated = header.metadata().as_ref().and_then(|notes| notes.get(CHECKSUM));
                ensure!(stated == Some(&self.checksum_of_videos(data)), MISMATCH);
            }
            let path = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
            let paths: Vec<_> = paths.split_inclusive(|&byte| byte == 0).collect();
            let (stamps, values) = (stamps.as_chunks().0, values.as_chunks().0);
            let width = self.model.text.embedding_width.max(1);
            let lengths = (3 * paths.len(), width.saturating_mul(paths.len()));
            ensure!((stamps.len(), values.len()) == lengths, "its tensors' lengths disagree");
            let is_finite = |&value| f32::from_le_bytes(value).is_finite();
            ensure!(values.iter().all(is_finite), "an embedding is not finite");
            let rows = stamps.as_chunks().0.iter().zip(values.chunks(width)).map(|(stamp, row)| {
                let embedding = row.iter().copied().map(f32::from_le_bytes).collect();
                (stamp.map(i64::from_le_bytes), embedding)
            });
            let paths = paths.into_iter().map(|ended| path(&ended[..ended.len() - 1]));
            Ok(Videos { folder: path(folder), files: paths.zip(rows).collect() })
        };
        if file.exists() { read().map_err(Damage::of(&file)) } else { Ok(Videos::default()) }
    }

    /// Replaces the file of embeddings. Only the holder of the lock may call it.
    pub fn save(&self, videos: &Videos) -> Result<()> {
        let (mut paths, mut stamps, mut values) = (Vec::new(), Vec::new(), Vec::new());
        for (path, (stamp, embedding)) in &videos.files {
            paths.extend(path.as_os_str().as_bytes().iter().chain(&[0]));
            stamps.extend(stamp.iter().flat_map(|number| number.to_le_bytes()));
            values.extend(embedding.iter().flat_map(|value| value.to_le_bytes()));
        }
        let (rows, folder) = (videos.files.len(), videos.folder.as_os_str().as_bytes());
        let tensors = [
            TensorView::new(Dtype::F32, vec![rows, self.model.text.embedding_width], &values)?,
            TensorView::new(Dtype::I64, vec![rows, 3], &stamps)?,
            TensorView::new(Dtype::U8, vec![paths.len()], &paths)?,
            TensorView::new(Dtype::U8, vec![folder.len()], folder)?,
        ];
        let checksum = self.checksum_of_videos(tensors.each_ref().map(TensorView::data));
        let notes = HashMap::from([(CHECKSUM.to_owned(), checksum)]);
        files::replace(&self.path.join(VIDEOS), |draft| {
            let named = TENSORS.into_iter().zip(tensors);
            Ok(safetensors::serialize_to_file(named, Some(notes), draft)?)
        })
    }

    /// Hashes the model along with the tensors, so that embeddings from another index do not pass.
    fn checksum_of_videos(&self, tensors: [&[u8]; 4]) -> String {
        let model =
            Fingerprint::of(json!([self.model.fingerprint, self.model.settings]).to_string());
        tensors.into_iter().fold(model, Fingerprint::with).to_string()
    }
}

impl IndexLock {
    /// Fails unless the place is vacant or an index.
    pub fn check_place(path: &Path) -> Result<()> {
        if holds_only(path, &[]) { Ok(()) } else { refuse_foreign(path) }
    }

    pub fn take(path: &Path) -> Result<Self> {
        Self::check_place(path)?;
        let mut options = File::options();
        options.write(true).create(true).truncate(false);
        let opened = fs::create_dir_all(path).and_then(|()| options.open(path.join(DESCRIPTION)));
        let description = opened.with_context(|| files::cannot_write(path)).or_bad_input()?;
        if !files::lock(&description, path) {
            return Err(bad_input!("another process is writing {}", path.display()));
        }
        Ok(Self { path: path.to_owned(), description })
    }

    /// Returns the index that is there, unless it is new or its description is damaged.
    pub fn existing(&self) -> Result<Option<IndexFolder>> {
        if self.description.metadata()?.len() == 0 {
            return Ok(None);
        }
        Ok(IndexFolder::read(&self.path)?.inspect_err(Damage::announce_repair).ok())
    }

    /// Makes it a whole index of `model` in the current format, with the embeddings that are sound.
    /// `existing` is of the same model.
    pub fn make_whole(
        &self,
        existing: Option<IndexFolder>,
        model: IndexModel,
        text: &Weights,
        tokenizer: &[u8],
    ) -> Result<(IndexFolder, Videos)> {
        let mut new =
            IndexFolder { path: self.path.clone(), model, checksums: Some(BTreeMap::new()) };
        let videos = existing.as_ref().unwrap_or(&new).read_videos();
        let videos = videos.inspect_err(Damage::announce_repair).unwrap_or_default();
        if let Some(index) = existing.filter(|index| index.checksums.is_some()) {
            let check = |name| index.checked(name).inspect_err(Damage::announce_repair).is_ok();
            if [TEXT_WEIGHTS, TOKENIZER].map(check) == [true; 2] {
                return Ok((index, videos));
            }
        }
        let [weights_file, tokenizer_file] =
            [TEXT_WEIGHTS, TOKENIZER].map(|name| self.path.join(name));
        files::replace(&weights_file, |draft| Ok(TensorFile::write(draft, text)?))?;
        files::write(&tokenizer_file, tokenizer)?;
        new.checksums = Some(BTreeMap::from([
            (TEXT_WEIGHTS.to_owned(), checksum_of_file(&weights_file)?),
            (TOKENIZER.to_owned(), checksum_of_file(&tokenizer_file)?),
        ]));
        // Format 1 reads these too, so a kill before the description is written loses none.
        new.save(&videos)?;
        self.describe(&new).with_context(|| files::cannot_write(&self.path))?;
        Ok((new, videos))
    }

    /// Writes the description in place, since the lock is on this file.
    fn describe(&self, index: &IndexFolder) -> Result<()> {
        let mut description = serde_json::to_value(&index.model)?;
        description["format_version"] = FORMAT_VERSION.into();
        description["files"] = json!(index.checksums);
        description[CHECKSUM] = checksum_of(&description).into();
        let text = format!("{description:#}\n");
        self.description.write_all_at(text.as_bytes(), 0)?;
        self.description.set_len(text.len() as u64)?;
        Ok(self.description.sync_all()?)
    }
}

impl Damage {
    fn of(file: &Path) -> impl FnOnce(anyhow::Error) -> Self {
        |why| Self(file.to_owned(), why.to_string())
    }

    fn refusal(self) -> anyhow::Error {
        bad_input!("{self}. Run `baton index` again to repair it")
    }

    fn announce_repair(&self) {
        warn!("{self}. It is made again");
    }
}

/// Fails unless `path` is an index, which is known by its description, or if that is damaged, by its
/// other files.
fn refuse_foreign(path: &Path) -> Result<()> {
    let file = path.join(DESCRIPTION);
    let is_described =
        read_json(&file).is_ok_and(|it| it["fingerprint"].is_string() && it["text"].is_object());
    let has_own_files = || {
        path.join(VIDEOS).is_file()
            && TensorFile::open(&path.join(TEXT_WEIGHTS)).is_ok_and(|it| it.is_from_baton())
    };
    let is_only_begun = || {
        file.metadata().is_ok_and(|it| it.len() == 0)
            && holds_only(path, &[DESCRIPTION, TEXT_WEIGHTS, TOKENIZER, VIDEOS])
    };
    match () {
        () if is_described || has_own_files() || is_only_begun() => Ok(()),
        () if path.exists() => {
            Err(bad_input!("{} is not an index that `baton index` wrote", path.display()))
        }
        () => Err(bad_input!("{} does not exist. `baton index` makes an index", path.display())),
    }
}

/// Tells whether a folder holds only drafts and these `names`. One that does not exist holds nothing.
fn holds_only(folder: &Path, names: &[&str]) -> bool {
    let is_known = |entry: fs::DirEntry| {
        drafts::is_draft(&entry.path()) || names.iter().any(|name| entry.file_name() == *name)
    };
    !folder.exists() || fs::read_dir(folder).is_ok_and(|entries| entries.flatten().all(is_known))
}

fn read_json(file: &Path) -> Result<Value> {
    Ok(serde_json::from_reader(std::io::BufReader::new(File::open(file)?))?)
}

fn checksum_of(description: &Value) -> String {
    Fingerprint::of(description.to_string()).to_string()
}

fn checksum_of_file(file: &Path) -> Result<String> {
    Ok(blake3::Hasher::new().update_reader(File::open(file)?)?.finalize().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lock_is_one_that_nfs_takes() {
        let index = tempfile::tempdir().unwrap();
        let held = IndexLock::take(index.path()).unwrap();
        held.description.set_len(0).expect("it is open for writing");
        let second = IndexLock::take(index.path()).map(drop);
        assert!(second.unwrap_err().to_string().contains("another process"));
    }
}

//! Keeps an index on disk, as a folder with the embeddings, and with all that a search needs of the
//! model.
//!
//! The model's files are written once, and the one file of embeddings is replaced whole. So an index
//! can be searched while it grows, and after a crash. Every file has a checksum, but for format 1's.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_data::Fingerprint;
use baton_data::storage::drafts;
use baton_runtime::TensorFile;
use baton_stages::frozen_in_time::Tower;
use baton_stages::weights::Weights;
use baton_trainer::error::OrBadInput;
use baton_trainer::{bad_input, files};
use safetensors::SafeTensors;
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::warn;

use super::rows::{Columns, Videos};
use super::sizes::IndexModel;

const FORMAT_VERSION: u64 = 2;
const DESCRIPTION: &str = "index.json";
const TEXT_WEIGHTS: &str = "text.safetensors";
const VIDEO_WEIGHTS: &str = "video-tower.safetensors";
const TOKENIZER: &str = "tokenizer.json";
const VIDEOS: &str = "videos.safetensors";
/// A file's own checksum has this key, in the description and in the embeddings' metadata.
const CHECKSUM: &str = "checksum";
const MISMATCH: &str = "it does not match its checksum";
const MODEL_FILES: [&str; 3] = [TEXT_WEIGHTS, VIDEO_WEIGHTS, TOKENIZER];

pub struct IndexFolder {
    path: PathBuf,
    pub model: IndexModel,
    /// These are the checksums of the model's files, by name. It is `None` in format 1.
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
            model.sizes()?;
            Ok(Self { path: path.to_owned(), model, checksums })
        };
        Ok(description.and_then(parse).map_err(Damage::of(&file)))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn weights(&self, tower: Tower) -> Result<TensorFile> {
        if tower == Tower::Video && self.model.video.is_none() {
            let (path, checkpoint) = (self.path.display(), &self.model.checkpoint);
            return Err(bad_input!(
                "{path} has no video tower to embed a picture or a clip with. Run `baton index` again \
                 with {checkpoint}, which adds it"
            ));
        }
        let name = if tower == Tower::Text { TEXT_WEIGHTS } else { VIDEO_WEIGHTS };
        TensorFile::open(&self.checked(name).map_err(Damage::refusal)?).or_bad_input()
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
            let columns = Columns::of(&SafeTensors::deserialize(&bytes)?)?;
            if self.checksums.is_some() {
                let (_, header) = SafeTensors::read_metadata(&bytes)?;
                let stated = header.metadata().as_ref().and_then(|notes| notes.get(CHECKSUM));
                ensure!(stated == Some(&self.checksum_of_videos(&columns)), MISMATCH);
            }
            columns.videos(self.model.text.embedding_width.max(1))
        };
        if file.exists() { read().map_err(Damage::of(&file)) } else { Ok(Videos::default()) }
    }

    /// Replaces the file of embeddings. Only the holder of the lock may call it.
    pub fn save(&self, videos: &Videos) -> Result<()> {
        let columns = videos.columns();
        let tensors = columns.tensors(self.model.text.embedding_width)?;
        let notes = HashMap::from([(CHECKSUM.to_owned(), self.checksum_of_videos(&columns))]);
        files::replace(&self.path.join(VIDEOS), |draft| {
            Ok(safetensors::serialize_to_file(tensors, Some(notes), draft)?)
        })
    }

    /// Hashes the model along with the tensors, so that embeddings from another index do not pass.
    fn checksum_of_videos(&self, Columns(tensors): &Columns<impl AsRef<[u8]>>) -> String {
        let model =
            Fingerprint::of(json!([self.model.fingerprint, self.model.settings]).to_string());
        tensors.iter().fold(model, Fingerprint::with).to_string()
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
    /// `existing` is of the same model. The text tower is the first of the `towers`.
    pub fn make_whole(
        &self,
        existing: Option<IndexFolder>,
        model: IndexModel,
        towers: [&Weights; 2],
        tokenizer: &[u8],
    ) -> Result<(IndexFolder, Videos)> {
        let mut new =
            IndexFolder { path: self.path.clone(), model, checksums: Some(BTreeMap::new()) };
        let videos = existing.as_ref().unwrap_or(&new).read_videos();
        let videos = videos.inspect_err(Damage::announce_repair).unwrap_or_default();
        if let Some(index) = existing.filter(|index| index.checksums.is_some()) {
            let check = |name| index.checked(name).inspect_err(Damage::announce_repair).is_ok();
            if MODEL_FILES.map(check) == [true; 3] {
                return Ok((index, videos));
            }
        }
        for (name, weights) in MODEL_FILES.into_iter().zip(towers) {
            files::replace(&self.path.join(name), |draft| Ok(TensorFile::write(draft, weights)?))?;
        }
        files::write(&self.path.join(TOKENIZER), tokenizer)?;
        let checksum = |name: &str| Ok((name.to_owned(), checksum_of_file(&self.path.join(name))?));
        new.checksums = Some(MODEL_FILES.into_iter().map(checksum).collect::<Result<_>>()?);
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
            && holds_only(path, &[&MODEL_FILES[..], &[DESCRIPTION, VIDEOS]].concat())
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

//! An index on disk: a folder with the embeddings, and with all that a search needs of the model.
//!
//! The model's files are written once, before the folder gets its name. The one file of embeddings
//! is replaced whole. So an index can be searched at any moment, also after a crash.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_runtime::TensorFile;
use baton_stages::weights::Weights;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::folder::Stamp;
use crate::fault::{OrBadInput, bad_input};
use crate::files;

const FORMAT_VERSION: u64 = 1;
const DESCRIPTION: &str = "index.json";
const TEXT_WEIGHTS: &str = "text.safetensors";
const TOKENIZER: &str = "tokenizer.json";
const VIDEOS: &str = "videos.safetensors";

pub struct IndexFolder {
    path: PathBuf,
    pub model: IndexModel,
}

/// The model that an index is of.
#[derive(Serialize, Deserialize)]
pub struct IndexModel {
    /// Where it was when the index was made. Nothing is read from there.
    pub checkpoint: String,
    /// Of the weights of both towers.
    pub fingerprint: String,
    /// What else decides an embedding.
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
    /// Absolute.
    pub folder: PathBuf,
    /// By path from the folder, each with its unit-length embedding.
    pub files: BTreeMap<PathBuf, (Stamp, Vec<f32>)>,
}

impl IndexFolder {
    /// Whether a new index may go there.
    pub fn is_vacant(path: &Path) -> bool {
        !path.exists() || fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none())
    }

    /// Writes an index of no videos to a vacant place.
    pub fn create(
        path: &Path,
        model: IndexModel,
        text: &Weights,
        tokenizer: &Path,
    ) -> Result<Self> {
        let write = || -> Result<()> {
            fs::create_dir_all(path)?;
            let path = path.canonicalize()?;
            let draft = tempfile::Builder::new().suffix(".partial").tempdir_in(path.join(".."))?;
            TensorFile::write(&draft.path().join(TEXT_WEIGHTS), text)?;
            let mut description = serde_json::to_value(&model)?;
            description["format_version"] = FORMAT_VERSION.into();
            for (name, contents) in [
                (TOKENIZER, fs::read(tokenizer)?),
                (DESCRIPTION, format!("{description:#}\n").into()),
            ] {
                fs::write(draft.path().join(name), contents)?;
                File::open(draft.path().join(name))?.sync_all()?;
            }
            Ok(fs::rename(draft.path(), &path)?)
        };
        write()
            .with_context(|| format!("cannot write the index {}", path.display()))
            .or_bad_input()?;
        Ok(Self { path: path.to_owned(), model })
    }

    pub fn open(path: &Path) -> Result<Self> {
        let file = path.join(DESCRIPTION);
        let text = fs::read(&file).map_err(|error| {
            bad_input!(
                "{} is not an index that `baton index` wrote: {DESCRIPTION}: {error}",
                path.display()
            )
        })?;
        let damaged = |error| damaged(&file, error);
        let description: Value = serde_json::from_slice(&text).map_err(damaged)?;
        if let Some(version) =
            description["format_version"].as_u64().filter(|&it| it > FORMAT_VERSION)
        {
            return Err(bad_input!("{}: format {version} needs a newer Baton", file.display()));
        }
        Ok(Self {
            path: path.to_owned(),
            model: IndexModel::deserialize(description).map_err(damaged)?,
        })
    }

    /// Keeps other writers out until the result is dropped.
    pub fn lock(&self) -> Result<File> {
        lock(&self.path)
    }

    pub fn text_weights(&self) -> Result<TensorFile> {
        TensorFile::open(&self.path.join(TEXT_WEIGHTS)).or_bad_input()
    }

    pub fn tokenizer(&self) -> PathBuf {
        self.path.join(TOKENIZER)
    }

    pub fn videos(&self) -> Result<Videos> {
        let file = self.path.join(VIDEOS);
        let read = || -> Result<_> {
            let bytes = fs::read(&file)?;
            let tensors = SafeTensors::deserialize(&bytes)?;
            let data = |name| anyhow::Ok(tensors.tensor(name)?.data());
            let path = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
            let paths: Vec<_> = data("paths")?.split_inclusive(|&byte| byte == 0).collect();
            let (stamps, values) = (data("stamps")?.as_chunks().0, data("video")?.as_chunks().0);
            let width = self.model.text.embedding_width.max(1);
            let lengths = (3 * paths.len(), width.saturating_mul(paths.len()));
            ensure!((stamps.len(), values.len()) == lengths, "its tensors' lengths disagree");
            let rows = stamps.as_chunks().0.iter().zip(values.chunks(width)).map(|(stamp, row)| {
                (
                    stamp.map(i64::from_le_bytes),
                    row.iter().copied().map(f32::from_le_bytes).collect(),
                )
            });
            let paths = paths.into_iter().map(|ended| path(&ended[..ended.len() - 1]));
            Ok(Videos { folder: path(data("folder")?), files: paths.zip(rows).collect() })
        };
        if file.exists() {
            read().map_err(|error| damaged(&file, error))
        } else {
            Ok(Videos::default())
        }
    }

    /// For the holder of the lock.
    pub fn save(&self, videos: &Videos) -> Result<()> {
        let (mut paths, mut stamps, mut values) = (Vec::new(), Vec::new(), Vec::new());
        for (path, (stamp, embedding)) in &videos.files {
            paths.extend(path.as_os_str().as_bytes().iter().chain(&[0]));
            stamps.extend(stamp.iter().flat_map(|number| number.to_le_bytes()));
            values.extend(embedding.iter().flat_map(|value| value.to_le_bytes()));
        }
        let (rows, folder) = (videos.files.len(), videos.folder.as_os_str().as_bytes());
        let tensors = [
            (
                "video",
                TensorView::new(Dtype::F32, vec![rows, self.model.text.embedding_width], &values)?,
            ),
            ("stamps", TensorView::new(Dtype::I64, vec![rows, 3], &stamps)?),
            ("paths", TensorView::new(Dtype::U8, vec![paths.len()], &paths)?),
            ("folder", TensorView::new(Dtype::U8, vec![folder.len()], folder)?),
        ];
        crate::draft::replace(&self.path.join(VIDEOS), |draft| {
            Ok(safetensors::serialize_to_file(tensors, None, draft)?)
        })
    }
}

fn lock(index: &Path) -> Result<File> {
    let unwritable = || files::cannot_write(index);
    let opened = File::options().write(true).open(index.join(DESCRIPTION));
    let file = opened.with_context(unwritable).or_bad_input()?;
    if !files::lock(&file, index) {
        return Err(bad_input!("another process is writing {}", index.display()));
    }
    crate::draft::remove_abandoned(index);
    Ok(file)
}

fn damaged(file: &Path, why: impl std::fmt::Display) -> anyhow::Error {
    bad_input!("{} is damaged: {why}. Remove the index and make it again", file.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lock_is_one_that_nfs_takes_and_its_holder_tidies_up() {
        let index = tempfile::tempdir().unwrap();
        fs::write(index.path().join(DESCRIPTION), "{}").unwrap();
        fs::write(index.path().join("killed.baton-partial"), "").unwrap();
        let held = lock(index.path()).unwrap();
        assert_eq!(fs::read_dir(index.path()).unwrap().count(), 1);
        assert_eq!(fs::read(index.path().join(DESCRIPTION)).unwrap(), b"{}");
        held.set_len(2).expect("it is open for writing");
        assert!(lock(index.path()).unwrap_err().to_string().contains("another process"));
    }
}

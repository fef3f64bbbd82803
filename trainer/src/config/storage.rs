//! Reads the `gcp` and `s3` blocks, and finds the places that `fs_type` names.
//!
//! A config is shown in messages and saved with its run, so these blocks take no secret. A value
//! that is refused may be one, and is not quoted.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use baton_data::storage::{self, Credentials, ENDPOINT, Provider, Settings, checked_endpoint};
use serde_json::{Map, Value};

use super::Override;
use super::section::{Notes, Section, as_choice, as_text};

const PROVIDERS: [Provider; 2] = [Provider::S3, Provider::Google];
const FS_TYPES: [(&str, Option<Provider>); 3] =
    [("local", None), ("gcp", Some(Provider::Google)), ("s3", Some(Provider::S3))];
const MAX_RETRY_SECONDS: usize = 86_400;
/// These are parts of the names under which other programs take a secret.
const SECRETS: [&str; 5] = ["secret", "access_key", "private_key", "token", "password"];

/// Holds the `s3` and `gcp` blocks. Once a job is loaded, they hold for all buckets that the
/// process opens.
#[derive(Debug)]
pub struct StorageConfig {
    /// There is one block for each of [`PROVIDERS`].
    blocks: [Block; 2],
}

#[derive(Debug)]
struct Block {
    provider: Provider,
    /// `fs_type` refers to this bucket.
    bucket: Option<String>,
    settings: Settings,
}

impl StorageConfig {
    pub(crate) fn read(root: &Section) -> Self {
        Self { blocks: PROVIDERS.map(|provider| Block::read(root, provider)) }
    }

    /// Makes the process reach buckets as these blocks say, from now on.
    pub(crate) fn apply(self) {
        for block in self.blocks {
            storage::configure(block.provider, block.settings);
        }
    }

    /// Applies the blocks of a config that cannot be read whole until something is fetched from a bucket.
    #[doc(hidden)]
    pub fn apply_early(document: &Value, file: &Path, overrides: &[Override]) -> Result<()> {
        let mut document = document.clone();
        // An override that does not apply is reported with the whole config's faults.
        overrides.iter().for_each(|change| _ = change.apply(&mut document));
        let block =
            |provider: Provider| (provider.block().to_owned(), document[provider.block()].take());
        let blocks = Value::Object(Map::from_iter(PROVIDERS.map(block)));
        let notes = RefCell::new(Notes::default());
        let config = Self::read(&Section::root(&blocks, &notes));
        super::refuse(file, &notes.into_inner().faults).map(|()| config.apply())
    }

    /// Returns the path under `key`, in the store that the block's `fs_type` names. A path that
    /// names its own bucket stays as it is.
    pub fn locate<'a>(
        &self,
        block: &Section<'a>,
        key: &'a str,
        default: Option<&str>,
    ) -> Option<PathBuf> {
        let provider = block.choice("fs_type", &FS_TYPES).flatten();
        let path = block.expanded(key).or(default.map(String::from))?;
        let store = self.blocks.iter().find(|store| Some(store.provider) == provider);
        let Some(store) = store.filter(|_| !storage::is_remote(path.as_ref())) else {
            return Some(path.into());
        };
        let Some(bucket) = &store.bucket else {
            let (name, bucket_key) = (store.provider.block(), bucket_key(store.provider));
            block
                .fault("fs_type", format!("is \"{name}\", so `{name}.{bucket_key}` must be given"));
            return None;
        };
        Some(format!("{}{bucket}/{}", store.provider.scheme(), path.trim_start_matches('/')).into())
    }
}

impl Block {
    fn read(root: &Section, provider: Provider) -> Self {
        let block = root.section(provider.block());
        let is_secret = |key: &&str| SECRETS.iter().any(|part| key.to_lowercase().contains(part));
        let secrets = block.keys().into_iter().filter(is_secret);
        for key in secrets.filter(|key| block.value(key).is_some()) {
            let fix = "Put credentials in the environment or a file; see docs/storage.md";
            block.fault(key, format!("is refused, because a config is saved with its run. {fix}"));
        }
        let is_s3 = provider == Provider::S3;
        let of_s3 = |key| is_s3.then(|| text(&block, key, "a name", Some)).flatten();
        let path_key = if is_s3 { "credentials_path" } else { "gcp_credentials_path" };
        let kind = |name: String| as_choice(&name.into(), &Credentials::ALL);
        let retry = block.count("retry_seconds", 0..=MAX_RETRY_SECONDS);
        let settings = Settings {
            endpoint: text(&block, "endpoint", ENDPOINT, |url| checked_endpoint(&url)),
            region: of_s3("region"),
            credentials: text(&block, "credentials", r#""keys", "instance" or "anonymous""#, kind),
            credentials_path: text(&block, path_key, "the path of a file", |path| {
                Some(path.into())
            }),
            profile: of_s3("profile"),
            retry: retry.map(|seconds| Duration::from_secs(seconds as u64)),
        };
        let name = |name: String| {
            let name = name.strip_prefix(provider.scheme()).unwrap_or(&name).trim_end_matches('/');
            (!name.contains([':', '@'])).then(|| name.to_owned())
        };
        let bucket = text(&block, bucket_key(provider), "a bucket's name", name);
        Self { provider, bucket, settings }
    }
}

fn bucket_key(provider: Provider) -> &'static str {
    match provider {
        Provider::S3 => "bucket",
        Provider::Google => "gcp_bucket_name",
    }
}

/// Reads text with its variables expanded, and parses it. It refuses a key file that was pasted in.
fn text<'a, T>(
    block: &Section<'a>,
    key: &'a str,
    expected: &str,
    parse: impl FnOnce(String) -> Option<T>,
) -> Option<T> {
    let is_plain = as_text(block.value(key)?).is_some_and(|text| !text.contains(['"', '\n']));
    let parsed = if is_plain { parse(block.expanded(key)?) } else { None };
    if parsed.is_none() {
        block.fault(key, format!("must be {expected}"));
    }
    parsed
}

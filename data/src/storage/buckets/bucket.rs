//! Reaches one bucket with calls that block. Transient faults are retried.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::pin::pin;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use object_store::list::PaginatedListOptions;
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectStoreExt};
use tokio::runtime::{Builder, Runtime};

use super::address::Address;
use super::connect::{Connection, Store, connect};
use super::fault;
use crate::storage::{Kind, PART_BYTES, Provider, Settings};

pub(in crate::storage) type Version = object_store::ObjectMeta;

pub(super) const PARTS_AT_ONCE: usize = 4;
/// After this long a request is worth a warning, and after a warning there is none for as long.
const SLOW: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(500);

static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread()
        .worker_threads(PARTS_AT_ONCE)
        .thread_name("storage")
        .enable_all()
        .build()
});
static KNOWN: Mutex<Known> =
    Mutex::new(Known { settings: BTreeMap::new(), buckets: BTreeMap::new() });

struct Known {
    settings: BTreeMap<Provider, Settings>,
    buckets: BTreeMap<(Provider, String), Arc<Bucket>>,
}

fn known() -> MutexGuard<'static, Known> {
    KNOWN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Says how this process reaches a provider's buckets. A bucket keeps the settings with which it
/// was first used, so a config that was read from it cannot lead away from it.
pub fn configure(provider: Provider, settings: Settings) {
    known().settings.insert(provider, settings);
}

pub(super) struct Bucket {
    pub store: Box<dyn Store>,
    connection: Connection,
    pub runtime: &'static Runtime,
    warned: Mutex<Option<Instant>>,
}

/// A place is a file or folder in a bucket, which need not exist.
pub(in crate::storage) struct Place {
    pub(super) bucket: Arc<Bucket>,
    pub(super) key: Key,
}

impl Bucket {
    pub fn wait<T>(&self, work: impl Future<Output = object_store::Result<T>>) -> io::Result<T> {
        let done = self.runtime.block_on(async {
            let mut work = pin!(work);
            if let Ok(done) = tokio::time::timeout(SLOW, &mut work).await {
                return done;
            }
            self.warn_of_waiting();
            work.await
        });
        done.map_err(|error| fault::explain(&error, &self.connection))
    }

    /// Waits for a request that is safe to repeat.
    pub fn repeat<T, F>(&self, request: impl Fn() -> F) -> io::Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        self.wait(self.retried(request))
    }

    /// Makes a request anew after a transient fault, until the time to retry is over. The client's own
    /// retries keep the first signature, which expires, and end when an answer is cut off.
    pub async fn retried<T, F>(&self, request: impl Fn() -> F) -> object_store::Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let deadline = Instant::now() + self.connection.retry;
        loop {
            match request().await {
                Err(error) if fault::is_transient(&error) && Instant::now() < deadline => {
                    tokio::time::sleep(PAUSE).await;
                }
                done => return done,
            }
        }
    }

    fn warn_of_waiting(&self) {
        let mut warned = self.warned.lock().unwrap_or_else(PoisonError::into_inner);
        if warned.is_none_or(|last| last.elapsed() > SLOW) {
            *warned = Some(Instant::now());
            let (server, seconds) = (&self.connection.server, SLOW.as_secs());
            tracing::warn!("a request to {server} has taken {seconds} seconds; still trying");
        }
    }
}

impl Place {
    /// Finds a path's bucket and key, or returns `None` for a local path.
    pub fn of(path: &Path) -> io::Result<Option<Self>> {
        let Some(Address { provider, bucket, key }) = Address::of(path)? else { return Ok(None) };
        let (mut known, name) = (known(), (provider, bucket));
        if !known.buckets.contains_key(&name) {
            let runtime = RUNTIME.as_ref().map_err(|error| io::Error::other(error.to_string()))?;
            let settings = known.settings.get(&provider).cloned().unwrap_or_default();
            let (store, connection) = connect(provider, &name.1, &settings)
                .map_err(|why| io::Error::new(ErrorKind::InvalidInput, why))?;
            let bucket = Bucket { store, connection, runtime, warned: Mutex::default() };
            known.buckets.insert(name.clone(), Arc::new(bucket));
        }
        Ok(Some(Self { bucket: Arc::clone(&known.buckets[&name]), key }))
    }

    /// Tells what is at this place. It uses listings, since the answer to a HEAD request does not
    /// tell a missing file from a missing bucket. A folder is there if anything is under it.
    pub fn kind(&self) -> io::Result<Option<Kind>> {
        if self.key.as_ref().is_empty() {
            return self.first_with("").map(|_| Some(Kind::Folder));
        }
        if self.first_with(&format!("{}/", self.key))?.is_some() {
            return Ok(Some(Kind::Folder));
        }
        // Of the keys that begin alike, the shortest is listed first.
        let first = self.first_with(self.key.as_ref())?;
        Ok(first.filter(|first| *first == self.key).map(|_| Kind::File))
    }

    /// Lists the files in this folder, relative to it and in no order, each with its version. `deep`
    /// includes those in subfolders.
    pub fn list(&self, deep: bool) -> io::Result<Vec<(String, String)>> {
        let prefix =
            if self.key.as_ref().is_empty() { String::new() } else { format!("{}/", self.key) };
        let (mut names, mut empty) = (Vec::new(), Vec::new());
        let mut options =
            PaginatedListOptions { delimiter: (!deep).then(|| "/".into()), ..Default::default() };
        loop {
            let page = self
                .bucket
                .repeat(|| self.bucket.store.list_paginated(Some(&prefix), options.clone()))?;
            for object in page.result.objects {
                let name = object.location.as_ref().strip_prefix(&prefix).map(str::to_owned);
                let version =
                    format!("{} {}", object.size, object.last_modified.timestamp_micros());
                let entry = name.map(|name| (name, version + &object.e_tag.unwrap_or_default()));
                if object.size == 0 { &mut empty } else { &mut names }.extend(entry);
            }
            options.page_token = page.page_token;
            if options.page_token.is_none() {
                break;
            }
        }
        // Consoles mark a folder with an empty object `name/`, which the client lists as `name`.
        if deep && !empty.is_empty() {
            let files = names.iter().map(|(name, _)| Path::new(name));
            let folders: HashSet<_> = files.flat_map(|file| file.ancestors().skip(1)).collect();
            empty.retain(|(name, _)| !folders.contains(Path::new(name)));
        }
        for (name, version) in empty {
            let key = Key::parse(format!("{prefix}{name}")).map_err(io::Error::other)?;
            if (Self { bucket: Arc::clone(&self.bucket), key }).kind()? == Some(Kind::File) {
                names.push((name, version));
            }
        }
        Ok(names)
    }

    /// Reads what the object has of `range`, with its current version. It gives `None` if that is
    /// nothing.
    pub fn read_first(&self, range: Range<u64>) -> io::Result<Option<(Bytes, Version)>> {
        if self.key.as_ref().is_empty() {
            return Err(io::Error::other("it is a bucket, not a file"));
        }
        self.bucket.wait(async {
            match self.get(range).await {
                Err(error) if fault::code(&error).as_deref() == Some("InvalidRange") => Ok(None),
                read => read.map(Some),
            }
        })
    }

    /// Gives `take` the bytes of `range` in order. It fails if the object is no longer that `version`.
    pub fn read_range(
        &self,
        version: &Version,
        range: Range<u64>,
        mut take: impl FnMut(Bytes) -> io::Result<()>,
    ) -> io::Result<()> {
        let part = |start: u64| self.get(start..range.end.min(start + PART_BYTES as u64));
        let parts = range.clone().step_by(PART_BYTES).map(part);
        let mut parts = pin!(futures_util::stream::iter(parts).buffered(PARTS_AT_ONCE));
        while let Some((bytes, now)) = self.bucket.wait(parts.try_next())? {
            if (&now.e_tag, now.size) != (&version.e_tag, version.size) {
                return Err(io::Error::other("the file was replaced while it was being read"));
            }
            take(bytes)?;
        }
        Ok(())
    }

    /// Removes the object. It is no error if there is none.
    pub fn remove(&self) -> io::Result<()> {
        match self.bucket.repeat(|| self.bucket.store.delete(&self.key)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    async fn get(&self, range: Range<u64>) -> object_store::Result<(Bytes, Version)> {
        let options = GetOptions { range: Some(range.into()), ..Default::default() };
        let get = || async {
            let answer = self.bucket.store.get_opts(&self.key, options.clone()).await?;
            let version = answer.meta.clone();
            Ok((answer.bytes().await?, version))
        };
        self.bucket.retried(get).await
    }

    fn first_with(&self, prefix: &str) -> io::Result<Option<Key>> {
        let mut options = PaginatedListOptions { max_keys: Some(1), ..Default::default() };
        loop {
            let page = self
                .bucket
                .repeat(|| self.bucket.store.list_paginated(Some(prefix), options.clone()))?;
            match (page.result.objects.into_iter().next(), page.page_token) {
                // A page may be empty and yet not the last.
                (None, next @ Some(_)) => options.page_token = next,
                (first, _) => return Ok(first.map(|first| first.location)),
            }
        }
    }
}

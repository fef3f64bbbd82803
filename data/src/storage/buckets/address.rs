//! Splits a path into a provider, a bucket and a key.

use std::io::{self, ErrorKind};
use std::path::Path;

use object_store::path::Path as Key;

use crate::storage::Provider;
use crate::storage::scheme::{checked_provider, is_plain_name};

pub(super) struct Address {
    pub provider: Provider,
    pub bucket: String,
    /// The key is empty for the bucket itself.
    pub key: Key,
}

impl Address {
    /// Parses a path, or returns `None` for a local one. As in a folder, `a//b`, `a/./b` and
    /// `a/c/../b` are `a/b`.
    pub fn of(path: &Path) -> io::Result<Option<Self>> {
        let Some(provider) = checked_provider(path)? else { return Ok(None) };
        let no_key = |why| io::Error::new(ErrorKind::InvalidFilename, why);
        let text = path.to_str().ok_or_else(|| no_key("a name in a bucket must be UTF-8"))?;
        let mut parts = text[provider.scheme().len()..].split('/');
        let bucket = parts.next().unwrap_or_default().to_owned();
        if !is_plain_name(&bucket) {
            let scheme = provider.scheme();
            let why =
                format!("write {scheme}BUCKET/PATH, with only letters, digits and -._ in BUCKET");
            return Err(io::Error::new(ErrorKind::InvalidInput, why));
        }
        let mut kept = Vec::new();
        for part in parts.filter(|part| !matches!(*part, "" | ".")) {
            match part {
                ".." => _ = kept.pop().ok_or_else(|| no_key("the path leads out of its bucket"))?,
                _ => kept.push(part),
            }
        }
        let key = Key::parse(kept.join("/"))
            .map_err(|_| no_key("a name in a bucket cannot have control characters"))?;
        Ok(Some(Self { provider, bucket, key }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(path: &str) -> io::Result<Option<(Provider, String)>> {
        let joined = |it: Address| (it.provider, format!("{} {}", it.bucket, it.key));
        Ok(Address::of(Path::new(path))?.map(joined))
    }

    #[test]
    fn a_path_means_in_a_bucket_what_it_means_in_a_folder() {
        for (path, provider, expected) in [
            ("s3://b", Provider::S3, "b "),
            ("S3://b/", Provider::S3, "b "),
            (
                "gs://lvd_data/a//./c/../caf\u{e9} 100%.mp4",
                Provider::Google,
                "lvd_data a/café 100%.mp4",
            ),
        ] {
            assert_eq!(parts(path).unwrap(), Some((provider, expected.to_owned())));
        }
        for local in ["s3", "s3:/b/a", "./s3://b/a", "/data/gs://b", ""] {
            assert_eq!(parts(local).unwrap(), None);
        }
    }

    #[test]
    fn a_bad_bucket_is_no_fault_of_one_file() {
        for (path, kind) in [
            ("gcs://b/a", ErrorKind::InvalidInput),
            ("s3://", ErrorKind::InvalidInput),
            ("s3:///a", ErrorKind::InvalidInput),
            ("s3://my bucket/a", ErrorKind::InvalidInput),
            ("s3://b/../a", ErrorKind::InvalidFilename),
            ("s3://b/a\n.mp4", ErrorKind::InvalidFilename),
        ] {
            assert_eq!(parts(path).unwrap_err().kind(), kind, "{path}");
        }
    }
}

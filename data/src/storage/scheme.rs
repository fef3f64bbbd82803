//! Tells a bucket's path from a local one.

use std::io::{self, ErrorKind};
use std::path::Path;

use super::Provider;

const OTHER_SCHEME: &str = "a path is local, or begins with s3:// or gs://";

/// Works as [`provider_of`] does, but refuses a URL of another scheme.
pub(super) fn checked_provider(path: &Path) -> io::Result<Option<Provider>> {
    let is_scheme = |(start, _): (&str, _)| is_plain_name(start);
    match provider_of(path) {
        None if path.to_string_lossy().split_once("://").is_some_and(is_scheme) => {
            Err(io::Error::new(ErrorKind::InvalidInput, OTHER_SCHEME))
        }
        provider => Ok(provider),
    }
}

pub(super) fn provider_of(path: &Path) -> Option<Provider> {
    let text = path.as_os_str().as_encoded_bytes();
    [Provider::S3, Provider::Google].into_iter().find(|provider| {
        let scheme = provider.scheme().as_bytes();
        text.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme))
    })
}

/// Tells whether a name can stand in a URL without escaping.
pub(super) fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

//! How a provider's buckets are reached. No setting is a secret, so all may be logged and saved.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

/// Who keeps a bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Provider {
    /// Amazon S3, or any server that speaks its API.
    S3,
    /// Google Cloud Storage.
    Google,
}

impl Provider {
    /// How its paths begin.
    pub fn scheme(self) -> &'static str {
        match self {
            Self::S3 => "s3://",
            Self::Google => "gs://",
        }
    }

    /// The config's block with its settings.
    pub fn block(self) -> &'static str {
        match self {
            Self::S3 => "s3",
            Self::Google => "gcp",
        }
    }

    /// The variable that stands in for one of that block's keys.
    pub(super) fn variable_for(self, key: &str) -> String {
        format!("BATON_{}_{key}", self.block()).to_uppercase()
    }
}

/// Where credentials come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Credentials {
    /// A file or the environment.
    Keys,
    /// The role of the cloud's machine or container. Only this asks a metadata address.
    Instance,
    /// Nowhere, for a public bucket.
    Anonymous,
}

impl Credentials {
    /// Each with its name.
    pub const ALL: [(&str, Self); 3] =
        [("keys", Self::Keys), ("instance", Self::Instance), ("anonymous", Self::Anonymous)];
}

/// What is `None` comes from the environment, or has its default.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// The URL of another server than the provider's own.
    pub endpoint: Option<String>,
    /// For S3.
    pub region: Option<String>,
    /// By default, [`Credentials::Keys`].
    pub credentials: Option<Credentials>,
    /// AWS's shared credentials file, or Google's key file.
    pub credentials_path: Option<PathBuf>,
    /// For S3: the section of that file.
    pub profile: Option<String>,
    /// How long a request that fails for a passing reason is tried again.
    pub retry: Option<Duration>,
}

/// One that is blank counts as not set.
pub(super) fn variable(name: &str) -> Option<String> {
    Some(env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

//! Says how a provider's buckets are reached. No setting is a secret, so all may be logged and saved.

use std::path::PathBuf;
use std::time::Duration;

use url::Url;

/// A provider is the service that keeps a bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Provider {
    /// This is Amazon S3, or any server that speaks its API.
    S3,
    /// This is Google Cloud Storage.
    Google,
}

impl Provider {
    /// Returns the prefix of the provider's paths.
    pub fn scheme(self) -> &'static str {
        match self {
            Self::S3 => "s3://",
            Self::Google => "gs://",
        }
    }

    /// Returns the name of the config block that has the provider's settings.
    pub fn block(self) -> &'static str {
        match self {
            Self::S3 => "s3",
            Self::Google => "gcp",
        }
    }

    /// Returns the environment variable that stands in for one key of the provider's config block.
    #[cfg(feature = "buckets")]
    pub(super) fn variable_for(self, key: &str) -> String {
        format!("BATON_{}_{key}", self.block()).to_uppercase()
    }
}

/// Says where credentials come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Credentials {
    /// Keys come from a file or the environment.
    Keys,
    /// The role of the cloud's machine or container gives them. Only this choice asks a metadata
    /// address.
    Instance,
    /// A public bucket needs no credentials.
    Anonymous,
}

impl Credentials {
    /// Lists every choice with its name in a config.
    pub const ALL: [(&str, Self); 3] =
        [("keys", Self::Keys), ("instance", Self::Instance), ("anonymous", Self::Anonymous)];
}

/// Says how to reach a provider. A setting that is `None` comes from the environment, or has its
/// default.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// This is the URL of a server to use in place of the provider's own.
    pub endpoint: Option<String>,
    /// Only S3 has a region.
    pub region: Option<String>,
    /// The default is [`Credentials::Keys`].
    pub credentials: Option<Credentials>,
    /// This is AWS's shared credentials file, or Google's key file.
    pub credentials_path: Option<PathBuf>,
    /// For S3, the profile names a section of the credentials file and of `~/.aws/config`.
    pub profile: Option<String>,
    /// A request that fails for a transient reason is retried for this long.
    pub retry: Option<Duration>,
}

/// Says in error messages what an endpoint must be.
pub const ENDPOINT: &str = "a URL such as https://host:9000, with no user, password or query";

/// Returns the URL in its usual form, if it can be an endpoint.
pub fn checked_endpoint(text: &str) -> Option<String> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~:/[]".contains(&byte);
    url.as_str().bytes().all(is_plain).then(|| url.as_str().trim_end_matches('/').to_owned())
}

/// Reads an environment variable. One that is blank counts as not set.
#[cfg(feature = "buckets")]
pub(super) fn variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

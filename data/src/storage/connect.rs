//! Makes the client of one bucket. That sends no request.
//!
//! A client that is given no credentials asks the cloud's metadata address for some. So each is
//! given some, even blank ones, unless the settings say [`Credentials::Instance`].

use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::list::PaginatedListStore;
use object_store::{BackoffConfig, ClientOptions, ObjectStore, RetryConfig};
use url::Url;

use super::address::is_plain_name;
use super::settings::variable;
use super::{Credentials, Provider, Settings, credentials};

const DEFAULT_RETRY: Duration = Duration::from_secs(120);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A server may be silent for half of the time to retry, or for this long if that is more.
const LEAST_SILENCE: Duration = Duration::from_secs(20);
/// ECS and EKS tell a container of its role through these variables.
const ROLE_VARIABLES: [(&str, AmazonS3ConfigKey); 5] = [
    ("AWS_ROLE_ARN", AmazonS3ConfigKey::RoleArn),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", AmazonS3ConfigKey::WebIdentityTokenFile),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", AmazonS3ConfigKey::ContainerCredentialsRelativeUri),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", AmazonS3ConfigKey::ContainerCredentialsFullUri),
    ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", AmazonS3ConfigKey::ContainerAuthorizationTokenFile),
];

pub(super) trait Store: ObjectStore + PaginatedListStore {}

impl<T: ObjectStore + PaginatedListStore> Store for T {}

/// Holds what messages say of a client.
pub(super) struct Connection {
    pub provider: Provider,
    pub bucket: String,
    pub server: String,
    /// This describes the credentials, for example as "the keys in the environment".
    pub credentials: String,
    pub retry: Duration,
}

pub(super) fn connect(
    provider: Provider,
    bucket: &str,
    settings: &Settings,
) -> Result<(Box<dyn Store>, Connection), String> {
    let (kind, endpoint) = (credentials::kind(provider, settings)?, endpoint(provider, settings)?);
    let time = settings.retry.unwrap_or(DEFAULT_RETRY);
    let backoff = BackoffConfig { max_backoff: LONGEST_PAUSE.min(time), ..Default::default() };
    let retry = RetryConfig { backoff, max_retries: usize::MAX, retry_timeout: time };
    let options = ClientOptions::new()
        .with_allow_http(endpoint.as_ref().is_some_and(|url| url.starts_with("http:")))
        .with_timeout_disabled()
        .with_read_timeout(LEAST_SILENCE.max(time / 2));
    let client = Client { bucket, settings, kind, endpoint: endpoint.as_deref(), retry, options };
    let ((store, keys), usual_server) = match provider {
        Provider::S3 => (client.of_s3()?, "Amazon S3"),
        Provider::Google => (client.of_google()?, "Google Cloud Storage"),
    };
    let credentials = match (keys, kind) {
        (Some(origin), _) => format!("the credentials in {origin}"),
        (None, Credentials::Instance) => "this machine's role".to_owned(),
        (None, _) => "a request without credentials".to_owned(),
    };
    let server = endpoint.unwrap_or_else(|| usual_server.to_owned());
    let bucket = bucket.to_owned();
    Ok((store, Connection { provider, bucket, server, credentials, retry: time }))
}

struct Client<'a> {
    bucket: &'a str,
    settings: &'a Settings,
    kind: Credentials,
    endpoint: Option<&'a str>,
    retry: RetryConfig,
    options: ClientOptions,
}

/// Holds a client, and says where its keys were found, if it has any.
type Built = Result<(Box<dyn Store>, Option<String>), String>;

impl Client<'_> {
    fn of_s3(self) -> Built {
        let region = self.settings.region.clone();
        let region =
            region.or_else(|| ["AWS_REGION", "AWS_DEFAULT_REGION"].into_iter().find_map(variable));
        let region = region.unwrap_or_else(|| "us-east-1".to_owned());
        if !is_plain_name(&region) {
            return Err("`s3.region` or AWS_REGION must be a name such as eu-west-1".to_owned());
        }
        let mut builder = AmazonS3Builder::new()
            .with_bucket_name(self.bucket)
            .with_region(region)
            .with_retry(self.retry)
            .with_client_options(self.options)
            // Not every server has it, and objects go one at a time anyway.
            .with_disable_bulk_delete(true);
        if let Some(endpoint) = self.endpoint {
            builder = builder.with_endpoint(endpoint);
        }
        let mut origin = None;
        match self.kind {
            Credentials::Keys => {
                let keys = credentials::aws_keys(self.settings, variable)?;
                builder = builder.with_access_key_id(keys.id).with_secret_access_key(keys.secret);
                builder = keys.token.into_iter().fold(builder, AmazonS3Builder::with_token);
                origin = Some(keys.origin);
            }
            Credentials::Anonymous => {
                builder = builder.with_access_key_id("").with_secret_access_key("");
                builder = builder.with_skip_signature(true);
            }
            Credentials::Instance => {
                for (name, key) in ROLE_VARIABLES {
                    if let Some(value) = variable(name) {
                        builder = builder.with_config(key, value);
                    }
                }
            }
        }
        Ok((Box::new(builder.build().map_err(|error| error.to_string())?), origin))
    }

    fn of_google(self) -> Built {
        let mut builder = GoogleCloudStorageBuilder::new()
            .with_bucket_name(self.bucket)
            .with_retry(self.retry)
            .with_client_options(self.options);
        if let Some(endpoint) = self.endpoint {
            builder = builder.with_base_url(endpoint);
        }
        let builder = match self.kind {
            Credentials::Instance => builder,
            Credentials::Anonymous => builder.with_bearer_token("").with_skip_signature(true),
            Credentials::Keys => {
                let (file, text) = credentials::google_key_file(self.settings, variable)?;
                let file = file.display().to_string();
                let builder = match text.contains("\"authorized_user\"") {
                    true => builder.with_application_credentials(&file),
                    false => builder.with_service_account_key(text),
                };
                // The library's own message may quote the file.
                let no_key =
                    |_| format!("{file} is no whole JSON key of a service account or user");
                return Ok((Box::new(builder.build().map_err(no_key)?), Some(file)));
            }
        };
        Ok((Box::new(builder.build().map_err(|error| error.to_string())?), None))
    }
}

/// Returns the endpoint that the settings or the environment name. An error does not quote it, since
/// it may hold a password.
fn endpoint(provider: Provider, settings: &Settings) -> Result<Option<String>, String> {
    let names: &[_] = match provider {
        Provider::S3 => &["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"],
        Provider::Google => &["GOOGLE_BASE_URL"],
    };
    let Some(given) =
        settings.endpoint.clone().or_else(|| names.iter().copied().find_map(variable))
    else {
        return Ok(None);
    };
    let fault = || format!("{} must be {ENDPOINT}", names.join(" or "));
    checked_endpoint(&given).map(Some).ok_or_else(fault)
}

/// Says in error messages what an endpoint must be.
pub const ENDPOINT: &str = "a URL such as https://host:9000, with no user, password or query";

/// Returns the URL in its usual form, if it can be an endpoint.
pub fn checked_endpoint(text: &str) -> Option<String> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~:/[]".contains(&byte);
    url.as_str().bytes().all(is_plain).then(|| url.as_str().trim_end_matches('/').to_owned())
}

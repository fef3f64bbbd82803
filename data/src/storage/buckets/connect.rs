//! Makes the client of one bucket. That sends no request.
//!
//! A client that is given no credentials asks the cloud's metadata address for some. So each is
//! given some, even blank ones, unless the settings say [`Credentials::Instance`].

use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::list::PaginatedListStore;
use object_store::multipart::MultipartStore;
use object_store::{BackoffConfig, ClientOptions, ObjectStore, RetryConfig};

use super::credentials;
use super::credentials::GoogleKey;
use super::profile::Profile;
use crate::storage::scheme::is_plain_name;
use crate::storage::settings::variable;
use crate::storage::{Credentials, ENDPOINT, Provider, Settings, checked_endpoint};

const DEFAULT_RETRY: Duration = Duration::from_secs(120);
/// The client retries a request with its first signature and token, so its documentation asks for less
/// than five minutes. It gets half of the time to retry, or this long if that is less. `Bucket::retried`
/// then makes the request anew.
const LONGEST_ROUND: Duration = Duration::from_secs(180);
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

pub(super) trait Store: ObjectStore + MultipartStore + PaginatedListStore {}

impl<T: ObjectStore + MultipartStore + PaginatedListStore> Store for T {}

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
    let kind = credentials::kind(provider, settings)?;
    let profile = (provider == Provider::S3).then(|| Profile::read(settings, variable));
    let endpoint = endpoint(provider, settings, profile.as_ref())?;
    let time = settings.retry.unwrap_or(DEFAULT_RETRY);
    let backoff = BackoffConfig { max_backoff: LONGEST_PAUSE.min(time), ..Default::default() };
    let retry_timeout = LONGEST_ROUND.min(time / 2);
    let retry = RetryConfig { backoff, max_retries: usize::MAX, retry_timeout };
    let options = ClientOptions::new()
        .with_allow_http(endpoint.as_ref().is_some_and(|url| url.starts_with("http:")))
        .with_timeout_disabled()
        .with_read_timeout(LEAST_SILENCE.max(time / 2));
    let client = Client { bucket, settings, kind, endpoint: endpoint.as_deref(), retry, options };
    let ((store, keys), usual_server) = match &profile {
        Some(profile) => (client.of_s3(profile)?, "Amazon S3"),
        None => (client.of_google()?, "Google Cloud Storage"),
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
    fn of_s3(self, profile: &Profile) -> Built {
        let region = self.settings.region.clone();
        let region =
            region.or_else(|| ["AWS_REGION", "AWS_DEFAULT_REGION"].into_iter().find_map(variable));
        let region = region.or_else(|| profile.region()).unwrap_or_else(|| "us-east-1".to_owned());
        if !is_plain_name(&region) {
            return Err(
                "`s3.region`, AWS_REGION or the profile's region must be a name such as eu-west-1"
                    .to_owned(),
            );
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
                let keys = credentials::aws_keys(self.settings, profile, variable)?;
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
        let key = match self.kind {
            Credentials::Keys => Some(credentials::google_key(self.settings, variable)?),
            Credentials::Instance => credentials::google_token_for_instance(variable)?,
            Credentials::Anonymous => {
                builder = builder.with_bearer_token("").with_skip_signature(true);
                None
            }
        };
        let (builder, origin) = match key {
            None => return Ok((Box::new(builder.build().map_err(|it| it.to_string())?), None)),
            Some(GoogleKey::ServiceAccount { file, text }) => {
                (builder.with_service_account_key(text), file)
            }
            Some(GoogleKey::User { file }) => (builder.with_application_credentials(&file), file),
            Some(GoogleKey::Token(token)) => {
                (builder.with_bearer_token(token), credentials::GOOGLE_TOKEN.to_owned())
            }
        };
        // The library's own message may quote the file.
        let no_key = |_| format!("{origin} is no whole JSON key of a service account or user");
        Ok((Box::new(builder.build().map_err(no_key)?), Some(origin)))
    }
}

/// Returns the endpoint that the settings, the environment or the profile name. An error does not
/// quote it, since it may hold a password.
fn endpoint(
    provider: Provider,
    settings: &Settings,
    profile: Option<&Profile>,
) -> Result<Option<String>, String> {
    let names: &[_] = match provider {
        Provider::S3 => &["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"],
        Provider::Google => &["GOOGLE_BASE_URL"],
    };
    let given = settings.endpoint.clone().or_else(|| names.iter().copied().find_map(variable));
    let of_profile = || {
        let profile = profile?;
        let origin = format!("endpoint_url in the AWS profile [{}]", profile.name);
        Some((profile.endpoint(variable)?, origin))
    };
    let given = given.map(|url| (url, names.join(" or "))).or_else(of_profile);
    let checked = |(url, origin): (String, String)| {
        checked_endpoint(&url).ok_or_else(|| format!("{origin} must be {ENDPOINT}"))
    };
    given.map(checked).transpose()
}

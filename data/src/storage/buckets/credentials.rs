//! Finds keys. No message from here quotes one, or anything from a file that holds one.

use std::path::Path;

use serde_json::Value;

use super::key_file::{self, Environment};
use super::profile::{Profile, Section};
use crate::storage::scheme::is_plain_name;
use crate::storage::settings::variable;
use crate::storage::{Credentials, Provider, Settings};

const AWS_KEYS: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
/// With one of these, a profile has AWS's tools fetch its keys.
const AWS_FETCHERS: [&str; 5] =
    ["role_arn", "sso_session", "sso_start_url", "login_session", "credential_process"];
pub(super) const GOOGLE_TOKEN: &str = "GOOGLE_OAUTH_ACCESS_TOKEN";
const GCLOUD_FILE: &str = ".config/gcloud/application_default_credentials.json";
/// Files of these types hold no key, but tell Google's tools how to get a token.
const GOOGLE_FETCHERS: [&str; 3] =
    ["external_account", "external_account_authorized_user", "impersonated_service_account"];

/// The keys do not implement `Debug`, so that they cannot be printed.
pub(super) struct AwsKeys {
    pub id: String,
    pub secret: String,
    pub token: Option<String>,
    /// This says in messages where the keys were found.
    pub origin: String,
}

pub(super) enum GoogleKey {
    ServiceAccount { file: String, text: String },
    User { file: String },
    Token(String),
}

pub(super) fn kind(provider: Provider, settings: &Settings) -> Result<Credentials, String> {
    let name = provider.variable_for("credentials");
    let (None, Some(given)) = (settings.credentials, variable(&name)) else {
        return Ok(settings.credentials.unwrap_or(Credentials::Keys));
    };
    let known = Credentials::ALL.iter().find(|(known, _)| known.eq_ignore_ascii_case(&given));
    known.map(|&(_, kind)| kind).ok_or(format!("{name} must be keys, instance or anonymous"))
}

/// Returns the keys of the file or profile that the settings name, else the environment's, else those
/// of the profile that AWS's tools use.
pub(super) fn aws_keys(
    settings: &Settings,
    profile: &Profile,
    variable: Environment,
) -> Result<AwsKeys, String> {
    let in_environment = AWS_KEYS.map(variable);
    let names_a_file = settings.credentials_path.is_some() || settings.profile.is_some();
    if !names_a_file && in_environment[..2].iter().any(Option::is_some) {
        return checked(in_environment, "the environment".to_owned());
    }
    if let Some(fault) = &profile.unreadable {
        return Err(fault.clone());
    }
    let sections = profile.sections();
    let has = |section: &Section, key: &str| section.values.contains_key(&key.to_uppercase());
    let with_keys = sections.iter().find(|it| AWS_KEYS[..2].iter().any(|key| has(it, key)));
    let fetcher = AWS_FETCHERS.iter().find_map(|key| {
        let origin = profile.origin(sections.iter().find(|section| has(section, key))?);
        Some(format!("{origin} gets its keys through `{key}`, which Baton does not follow"))
    });
    match (with_keys, fetcher) {
        (None, Some(cause)) => {
            return Err(format!("{cause}. {}", export_keys(&profile.name, names_a_file)));
        }
        (Some(_), Some(cause)) => tracing::warn!("{cause}; its own keys are used"),
        _ => {}
    }
    let Some(section) = with_keys.or(sections.first()) else {
        let ways = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or `s3.credentials_path`";
        return Err(none_given(Provider::S3, ways));
    };
    checked(AWS_KEYS.map(|name| section.values.get(name).cloned()), profile.origin(section))
}

fn export_keys(profile: &str, names_a_file: bool) -> String {
    let profile = shell_word(profile);
    let command =
        format!("eval \"$(aws configure export-credentials --profile {profile} --format env)\"");
    match names_a_file {
        false => format!("Put them in the environment with `{command}`"),
        true => format!(
            "Put them in the environment with `export AWS_PROFILE={profile}; {command}`, and leave \
             out `s3.profile` and `s3.credentials_path`, which win over it"
        ),
    }
}

/// Finds a service account's key, or the file that `gcloud auth application-default login` writes. The
/// environment's token serves where there is neither.
pub(super) fn google_key(settings: &Settings, variable: Environment) -> Result<GoogleKey, String> {
    let usual = || key_file::find(variable, "GOOGLE_APPLICATION_CREDENTIALS", GCLOUD_FILE);
    let Some(file) = settings.credentials_path.clone().or_else(usual) else {
        let ways =
            "Name a key file in `gcp.gcp_credentials_path` or GOOGLE_APPLICATION_CREDENTIALS";
        return google_token(variable).unwrap_or_else(|| Err(none_given(Provider::Google, ways)));
    };
    google_key_in(&file, variable)
}

/// The client reads gcloud's file by itself, before it asks for the machine's role. This gives the token
/// that must stand in for a file that the client cannot use.
pub(super) fn google_token_for_instance(
    variable: Environment,
) -> Result<Option<GoogleKey>, String> {
    let file = key_file::in_home(variable, GCLOUD_FILE);
    let key = file.map(|file| google_key_in(&file, variable)).transpose()?;
    Ok(key.filter(|key| matches!(key, GoogleKey::Token(_))))
}

fn google_key_in(file: &Path, variable: Environment) -> Result<GoogleKey, String> {
    let (text, file) = (key_file::read(file)?, file.display().to_string());
    let json: Value = serde_json::from_str(&text).unwrap_or_default();
    match json["type"].as_str() {
        Some("authorized_user") => Ok(GoogleKey::User { file }),
        Some(kind) if GOOGLE_FETCHERS.contains(&kind) => {
            google_token(variable).unwrap_or_else(|| {
                Err(format!(
                    "{file} is of the type `{kind}`, which only Google's own tools can turn into a \
                     token. Get one for an hour with `export {GOOGLE_TOKEN}=$(\
                     GOOGLE_APPLICATION_CREDENTIALS={} gcloud auth application-default \
                     print-access-token)`",
                    shell_word(&file)
                ))
            })
        }
        _ => Ok(GoogleKey::ServiceAccount { file, text }),
    }
}

fn google_token(variable: Environment) -> Option<Result<GoogleKey, String>> {
    variable(GOOGLE_TOKEN).map(|token| match fits_a_header(&token) {
        true => Ok(GoogleKey::Token(token)),
        false => Err(format!("{GOOGLE_TOKEN} has a space or a special character")),
    })
}

fn shell_word(text: &str) -> String {
    match is_plain_name(&text.replace('/', "a")) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

fn fits_a_header(key: &str) -> bool {
    key.bytes().all(|byte| byte.is_ascii_graphic())
}

fn none_given(provider: Provider, ways: &str) -> String {
    format!(
        "no credentials are given. {ways}. Or set `{}.credentials` or {} to `instance` for the role \
         of a cloud machine, or to `anonymous` for a public bucket",
        provider.block(),
        provider.variable_for("credentials")
    )
}

fn checked(keys: [Option<String>; 3], origin: String) -> Result<AwsKeys, String> {
    if let Some(bad) = keys.iter().position(|key| !key.as_deref().is_none_or(fits_a_header)) {
        return Err(format!("{} in {origin} has a space or a special character", AWS_KEYS[bad]));
    }
    match keys {
        [Some(id), Some(secret), token] => Ok(AwsKeys { id, secret, token, origin }),
        [id, ..] => Err(format!("{origin} has no {}", AWS_KEYS[usize::from(id.is_some())])),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys_in(contents: &[u8], profile: &str) -> Result<[String; 2], String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, contents).unwrap();
        let (credentials_path, profile) = (Some(file.path().to_owned()), Some(profile.to_owned()));
        let settings = Settings { credentials_path, profile, ..Settings::default() };
        let keys = aws_keys(&settings, &Profile::read(&settings, |_| None), |_| None)?;
        Ok([keys.id, keys.secret])
    }

    #[test]
    fn a_credentials_file_is_read_as_editors_save_it() {
        let text = "\u{feff}[lab]\r\n# aws_access_key_id = old\r\nAWS_ACCESS_KEY_ID=id\r\n\
            aws_secret_access_key = a+b= \r\n\r\n[default]\r\naws_access_key_id = other\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for contents in [text.as_bytes(), &utf16] {
            assert_eq!(keys_in(contents, "lab").unwrap(), ["id", "a+b="]);
        }
        let fault = keys_in(text.as_bytes(), "default").unwrap_err();
        assert!(fault.ends_with("has no AWS_SECRET_ACCESS_KEY"), "{fault}");
    }

    #[test]
    fn without_credentials_the_ways_to_give_them_are_named() {
        let (settings, empty): (_, Environment) = (Settings::default(), |_| None);
        for (fault, way) in [
            (
                aws_keys(&settings, &Profile::read(&settings, empty), empty).err(),
                "AWS_ACCESS_KEY_ID",
            ),
            (google_key(&settings, empty).err(), "gcp.gcp_credentials_path"),
        ] {
            let fault = fault.unwrap();
            assert!(fault.starts_with("no credentials are given"), "{fault}");
            assert!(fault.contains(way), "{fault}");
        }
    }

    #[test]
    fn a_fault_does_not_quote_the_key() {
        let text = b"[default]\naws_access_key_id = id\naws_secret_access_key = hidden words";
        let pasted = Path::new(r#"{"private_key": "hidden"}"#);
        for fault in [keys_in(text, "default").unwrap_err(), key_file::read(pasted).unwrap_err()] {
            assert!(!fault.contains("hidden"), "{fault}");
        }
    }
}

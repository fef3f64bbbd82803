//! Finds keys. No message from here quotes one, or anything from a file that holds one.

use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::settings::variable;
use super::{Credentials, Provider, Settings};

const MAX_FILE_BYTES: u64 = 1 << 20;
const AWS_KEYS: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];

type Environment = fn(&str) -> Option<String>;

/// The keys do not implement `Debug`, so that they cannot be printed.
pub(super) struct AwsKeys {
    pub id: String,
    pub secret: String,
    pub token: Option<String>,
    /// This says in messages where the keys were found.
    pub origin: String,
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
/// of the file that AWS's tools use.
pub(super) fn aws_keys(settings: &Settings, variable: Environment) -> Result<AwsKeys, String> {
    let in_environment = AWS_KEYS.map(variable);
    let names_a_file = settings.credentials_path.is_some() || settings.profile.is_some();
    if !names_a_file && in_environment[..2].iter().any(Option::is_some) {
        return checked(in_environment, "the environment".to_owned());
    }
    let Some(file) = file(settings, variable, "AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials")
    else {
        let ways = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or `s3.credentials_path`";
        return Err(none_given(Provider::S3, ways));
    };
    let profile = settings.profile.clone().or_else(|| variable("AWS_PROFILE"));
    let profile = profile.as_deref().unwrap_or("default");
    let mut section = ini_section(&read(&file)?, profile);
    let origin = format!("the profile [{profile}] of {}", file.display());
    checked(AWS_KEYS.map(|name| section.remove(name)), origin)
}

/// Reads a service account's key, or the file that `gcloud auth application-default login` writes.
pub(super) fn google_key_file(
    settings: &Settings,
    variable: Environment,
) -> Result<(PathBuf, String), String> {
    let usual = ".config/gcloud/application_default_credentials.json";
    let Some(file) = file(settings, variable, "GOOGLE_APPLICATION_CREDENTIALS", usual) else {
        let ways =
            "Name a key file in `gcp.gcp_credentials_path` or GOOGLE_APPLICATION_CREDENTIALS";
        return Err(none_given(Provider::Google, ways));
    };
    read(&file).map(|text| (file, text))
}

fn file(settings: &Settings, variable: Environment, name: &str, in_home: &str) -> Option<PathBuf> {
    let usual = || Some(Path::new(&variable("HOME")?).join(in_home)).filter(|file| file.exists());
    settings.credentials_path.clone().or_else(|| variable(name).map(PathBuf::from)).or_else(usual)
}

fn read(file: &Path) -> Result<String, String> {
    if file.to_string_lossy().contains(['"', '\n']) {
        return Err(
            "the credentials stand in place of their file's path. Save them in a file".into()
        );
    }
    let mut text = String::new();
    let decoded = |file| DecodeReaderBytesBuilder::new().strip_bom(true).build(file);
    fs::File::open(file)
        .and_then(|file| decoded(file).take(MAX_FILE_BYTES).read_to_string(&mut text))
        .map_err(|error| format!("cannot read the credentials in {}: {error}", file.display()))?;
    Ok(text)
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
    let fits_a_header = |key: &String| key.bytes().all(|byte| byte.is_ascii_graphic());
    if let Some(bad) = keys.iter().position(|key| !key.iter().all(fits_a_header)) {
        return Err(format!("{} in {origin} has a space or a special character", AWS_KEYS[bad]));
    }
    match keys {
        [Some(id), Some(secret), token] => Ok(AwsKeys { id, secret, token, origin }),
        [id, ..] => Err(format!("{origin} has no {}", AWS_KEYS[usize::from(id.is_some())])),
    }
}

/// Returns the values of one section, by their keys in upper case.
fn ini_section(text: &str, name: &str) -> HashMap<String, String> {
    let (mut values, mut is_inside) = (HashMap::new(), false);
    for line in text.split(['\r', '\n']).map(str::trim) {
        if let Some((header, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            is_inside = header.trim() == name;
        } else if let Some((key, value)) = line.split_once('=').filter(|_| is_inside) {
            values.insert(key.trim().to_uppercase(), value.trim().to_owned());
        }
    }
    values.retain(|_, value| !value.is_empty());
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys_in(contents: &[u8], profile: &str) -> Result<[String; 2], String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, contents).unwrap();
        let (credentials_path, profile) = (Some(file.path().to_owned()), Some(profile.to_owned()));
        let keys =
            aws_keys(&Settings { credentials_path, profile, ..Settings::default() }, |_| None)?;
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
            (aws_keys(&settings, empty).err(), "AWS_ACCESS_KEY_ID"),
            (google_key_file(&settings, empty).err(), "gcp.gcp_credentials_path"),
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
        for fault in [keys_in(text, "default").unwrap_err(), read(pasted).unwrap_err()] {
            assert!(!fault.contains("hidden"), "{fault}");
        }
    }
}

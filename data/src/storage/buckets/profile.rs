//! Reads a profile from the two files of AWS's tools, `~/.aws/credentials` and `~/.aws/config`.

use std::collections::HashMap;
use std::path::PathBuf;

use super::key_file::{self, Environment};
use crate::storage::Settings;

/// These are a section's values by their keys in upper case. A nested one has the key `OUTER.INNER`.
type Values = HashMap<String, String>;

/// It does not implement `Debug`, since it may hold keys.
pub(super) struct Profile {
    pub name: String,
    /// The credentials file wins over the config file.
    sections: Vec<Section>,
    /// This is the config file's section that the key `services` names.
    services: Values,
    /// This says why the credentials file could not be read. That matters only if its keys are needed.
    pub unreadable: Option<String>,
}

pub(super) struct Section {
    pub file: PathBuf,
    pub values: Values,
}

impl Profile {
    /// Reads the profile that the settings or the environment name. One that no file has is empty.
    pub fn read(settings: &Settings, variable: Environment) -> Self {
        let name = settings.profile.clone().or_else(|| variable("AWS_PROFILE"));
        let name = name.unwrap_or_else(|| "default".to_owned());
        let (mut sections, mut services, mut unreadable) = (Vec::new(), Values::new(), None);
        let keys = settings.credentials_path.clone();
        let usual = || key_file::find(variable, "AWS_SHARED_CREDENTIALS_FILE", ".aws/credentials");
        if let Some(file) = keys.or_else(usual) {
            match key_file::read(&file) {
                Ok(text) => {
                    let values = ini_section(&text, |header| header == name);
                    sections.push(Section { file, values });
                }
                Err(fault) => unreadable = Some(fault),
            }
        }
        let config = key_file::find(variable, "AWS_CONFIG_FILE", ".aws/config");
        if let Some(file) = config.filter(|file| file.exists()) {
            let text = key_file::read(&file).inspect_err(|fault| tracing::warn!("{fault}"));
            let text = text.unwrap_or_default();
            let values = ini_section(&text, |header| {
                names(header, "profile", &name) || (header == "default" && name == "default")
            });
            if let Some(name) = values.get("SERVICES") {
                services = ini_section(&text, |header| names(header, "services", name));
            }
            sections.extend((!values.is_empty()).then_some(Section { file, values }));
        }
        Self { name, sections, services, unreadable }
    }

    pub fn sections(&self) -> &[Section] {
        &self.sections
    }

    /// Says in messages where a section is.
    pub fn origin(&self, section: &Section) -> String {
        format!("the profile [{}] of {}", self.name, section.file.display())
    }

    pub fn region(&self) -> Option<String> {
        self.value("REGION")
    }

    pub fn endpoint(&self, variable: Environment) -> Option<String> {
        let ignore = variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS")
            .or_else(|| self.value("IGNORE_CONFIGURED_ENDPOINT_URLS"));
        let endpoint = self.services.get("S3.ENDPOINT_URL").cloned();
        let endpoint = endpoint.or_else(|| self.value("ENDPOINT_URL"));
        endpoint.filter(|_| !ignore.is_some_and(|value| value.eq_ignore_ascii_case("true")))
    }

    fn value(&self, key: &str) -> Option<String> {
        self.sections.iter().find_map(|section| section.values.get(key)).cloned()
    }
}

/// Tells whether a header of the config file is `KIND NAME`, where the name may be in quotes.
fn names(header: &str, kind: &str, name: &str) -> bool {
    header
        .split_once([' ', '\t'])
        .is_some_and(|(first, rest)| first == kind && rest.trim().trim_matches(['"', '\'']) == name)
}

fn ini_section(text: &str, is_wanted: impl Fn(&str) -> bool) -> Values {
    let (mut values, mut is_inside) = (Values::new(), false);
    // A key without a value opens a nested block, of the lines that are indented further.
    let mut block: Option<(String, usize)> = None;
    for line in text.split(['\r', '\n']) {
        let (indent, line) = (line.len() - line.trim_start().len(), line.trim());
        if let Some((header, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            (is_inside, block) = (is_wanted(header.trim()), None);
        } else if let Some((key, value)) = line.split_once('=')
            && is_inside
            && !line.starts_with(['#', ';'])
        {
            let (key, value) = (key.trim().to_uppercase(), value.trim().to_owned());
            block = block.filter(|(_, outer)| indent > *outer);
            match &block {
                Some((outer, _)) => _ = values.insert(format!("{outer}.{key}"), value),
                None if value.is_empty() => block = Some((key, indent)),
                None => _ = values.insert(key, value),
            }
        }
    }
    values.retain(|_, value| !value.is_empty());
    values
}

//! Tests downloads and buckets against servers on loopback.
//!
//! Both take their settings from the environment. So each call runs in a copy of this program that has
//! only the variables that its test gives it.

#[cfg(feature = "buckets")]
mod buckets;
#[cfg(feature = "hub")]
mod hub;
#[cfg(any(feature = "buckets", feature = "hub"))]
mod server;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use baton_data::storage::{self, Provider, Settings};
use baton_data::{model_file, model_weights};
use tempfile::TempDir;

/// This makes an upload of three parts.
const LARGE_BYTES: usize = 17 << 20;

/// A user has an empty home folder, and some variables.
struct User {
    home: TempDir,
    variables: Vec<(String, String)>,
}

impl User {
    fn new() -> Self {
        Self { home: tempfile::tempdir().unwrap(), variables: Vec::new() }
    }

    fn set(&mut self, name: &str, value: &str) -> &mut Self {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        storage::write(&self.path(name), text.as_bytes()).unwrap();
    }

    /// Makes one of the calls that [`the_call_of_another_test`] knows.
    fn call(&self, call: &str) -> Result<String, String> {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "the_call_of_another_test"]).current_dir(&self.home).env_clear();
        command.envs(env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH"));
        let result = tempfile::NamedTempFile::new().unwrap();
        command.env("HOME", self.home.path()).env("CALL", call).env("RESULT", result.path());
        let end = command.envs(self.variables.clone()).output().unwrap();
        assert!(end.status.success(), "{}", String::from_utf8_lossy(&end.stdout));
        serde_json::from_slice(&fs::read(result).unwrap()).unwrap()
    }

    #[track_caller]
    fn fails(&self, call: &str, part: &str) -> String {
        let message = self.call(call).unwrap_err();
        assert!(message.contains(part), "it lacks `{part}`: {message}");
        message
    }
}

#[test]
fn the_call_of_another_test() {
    let (Ok(call), Ok(result)) = (env::var("CALL"), env::var("RESULT")) else { return };
    let retry = env::var("RETRY_SECONDS").map_or(0, |seconds| seconds.parse().unwrap());
    let settings = Settings {
        retry: Some(Duration::from_secs(retry)),
        profile: env::var("PROFILE").ok(),
        ..Settings::default()
    };
    storage::configure(Provider::S3, settings.clone());
    storage::configure(Provider::Google, settings);
    fs::write(result, serde_json::to_vec(&make(&call).map_err(|it| it.to_string())).unwrap())
        .unwrap();
}

fn make(call: &str) -> Result<String, Box<dyn std::error::Error>> {
    Ok(match Vec::from_iter(call.split(' '))[..] {
        ["file", model, file] => fs::read_to_string(model_file(model, file)?)?,
        ["weights", model] => fs::read_to_string(model_weights(model)?)?,
        ["read", path] => String::from_utf8(storage::read(Path::new(path))?)?,
        ["write", path] => storage::write(Path::new(path), &large()).map(|()| String::new())?,
        _ => panic!("there is no call `{call}`"),
    })
}

/// Each MiB of these bytes differs from the others.
fn large() -> Vec<u8> {
    Vec::from_iter((0..LARGE_BYTES >> 20).map(|index| vec![index as u8; 1 << 20])).concat()
}

#[test]
fn the_cache_needs_no_network() {
    let mut user = User::new();
    user.write("hub/models--lab--tiny/refs/main", "abc");
    user.write("hub/models--lab--tiny/snapshots/abc/config.json", "{}");
    user.set("HF_HUB_CACHE", "hub").set("HF_HUB_OFFLINE", "1");
    assert_eq!(user.call("file lab/tiny config.json").unwrap(), "{}");
    user.fails("file lab/tiny vocab.txt", "HF_HUB_OFFLINE forbids");
}

#[test]
#[cfg(not(feature = "hub"))]
fn a_build_without_the_hub_says_so() {
    User::new().fails("weights lab/tiny", "--features hub");
}

#[test]
#[cfg(not(feature = "buckets"))]
fn a_build_without_buckets_says_so() {
    for call in ["read s3://lab/a", "write gs://lab/a"] {
        User::new().fails(call, "--features buckets");
    }
}

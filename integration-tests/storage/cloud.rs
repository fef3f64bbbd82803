//! Serves a bucket on loopback, and runs commands with its endpoint and credentials.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use baton_data::storage;
use serde_json::{Value, json};

use crate::runs::wait_until;
use crate::support::{BATON, Finished, Scratch, repository};

/// All that a command prints, and all that is downloaded, is searched for the credentials.
pub struct Cloud {
    /// The provider is `s3` or `gcp`.
    pub provider: &'static str,
    pub endpoint: String,
    keys: Scratch,
    server: RefCell<(Child, BufReader<ChildStdout>)>,
}

impl Cloud {
    pub fn start(provider: &'static str) -> Self {
        let python = env::var_os("BATON_ORACLE_PYTHON").expect("BATON_ORACLE_PYTHON is not set");
        let (keys, mut command) = (Scratch::new(), Command::new(python));
        let server = repository("integration-tests/storage/server.py");
        command.arg(server).arg(provider).arg(keys.path(""));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut answers = BufReader::new(child.stdout.take().unwrap());
        let endpoint = answer(&mut answers).as_str().unwrap().to_owned();
        Self { provider, endpoint, keys, server: RefCell::new((child, answers)) }
    }

    /// Calls a method of `Server` in `server.py`.
    pub fn ask(&self, call: Value) -> Value {
        let (child, answers) = &mut *self.server.borrow_mut();
        writeln!(child.stdin.as_mut().unwrap(), "{call}").unwrap();
        answer(answers)
    }

    /// Replaces `BUCKET` in a text with this server's bucket.
    pub fn named(&self, text: &str) -> String {
        text.replace("BUCKET", if self.provider == "s3" { "s3://lab" } else { "gs://lab" })
    }

    /// Returns the path of the credentials `right` or `wrong`.
    pub fn keys(&self, name: &str) -> String {
        self.keys.path(name).into_os_string().into_string().unwrap()
    }

    /// Prepares a command with none of the user's own settings, so that it can reach only this server.
    pub fn command(&self, scratch: &Scratch, command: &str) -> Command {
        let mut program = Command::new(BATON);
        let starts = ["AWS_", "GOOGLE_", "BATON_S3_", "BATON_GCP_"];
        let is_setting = |name: &str| starts.iter().any(|start| name.starts_with(start));
        for (name, _) in env::vars_os().filter(|(name, _)| is_setting(&name.to_string_lossy())) {
            program.env_remove(name);
        }
        for name in ["AWS_ENDPOINT_URL", "GOOGLE_BASE_URL"] {
            program.env(name, &self.endpoint);
        }
        for name in ["AWS_SHARED_CREDENTIALS_FILE", "GOOGLE_APPLICATION_CREDENTIALS"] {
            program.env(name, self.keys("right"));
        }
        program.env("HOME", scratch.path("")).env("NO_PROXY", "127.0.0.1");
        program.stdout(Stdio::piped()).stderr(Stdio::piped());
        scratch.prepared(program, &self.named(command))
    }

    /// Starts a command, and returns when the server holds its `count`th request of that pattern.
    pub fn held_at(&self, mut command: Command, pattern: &str, count: usize) -> Child {
        self.ask(json!(["hold", pattern, count]));
        let mut child = command.spawn().unwrap();
        let is_holding = || self.ask(json!(["is_holding"])) == true;
        wait_until(&mut child, || {
            thread::sleep(Duration::from_millis(20));
            is_holding()
        });
        if !is_holding() {
            panic!("no request matched {pattern}:\n{}", self.wait(child).stderr);
        }
        child
    }

    pub fn wait(&self, child: Child) -> Finished {
        let end = Finished::from(child.wait_with_output().unwrap());
        self.assert_no_secret([&end.stdout, &end.stderr].map(|text| text.as_bytes().to_vec()));
        assert!(!end.stderr.contains("panicked"), "{}", end.stderr);
        end
    }

    pub fn run(&self, mut command: Command) -> Finished {
        self.wait(command.spawn().unwrap())
    }

    /// Runs a command that must succeed, and returns its JSON.
    pub fn json(&self, scratch: &Scratch, command: &str) -> Value {
        self.run(self.command(scratch, &format!("{command} --json"))).succeeded(command).json()
    }

    /// Works as [`Self::json`] does, but as if on a machine with an empty disk.
    pub fn json_elsewhere(&self, command: &str) -> Value {
        self.json(&Scratch::new(), command)
    }

    pub fn assert_failed(&self, end: &Finished, status: i32, parts: &[&str]) {
        assert_eq!((end.status, end.stdout.as_str()), (Some(status), ""), "{}", end.stderr);
        let error = end.stderr.split_once("error: ").unwrap().1;
        for part in parts {
            assert!(error.contains(&self.named(part)), "it lacks `{part}`:\n{}", end.stderr);
        }
    }

    pub fn upload(&self, folder: &Path, prefix: &str) {
        self.ask(json!(["upload", folder, prefix]));
    }

    /// Downloads the objects under `prefix` into `run` in a new scratch folder.
    pub fn download(&self, prefix: &str) -> Scratch {
        let copy = Scratch::new();
        self.ask(json!(["download", prefix, copy.path("run")]));
        let files = storage::files(&copy.path("run")).unwrap();
        let is_text =
            |file: &&_| Path::extension(file).is_none_or(|ending| ending != "safetensors");
        let texts = files.iter().map(|file| file.as_path()).filter(is_text);
        self.assert_no_secret(texts.map(|file| fs::read(file).unwrap()));
        copy
    }

    fn assert_no_secret(&self, texts: impl IntoIterator<Item = Vec<u8>>) {
        let secrets: Vec<String> =
            serde_json::from_value(self.ask(json!(["all_secrets"]))).unwrap();
        for text in texts {
            let text = String::from_utf8_lossy(&text);
            assert!(!secrets.iter().any(|secret| text.contains(secret)), "a secret is in:\n{text}");
        }
    }
}

impl Drop for Cloud {
    fn drop(&mut self) {
        let (child, _) = self.server.get_mut();
        let _ = child.kill().and_then(|()| child.wait());
    }
}

fn answer(answers: &mut impl BufRead) -> Value {
    let line = answers.lines().next().expect("the server has ended; see `make test-storage`");
    serde_json::from_str(&line.unwrap()).unwrap()
}

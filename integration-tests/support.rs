//! Runs the binary in a scratch folder, and compares tensors.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::LazyLock;

use baton_data::shapes;
use baton_runtime::TensorFile;
use serde_json::Value;
use tempfile::TempDir;

pub use crate::golden_model::{assert_close, assert_within};

pub const BATON: &str = env!("CARGO_BIN_EXE_baton");

/// This is the user's own cache, so that models are downloaded once.
static HF_HOME: LazyLock<PathBuf> = LazyLock::new(|| {
    let in_home = || std::env::home_dir().unwrap().join(".cache/huggingface");
    std::env::var_os("HF_HOME").map_or_else(in_home, PathBuf::from)
});

/// The tiny config's `$CLIPS` points here. Each of its two sets has one clip per caption.
pub static CLIPS: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("shapes");
    let options = shapes::Options::new(32, 1);
    shapes::write(&folder, &options).unwrap();
    folder
});

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

pub fn fixture(path: &str) -> PathBuf {
    repository("integration-tests/fixtures").join(path)
}

pub fn sample(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("BATON_SAMPLES").expect("BATON_SAMPLES is not set")).join(path)
}

/// Returns the text of one of the tables in [`CLIPS`].
pub fn clip_table(name: &str) -> String {
    fs::read_to_string(CLIPS.join(name)).unwrap()
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Runs a script of `integration-tests/oracle`, which must succeed, and returns what it prints.
pub fn oracle(script: &str, arguments: &[&dyn AsRef<OsStr>]) -> String {
    let python = std::env::var_os("BATON_ORACLE_PYTHON").expect("BATON_ORACLE_PYTHON is not set");
    let script = repository("integration-tests/oracle").join(script);
    let mut program = Command::new(python);
    program.arg(&script).args(arguments).env("PYTHONPATH", repository("benchmarks"));
    let Finished { status, stdout, stderr } = program.output().unwrap().into();
    assert_eq!(status, Some(0), "{script:?}\n{stderr}");
    stdout
}

/// A scratch folder is a working directory. Commands are split at spaces, and `TINY` stands for the
/// tiny config.
pub struct Scratch(TempDir);

pub struct Finished {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Finished {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: status.code(), stdout: text(stdout), stderr: text(stderr) }
    }
}

impl Finished {
    /// Asserts that `command`, which ended so, has succeeded.
    #[track_caller]
    pub fn succeeded(self, command: &str) -> Self {
        assert_eq!(self.status, Some(0), "{command}\n{}", self.stderr);
        self
    }

    /// Asserts that the standard error has these words.
    #[track_caller]
    pub fn assert_says(&self, words: &str) {
        assert!(self.stderr.contains(words), "it lacks `{words}`:\n{}", self.stderr);
    }

    /// Returns the value for `flag` with which a refused run would fit, by the refusal's advice.
    pub fn advised(&self, flag: &str) -> &str {
        let advice = self.stderr.split_once("It fits with").expect(&self.stderr).1;
        let mut words = advice.split_whitespace().skip_while(|word| *word != flag);
        words.nth(1).expect(&self.stderr).trim_end_matches([',', '.'])
    }

    /// Parses the standard output.
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).expect(&self.stderr)
    }
}

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Parses a JSON file.
    pub fn document(&self, name: &str) -> Value {
        read_json(&self.path(name))
    }

    pub fn tensors(&self, name: &str) -> TensorFile {
        TensorFile::open(&self.path(name)).unwrap()
    }

    /// Makes `target` appear as `name`, so that commands need no path that may have a space.
    pub fn link(&self, name: &str, target: &Path) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(target, self.path(name)).unwrap();
    }

    pub fn run(&self, command: &str) -> Finished {
        self.run_with(Command::new(BATON), command)
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn succeeds(&self, command: &str) -> Finished {
        self.run(command).succeeded(command)
    }

    pub fn run_with(&self, program: Command, command: &str) -> Finished {
        self.prepared(program, command).output().unwrap().into()
    }

    /// Starts a command without waiting for it.
    pub fn spawn(&self, command: &str) -> Child {
        let mut program = self.prepared(Command::new(BATON), command);
        program.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// Prepares a command to run on the CPU, where the same bits are promised, with a cost cache of
    /// its own.
    pub fn prepared(&self, mut program: Command, command: &str) -> Command {
        let word = |word| if word == "TINY" { fixture("tiny.json") } else { PathBuf::from(word) };
        program
            .args(command.split_whitespace().map(word))
            .current_dir(self.0.path())
            .env("FIXTURES", fixture(""))
            .env("CLIPS", &*CLIPS)
            .env("CUDA_VISIBLE_DEVICES", "")
            .env("HF_HOME", &*HF_HOME)
            .env("XDG_CACHE_HOME", self.path("cache"));
        program
    }

    /// Runs a command that must succeed, and returns its JSON.
    pub fn json(&self, command: &str) -> Value {
        self.succeeds(&format!("{command} --json")).json()
    }

    /// Works as [`Self::json`] does, and also returns the process's peak resident memory in bytes.
    pub fn json_and_memory(&self, command: &str) -> (Value, u64) {
        let mut time = Command::new("/usr/bin/time");
        time.args(["--format=%M", "--output=kibibytes", BATON]);
        let json = self.run_with(time, &format!("{command} --json")).succeeded(command).json();
        let kibibytes: u64 = self.text("kibibytes").trim().parse().unwrap();
        (json, kibibytes << 10)
    }

    /// Runs a command that must end with this status and with one error that has all these parts.
    pub fn fails(&self, command: &str, status: i32, parts: &[&str]) {
        let Finished { status: actual, stdout, stderr } = self.run(command);
        assert_eq!((actual, stdout.as_str()), (Some(status), ""), "{command}\n{stderr}");
        let errors: Vec<_> = stderr.split("error: ").skip(1).collect();
        assert!(errors.len() == 1 && !stderr.contains("panicked"), "{command}\n{stderr}");
        for part in parts {
            assert!(errors[0].contains(part), "{command}\nlacks `{part}`:\n{stderr}");
        }
    }

    /// Returns the bytes that `baton export` writes with these arguments.
    pub fn export(&self, arguments: &str) -> Vec<u8> {
        self.json(&format!("export {arguments} --out exported.safetensors"));
        self.read("exported.safetensors")
    }

    /// Returns the lines of a JSON Lines file that have this key.
    pub fn lines(&self, file: &str, key: &str) -> Vec<Value> {
        let text = self.text(file);
        let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.filter(|line| line.get(key).is_some()).collect()
    }

    /// Returns the line of each update in a run's log.
    pub fn updates(&self, run: &str) -> Vec<Value> {
        self.lines(&format!("{run}/metrics.jsonl"), "loss")
    }

    /// Returns the line of each validation in a run's log.
    pub fn validations(&self, run: &str) -> Vec<Value> {
        self.lines(&format!("{run}/metrics.jsonl"), "metrics")
    }

    /// Returns a run's log without its timings.
    pub fn log(&self, run: &str) -> Vec<Value> {
        let mut lines = self.lines(&format!("{run}/metrics.jsonl"), "update");
        for line in &mut lines {
            let is_timing = |key: &str| ["samples_per_second", "data_wait"].contains(&key);
            line.as_object_mut().unwrap().retain(|key, _| !is_timing(key));
        }
        lines
    }
}

/// Returns one value of each line, by JSON pointer.
pub fn column(lines: &[Value], pointer: &str) -> Vec<f64> {
    lines.iter().map(|line| line.pointer(pointer).and_then(Value::as_f64).unwrap()).collect()
}

//! Runs the binary in a scratch folder, and compares tensors.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::LazyLock;

use baton_data::shapes;
use serde_json::Value;
use tempfile::TempDir;

pub use crate::golden_model::{assert_close, assert_within};

pub const BATON: &str = env!("CARGO_BIN_EXE_baton");

/// The user's, so that models are downloaded once.
static HF_HOME: LazyLock<PathBuf> = LazyLock::new(|| {
    let in_home = || std::env::home_dir().unwrap().join(".cache/huggingface");
    std::env::var_os("HF_HOME").map_or_else(in_home, PathBuf::from)
});

/// Where the tiny config's `$CLIPS` points: one clip per caption in each of its two sets.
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

/// Runs a script of `integration-tests/oracle`, which must succeed, and returns what it prints.
pub fn oracle(script: &str, arguments: &[&dyn AsRef<OsStr>]) -> String {
    let python = std::env::var_os("BATON_ORACLE_PYTHON").expect("BATON_ORACLE_PYTHON is not set");
    let script = repository("integration-tests/oracle").join(script);
    let Finished { status, stdout, stderr } =
        Command::new(python).arg(&script).args(arguments).output().unwrap().into();
    assert_eq!(status, Some(0), "{script:?}\n{stderr}");
    stdout
}

/// A working directory. Commands are split at spaces, and `TINY` stands for the tiny config.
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
    fn json(self, command: &str) -> Value {
        assert_eq!(self.status, Some(0), "{command}\n{}", self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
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

    /// Makes `target` appear as `name`, so that commands need no path that may have a space.
    pub fn link(&self, name: &str, target: &Path) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(target, self.path(name)).unwrap();
    }

    pub fn run(&self, command: &str) -> Finished {
        self.run_with(Command::new(BATON), command)
    }

    pub fn run_with(&self, program: Command, command: &str) -> Finished {
        self.prepared(program, command).output().unwrap().into()
    }

    /// Starts a command without waiting for it.
    pub fn spawn(&self, command: &str) -> Child {
        let mut program = self.prepared(Command::new(BATON), command);
        program.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// Always on the CPU, where the same bits are promised, and with a cost cache of its own.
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
        self.run(&format!("{command} --json")).json(command)
    }

    /// The same, with the most memory that the process had resident, in bytes.
    pub fn json_and_memory(&self, command: &str) -> (Value, u64) {
        let mut time = Command::new("/usr/bin/time");
        time.args(["--format=%M", "--output=kibibytes", BATON]);
        let json = self.run_with(time, &format!("{command} --json")).json(command);
        (
            json,
            fs::read_to_string(self.path("kibibytes")).unwrap().trim().parse::<u64>().unwrap()
                << 10,
        )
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

    /// The bytes of `baton export` with these arguments.
    pub fn export(&self, arguments: &str) -> Vec<u8> {
        self.json(&format!("export {arguments} --out exported.safetensors"));
        fs::read(self.path("exported.safetensors")).unwrap()
    }

    /// The lines of a JSON Lines file that have this key.
    pub fn lines(&self, file: &str, key: &str) -> Vec<Value> {
        let text = fs::read_to_string(self.path(file)).unwrap();
        let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.filter(|line| line.get(key).is_some()).collect()
    }
}

/// One value of each line, by JSON pointer.
pub fn column(lines: &[Value], pointer: &str) -> Vec<f64> {
    lines.iter().map(|line| line.pointer(pointer).and_then(Value::as_f64).unwrap()).collect()
}

//! Logs to Weights & Biases while a run goes on. The official client is Python's, so it runs in a process
//! of its own, unless this process is Python.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::thread;

use anyhow::Result;
use serde_json::{Map, Value};
use tracing::warn;

use super::TrainOptions;
use crate::bad_input;

const CLIENT: &str = include_str!("live_log.py");

type Sink = Box<dyn Fn(String) + Send>;

thread_local! {
    static OWN_CLIENT: RefCell<Option<Sink>> = const { RefCell::new(None) };
}

impl TrainOptions {
    /// Runs `train`, whose live log then starts no client. `log` gets each JSON object of figures.
    #[doc(hidden)]
    pub fn with_live_log<T>(log: impl Fn(String) + Send + 'static, train: impl FnOnce() -> T) -> T {
        let outer = OWN_CLIENT.replace(Some(Box::new(log)));
        let result = train();
        OWN_CLIENT.set(outer);
        result
    }
}

pub struct LiveLog(Sink);

impl LiveLog {
    /// Returns once the client has started a run.
    pub fn start(project: &str, name: &str) -> Result<Self> {
        if let Some(log) = OWN_CLIENT.take() {
            return Ok(Self(log));
        }
        let process = Process::start(project, name)?;
        Ok(Self(Box::new(move |figures| process.add(figures))))
    }

    /// Logs a line of the run's log, with its figures named as in `train/loss`.
    pub fn add(&self, line: &Value) {
        let groups = match line["metrics"].as_object() {
            Some(groups) => Vec::from_iter(groups.iter().map(|(name, own)| (name.as_str(), own))),
            None => vec![("train", line)],
        };
        let mut figures = Map::from_iter([("update".to_owned(), line["update"].clone())]);
        for (group, own) in groups {
            let named = own.as_object().into_iter().flatten().filter(|(name, _)| *name != "update");
            figures.extend(named.map(|(name, it)| (format!("{group}/{name}"), it.clone())));
        }
        (self.0)(Value::Object(figures).to_string());
    }
}

struct Process {
    client: Child,
    /// A thread writes these, so that a slow network never holds up the run.
    lines: Option<Sender<String>>,
}

impl Process {
    fn start(project: &str, name: &str) -> Result<Self> {
        let python = std::env::var("BATON_PYTHON").unwrap_or_else(|_| "python3".to_owned());
        let refusal = |cause: &str| {
            bad_input!(
                "`trainer.wandb` is \"live\", and {python} {cause}. Run `pip install wandb` and `wandb \
                 login`, or name another Python in BATON_PYTHON"
            )
        };
        let mut command = Command::new(&python);
        // In a group of its own, it outlasts a Ctrl-C and logs the last updates.
        command.args(["-c", CLIENT, project, name]).process_group(0);
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut client = spawned.map_err(|error| refusal(&format!("cannot start: {error}")))?;
        let (mut input, output) =
            client.stdin.take().zip(client.stdout.take()).expect("both are piped");
        let (lines, queue) = mpsc::channel::<String>();
        thread::Builder::new().name("wandb".to_owned()).spawn(move || {
            if queue.iter().try_for_each(|line| writeln!(input, "{line}")).is_err() {
                warn!("the client of Weights & Biases has ended, and the run goes on without it");
            }
        })?;
        let log = Self { client, lines: Some(lines) };
        match BufReader::new(output).lines().next().transpose()?.as_deref() {
            Some("ready") => Ok(log),
            answer => Err(refusal(&format!("cannot log: {}", answer.unwrap_or("it has ended")))),
        }
    }

    fn add(&self, figures: String) {
        let _ = self.lines.as_ref().map(|lines| lines.send(figures));
    }
}

/// Waits until the client has sent all.
impl Drop for Process {
    fn drop(&mut self) {
        self.lines = None;
        let _ = self.client.wait();
    }
}

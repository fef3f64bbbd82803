//! Logs to Weights & Biases while a run goes on. The official client is Python's, so it runs in a process
//! of its own, which reads the lines of the run's log.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Sender};
use std::thread;

use anyhow::Result;
use serde_json::Value;
use tracing::warn;

use crate::bad_input;

const CLIENT: &str = include_str!("live_log.py");

pub struct LiveLog {
    client: Child,
    /// A thread writes these, so that a slow network never holds up the run.
    lines: Option<Sender<String>>,
}

impl LiveLog {
    /// Returns once the client has started a run.
    pub fn start(project: &str, name: &str) -> Result<Self> {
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

    pub fn add(&self, line: &Value) {
        self.lines.iter().for_each(|lines| _ = lines.send(line.to_string()));
    }
}

/// Waits until the client has sent all.
impl Drop for LiveLog {
    fn drop(&mut self) {
        self.lines = None;
        let _ = self.client.wait();
    }
}

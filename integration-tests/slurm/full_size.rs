//! Interrupts a job of `scripts/train.sbatch` in each way that Slurm has.

use std::sync::LazyLock;

use serde_json::Value;

use super::cluster::Cluster;
use crate::runs::logged_lines;
use crate::support::{Scratch, repository};

const UPDATES: u64 = 120;
const ARGUMENTS: &str =
    "TINY --accelerator cpu --threads 1 --set trainer.epochs=30 --out run --json";

/// Holds the weights of a run in one process, and its log without the timings.
static UNBROKEN: LazyLock<(Vec<u8>, Vec<Value>)> = LazyLock::new(|| {
    let scratch = Scratch::new();
    scratch.succeeds(&format!("train {ARGUMENTS}"));
    (scratch.export("run"), scratch.log("run"))
});

/// This is the script's job, with all that its header asks for but the second node.
struct Training {
    cluster: Cluster,
    job: String,
}

impl Training {
    fn submit(partition: &str, more_arguments: &str) -> Self {
        let cluster = Cluster::start();
        cluster.scratch.link("train.sbatch", &repository("scripts/train.sbatch"));
        let job = cluster.submit(&format!(
            "--nodes=1 --partition={partition} --output=summaries --error=errors train.sbatch \
             {ARGUMENTS} {more_arguments}"
        ));
        Self { cluster, job }
    }

    /// Submits the job, and waits for its first updates.
    fn under_way(partition: &str) -> Self {
        let training = Self::submit(partition, "");
        training.wait_for_updates();
        training
    }

    fn wait_for_updates(&self) {
        let lines = logged_lines(&self.cluster.scratch) + 2;
        self.cluster.wait_for("updates", || logged_lines(&self.cluster.scratch) >= lines);
    }

    fn wait_for_requeue(&self) {
        self.cluster.wait_for("a requeue", || self.cluster.field(&self.job, "State") == "PENDING");
    }

    /// Runs a command of Slurm's, in which `JOB` stands for this job.
    fn command(&self, command: &str) {
        self.cluster.run(&command.replace("JOB", &self.job));
    }

    /// Keeps a short run from ending while Slurm makes up its mind. Slurm sends SIGCONT before a
    /// signal of its own.
    fn pause(&self) {
        self.command("scancel --signal=STOP JOB");
    }

    /// Runs a job of a higher priority that needs the whole node.
    fn preempt(&self) {
        self.pause();
        let urgent = self.cluster.submit("--partition=urgent --cpus-per-task=32 --wrap=true");
        assert_eq!(self.cluster.last_state(&urgent), "COMPLETED");
    }

    /// Asserts that the job has ended in this state, and that these signals have stopped its starts.
    /// Returns the summary of each start.
    #[track_caller]
    fn ended(&self, state: &str, signals: &[Option<&str>]) -> Vec<Value> {
        assert_eq!(self.cluster.last_state(&self.job), state);
        let summaries = self.cluster.scratch.lines("summaries", "signal");
        assert_eq!(Vec::from_iter(summaries.iter().map(|it| it["signal"].as_str())), signals);
        summaries
    }

    /// Asserts that the signal has stopped the run part of the way, and that it has gone on from
    /// that very update to the bits of an unbroken run.
    #[track_caller]
    fn goes_on_after(&self, signal: &str) {
        let (summaries, scratch) =
            (self.ended("COMPLETED", &[Some(signal), None]), &self.cluster.scratch);
        let updates = [0, 1].map(|start| summaries[start]["updates"].as_u64().unwrap());
        assert!((1..UPDATES).contains(&updates[0]) && updates[1] == UPDATES, "{updates:?}");
        let resumed = format!("Resuming from {}", summaries[0]["checkpoint"].as_str().unwrap());
        let errors = scratch.text("errors");
        assert!(errors.contains(&resumed) && errors.contains("in 4 processes"));
        assert!((scratch.export("run"), scratch.log("run")) == *UNBROKEN);
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_job_goes_on_after_the_warning_of_its_time_limit() {
    let training = Training::under_way("usual");
    training.pause();
    training.command("scontrol update JobId=JOB TimeLimit=5");
    training.wait_for_requeue();
    training.command("scontrol update JobId=JOB TimeLimit=60");
    training.goes_on_after("SIGUSR1");
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_job_listens_on_loopback_alone_and_goes_on_after_a_signal_from_its_user() {
    let training = Training::under_way("usual");
    let sockets = training.cluster.run("ss --no-header --listening --tcp --numeric");
    training.command("scancel --signal=USR1 JOB");
    let is_local = |socket: &str| socket.contains(" 127.0.0.1:");
    assert!(sockets.contains(":20001 ") && sockets.lines().all(is_local), "{sockets}");
    training.goes_on_after("SIGUSR1");
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_job_goes_on_after_a_requeue() {
    let training = Training::under_way("usual");
    training.command("scontrol requeue JOB");
    training.goes_on_after("SIGTERM");
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_job_goes_on_after_a_preemption_without_a_grace_time() {
    let training = Training::under_way("usual");
    training.preempt();
    training.goes_on_after("SIGTERM");
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_job_goes_on_after_a_preemption_with_a_grace_time() {
    let training = Training::under_way("graceful");
    training.preempt();
    training.goes_on_after("SIGTERM");
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_job_that_is_cancelled_or_terminated_or_wrong_is_not_requeued() {
    let cancelled = Training::under_way("usual");
    cancelled.command("scancel JOB");
    cancelled.ended("CANCELLED", &[Some("SIGTERM")]);

    // An earlier pre-emption must not make this signal look like another.
    let terminated = Training::under_way("graceful");
    terminated.preempt();
    terminated.wait_for_updates();
    terminated.command("scancel --signal=TERM JOB");
    terminated.ended("FAILED", &[Some("SIGTERM"); 2]);

    let wrong = Training::submit("usual", "--replicas 3");
    wrong.ended("FAILED", &[]);
    assert!(wrong.cluster.scratch.text("errors").contains("3 replicas cannot share 4 devices"));
}

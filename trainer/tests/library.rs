//! Tests the trainer as a guest in another program, where it takes all that it needs as arguments.

use std::fs;
use std::net::TcpListener;
use std::path::Path;

use baton_runtime::{Pipeline, ProcessGroup, Rendezvous};
use baton_trainer::{
    Accelerator, Devices, Epoch, JobLoader, Ranks, Recipe, Session, Task, TaskSpec, TrainOptions,
    Updates, plan, train,
};
use serde_json::{Value, json};

#[path = "../../examples/own_trainer/src/main.rs"]
#[expect(dead_code, reason = "its `main` is not run")]
mod example;

fn session(ranks: Ranks) -> Session {
    let mut session = Session::default();
    (session.machine.accelerator, session.machine.devices) =
        (Accelerator::Cpu, Some(Devices::Count(1)));
    session.ranks = ranks;
    session
}

fn trained(session: &Session, run: &Path) -> Value {
    let config = json!({
        "sine": {"epochs": 1},
        "pipeline": {"gradientAccumulation": 4, "executable_cache_dir": ""},
        "trainer": {"sharded_checkpoints": false},
    });
    let job =
        JobLoader::new(session, &[example::RECIPE]).load_document(config, Path::new("sine.json"));
    let mut options = TrainOptions::default();
    (options.out, options.resume) = (Some(run.to_owned()), true);
    train(job.unwrap(), &options).unwrap().json
}

fn weights(summary: &Value) -> Vec<u8> {
    fs::read(Path::new(summary["checkpoint"].as_str().unwrap()).join("weights.safetensors"))
        .unwrap()
}

#[test]
fn two_ranks_in_one_process_train_as_one_does() {
    let folder = tempfile::tempdir().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let rank = |rank, listener| {
        let mut rendezvous = Rendezvous::new(rank, 2, "127.0.0.1", port);
        rendezvous.listener = listener;
        let group = ProcessGroup::join(rendezvous).unwrap();
        let summary =
            trained(&session(Ranks::of_group(group.clone(), rank)), &folder.path().join("two"));
        group.finish().unwrap();
        summary
    };
    let together = std::thread::scope(|scope| {
        scope.spawn(|| rank(1, None));
        rank(0, Some(listener))
    });
    assert_eq!(together["devices"].as_array().unwrap().len(), 2);
    assert!(
        weights(&together)
            == weights(&trained(&session(Ranks::default()), &folder.path().join("one")))
    );
}

#[test]
fn a_stop_holds_for_its_own_session_and_the_process_stays_as_it_was() {
    let handlers = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
        // The first threads of a process bring handlers of glibc's own, above signal 31.
        u64::from_str_radix(mask.trim(), 16).unwrap() & 0x7fff_ffff
    };
    let (folder, before) = (tempfile::tempdir().unwrap(), handlers());
    let stopped = session(Ranks::default());
    stopped.request_stop();
    assert_eq!(trained(&stopped, folder.path())["updates"], 0);
    assert_eq!(trained(&session(Ranks::default()), folder.path())["updates"], 32);
    assert_eq!(handlers(), before);
    assert!(!tracing::dispatcher::has_been_set());
}

#[test]
fn phases_that_a_resume_could_not_tell_apart_are_refused() {
    struct Twice<'a>(Box<dyn Task + 'a>);
    impl Task for Twice<'_> {
        fn spec(&self) -> anyhow::Result<TaskSpec> {
            let mut spec = self.0.spec()?;
            spec.phases.extend(self.0.spec()?.phases);
            Ok(spec)
        }
        fn updates(&self, epoch: Epoch, from: usize, on: &Pipeline) -> anyhow::Result<Updates<'_>> {
            self.0.updates(epoch, from, on)
        }
    }
    let twice = Recipe::new("twice", &["sine"], example::read, |job, _| {
        Ok(Box::new(Twice(Box::new(example::Sine(job)))))
    });
    let job = JobLoader::new(&Session::default(), &[twice])
        .load_document(json!({"sine": {}}), Path::new(""));
    assert!(
        plan(&job.unwrap(), &Default::default())
            .unwrap_err()
            .to_string()
            .contains("a name of its own")
    );
}

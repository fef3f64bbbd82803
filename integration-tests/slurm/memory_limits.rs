//! Tests that the free memory is what a job's limit leaves, with a control group and without.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use bytesize::ByteSize;
use serde_json::Value;

use super::cluster::Cluster;
use crate::support::{BATON, Scratch, repository};

/// `dd` holds 512 MiB until the end of the pipe's reader, which waits for it to have them.
const HOLD: &str = "dd if=/dev/zero bs=512M count=1 status=none";
const AWAIT_HOLDER: &str = "head -c 1 >/dev/null";

/// Asserts that `baton doctor` has found what the holder and Baton itself leave of 1.5 GiB.
#[track_caller]
fn assert_free_beside_the_holder(doctor: &Value) {
    let checks = doctor["checks"].as_array().unwrap();
    let found = &checks.iter().find(|check| check["name"] == "memory").unwrap()["found"];
    let free: ByteSize = found.as_str().unwrap().trim_end_matches(" free").parse().unwrap();
    assert!((ByteSize::mib(512)..ByteSize::mib(1024)).contains(&free), "{free}");
}

#[test]
#[ignore = "needs root and Slurm"]
fn full_size_the_processes_of_a_slurm_job_share_its_memory_and_another_job_has_its_own() {
    let cluster = Cluster::start();
    let scratch = &cluster.scratch;
    scratch.write("other.sh", format!("#!/bin/sh\n{HOLD} | ({AWAIT_HOLDER}; >held; sleep 600)"));
    cluster.submit("other.sh");
    cluster.wait_for("the other job", || scratch.path("held").exists());

    // The holder and Baton are two tasks of one step.
    let task = format!(
        "if [ $SLURM_PROCID = 0 ]; then exec {HOLD} >pipe; fi
         exec <pipe; {AWAIT_HOLDER}; baton doctor --json >doctor.json"
    );
    scratch.write("task.sh", task);
    scratch.write("job.sh", "#!/bin/sh\nrm -f doctor.json pipe; mkfifo pipe; srun sh task.sh");
    for limit in ["--mem=1536", "--mem-per-cpu=768", "--mem-per-gpu=512 --gpus=3"] {
        cluster.last_state(&cluster.submit(&format!("--ntasks=2 {limit} job.sh")));
        assert_free_beside_the_holder(&scratch.document("doctor.json"));
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn full_size_a_run_that_would_not_fit_its_slurm_job_is_refused() {
    let cluster = Cluster::start();
    cluster.scratch.link("train.sbatch", &repository("scripts/train.sbatch"));
    // The parameters and their training state take over 2 GiB.
    let job = cluster.submit(
        "--nodes=1 --mem=2G --error=errors train.sbatch TINY --accelerator cpu --out run \
         --max-updates 1 --set arch.args.video_params.embed_dim=1728",
    );
    assert_eq!(cluster.last_state(&job), "FAILED");
    let errors = cluster.scratch.text("errors");
    assert!(errors.contains("free, but parameters, gradients and optimizer state take"));
}

/// Holds a control group with a limit, and in it one without for each of [`Self::TASKS`].
struct LimitedGroup(PathBuf);

impl LimitedGroup {
    const TASKS: [&str; 2] = ["holder", "baton"];

    /// Under version 1 it is made in this process's own group. Version 2 gives no controller to the
    /// children of a group that has processes, so there it is made beside it.
    fn new(limit: ByteSize) -> Self {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = |mark| memberships.lines().find_map(|line| Some(line.split_once(mark)?.1));
        let (mount, name) = (Path::new("/sys/fs/cgroup"), format!("baton-{}", std::process::id()));
        let (parent, limit_file) = match own(":memory:/") {
            Some(own) => (mount.join("memory").join(own), "memory.limit_in_bytes"),
            None => (mount.join(Path::new(own("0::/").unwrap()).with_file_name("")), "memory.max"),
        };
        let group = Self(parent.join(name));
        for task in Self::TASKS {
            fs::create_dir_all(group.0.join(task)).expect("it needs root");
        }
        fs::write(group.0.join(limit_file), limit.as_u64().to_string()).unwrap();
        group
    }
}

impl Drop for LimitedGroup {
    fn drop(&mut self) {
        for folder in Self::TASKS.into_iter().chain([""]) {
            let _ = fs::remove_dir(self.0.join(folder));
        }
    }
}

#[test]
#[ignore = "needs root"]
fn full_size_the_limit_of_a_control_group_above_counts_its_other_tasks_and_not_the_file_cache() {
    let (scratch, group) = (Scratch::new(), LimitedGroup::new(ByteSize::mib(1536)));
    scratch.link("group", &group.0);
    scratch.link("baton", Path::new(BATON));
    // A process that writes 0 there moves itself.
    let script = format!(
        "(echo 0 >group/holder/cgroup.procs && exec {HOLD}) |
         (echo 0 >group/baton/cgroup.procs && {AWAIT_HOLDER} &&
          dd if=/dev/zero of=cached bs=1M count=640 status=none && exec ./baton doctor --json)"
    );
    scratch.write("tasks.sh", script);
    let doctor = scratch.run_with(Command::new("sh"), "tasks.sh").succeeded("tasks.sh");
    assert_free_beside_the_holder(&doctor.json());
}

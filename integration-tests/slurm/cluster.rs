//! Starts a Slurm of one node that only the test can reach, and gives it commands.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::runs::wait_until;
use crate::support::{BATON, Finished, Scratch, repository};

pub struct Cluster {
    /// Jobs run here.
    pub scratch: Scratch,
    node: Child,
    /// The daemons' files are apart from the jobs', since a socket's path has to be short.
    folder: TempDir,
}

impl Cluster {
    pub fn start() -> Self {
        let (scratch, folder) = (Scratch::new(), TempDir::new().unwrap());
        // munged refuses a socket that some users cannot reach.
        fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        let config = include_str!("slurm.conf").replace("FOLDER", folder.path().to_str().unwrap());
        fs::write(folder.path().join("slurm.conf"), config).unwrap();
        let log = File::create(folder.path().join("log")).unwrap();
        let mut node = Command::new("unshare")
            .args(["--net", "--uts", "--pid", "--fork", "--mount-proc"])
            .arg(repository("integration-tests/slurm/node.sh"))
            .current_dir(&folder)
            .env("SLURM_CONF", folder.path().join("slurm.conf"))
            .stdin(Stdio::piped())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap();
        // No client may run before the namespaces exist, or it would call the machine's own Slurm.
        let has_started = || folder.path().join("slurmd.pid").exists();
        wait_until(&mut node, has_started);
        let (has_started, cluster) = (has_started(), Self { scratch, node, folder });
        assert!(
            has_started,
            "Slurm has not started: it needs root, and `make test-slurm` installs it"
        );
        cluster.wait_for("the node", || cluster.run("sinfo --noheader --format=%T") == "idle");
        cluster
    }

    /// Runs a command on the node, which must succeed, and returns what it prints.
    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        let ended = Finished::from(self.prepared(command).output().unwrap());
        ended.succeeded(command).stdout.trim().to_owned()
    }

    /// Submits a job with these arguments of `sbatch`, and returns its number.
    #[track_caller]
    pub fn submit(&self, arguments: &str) -> String {
        self.run(&format!("sbatch --parsable {arguments}"))
    }

    /// Returns a field of a job, by its name for `squeue --Format`.
    pub fn field(&self, job: &str, name: &str) -> String {
        self.run(&format!("squeue --noheader --states=all --jobs={job} --Format={name}"))
    }

    /// Waits until a job neither runs nor will run again, and returns its state.
    pub fn last_state(&self, job: &str) -> String {
        let mut state = String::new();
        self.wait_for("the job's end", || {
            state = self.field(job, "State");
            ["COMPLETED", "FAILED", "CANCELLED", "PREEMPTED", "TIMEOUT"].contains(&&*state)
        });
        state
    }

    pub fn wait_for(&self, event: &str, mut has_happened: impl FnMut() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(180);
        while !has_happened() {
            assert!(Instant::now() < deadline, "waited in vain for {event}");
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    fn prepared(&self, command: &str) -> Command {
        let mut program = Command::new("nsenter");
        // A job inherits this environment, which must have nothing of a Slurm that runs the tests.
        let own_folder = Path::new(BATON).parent().unwrap().display();
        program.env_clear().env("PATH", format!("{own_folder}:/usr/bin:/bin"));
        program.env("SLURM_CONF", self.folder.path().join("slurm.conf"));
        program.args(["--net", "--uts", "--target", &self.node.id().to_string()]);
        self.scratch.prepared(program, command)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Waiting closes the node's standard input, which ends it with all its daemons and jobs.
        let _ = self.node.wait();
        if std::thread::panicking() {
            for file in [self.folder.path().join("log"), self.scratch.path("errors")] {
                eprintln!("{}", fs::read_to_string(file).unwrap_or_default());
            }
        }
    }
}

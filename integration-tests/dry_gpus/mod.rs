//! Tests the CUDA path, on the GPUs of `integration-tests/dry-gpu`, which count and compute nothing.

mod counts;
mod estimates;
mod failures;
mod full_size;
mod nccl;
mod order;
mod runs;
mod shards;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use baton_torch_ext::device::libtorch_version;
use order::Logs;
use serde_json::Value;

use crate::support::{BATON, Finished, Scratch, fixture, repository};

/// Lists each model's tiny config, which has layers for at least two logical devices.
const MODELS: [(&str, &str); 5] = [
    ("frozen", "TINY"),
    ("bert", "configs/bert-tiny.json --set validation.max_samples=16"),
    ("gnmt", "configs/gnmt-tiny.json --set eval_params.data_layer_params.pairs=8"),
    ("auto-encoder", "diffusion.json --model diffusion_auto_encoder"),
    ("transformer", "diffusion.json --model transformer_ardm"),
];

const ON_GPUS: &str = "--accelerator cuda --json";
const GRAPHS: &str = "--set pipeline.cuda_graphs=true";
const NO_GRAPHS: &str = "--set pipeline.cuda_graphs=false";

/// Stands for a machine with dry GPUs, and a working directory on it.
struct Machine {
    scratch: Scratch,
    binary: PathBuf,
    /// These environment variables configure the dry-GPU library.
    variables: Vec<(&'static str, u64)>,
}

/// Adds up the rows of the reports from all of a command's processes.
struct Counts(BTreeMap<String, i64>);

/// Holds the results of a command that succeeded without a fault, and in an order that NCCL allows.
struct Outcome {
    json: Value,
    stderr: String,
    counts: Counts,
    logs: Logs,
}

/// Picks the value for the torch of this build, of those for 2.11 and 2.16.
fn by_torch<T>(oldest: T, newest: T) -> T {
    if libtorch_version().starts_with("2.11.") { oldest } else { newest }
}

fn python() -> std::ffi::OsString {
    std::env::var_os("BATON_ORACLE_PYTHON").expect("BATON_ORACLE_PYTHON is not set")
}

impl Machine {
    fn new(gpus: u64) -> Self {
        let scratch = Scratch::new();
        scratch.link("configs", &repository("configs"));
        scratch.link("benchmarks", &repository("benchmarks"));
        scratch.link("diffusion.json", &fixture("diffusion/small.json"));
        Self { scratch, binary: BATON.into(), variables: vec![("DRY_GPUS", gpus)] }
    }

    fn with_nccl(self) -> Self {
        let binary = Path::new(BATON).with_file_name("baton-nccl");
        assert!(binary.exists(), "{binary:?} is missing; `make test-dry-gpus` builds it");
        Self { binary, ..self }
    }

    fn with(mut self, variable: &'static str, value: u64) -> Self {
        self.variables.push((variable, value));
        self
    }

    fn run(&self, command: &str) -> (Finished, Counts) {
        let (finished, counts, _) = self.launch(&format!("{command} {ON_GPUS}"));
        (finished, counts)
    }

    /// Runs the binary on the GPUs, which must see no fault however it ends.
    fn launch(&self, command: &str) -> (Finished, Counts, Logs) {
        let reports = tempfile::tempdir_in(self.scratch.path("")).unwrap();
        let mut program = Command::new(repository("integration-tests/dry-gpu/run"));
        // The library is compiled once for all tests, and each keeps its own measured costs.
        program.args(["env", "XDG_CACHE_HOME=cache"]).arg(&self.binary);
        let output = self
            .scratch
            .prepared(program, command)
            .env_remove("CUDA_VISIBLE_DEVICES")
            .env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"))
            .env("PYTHON", python())
            .env("DRY_GPU_REPORT", reports.path().join("report"))
            .envs(self.variables.iter().map(|(name, value)| (name, value.to_string())))
            .output();
        let (finished, counts) = (Finished::from(output.unwrap()), Counts::read(reports.path()));
        let faults: Vec<_> = counts.0.keys().filter(|row| row.starts_with("fault:")).collect();
        assert!(faults.is_empty(), "{command}\n{faults:#?}\n{}", finished.stderr);
        (finished, counts, Logs::read(reports.path()))
    }

    fn succeeds(&self, command: &str) -> Outcome {
        let (Finished { status, stdout, stderr }, counts, logs) =
            self.launch(&format!("{command} {ON_GPUS}"));
        assert_eq!(status, Some(0), "{command}\n{stderr}");
        assert!(counts.launches() > 0, "{command} reports no launches");
        logs.clone().replay().unwrap_or_else(|deadlock| panic!("{command}\n{deadlock}"));
        Outcome { json: serde_json::from_str(&stdout).unwrap(), stderr, counts, logs }
    }

    /// Counts what one more update takes, once costs are measured and graphs recorded. `command`
    /// gives the command line for a number of updates.
    fn per_update(&self, command: impl Fn(usize) -> String) -> Counts {
        let counts = |updates| self.succeeds(&command(updates)).counts;
        let [_, mut few] = [1, 2].map(counts);
        // Timings that other tests have spoiled are not kept, so a later run may still measure.
        let settled = (0..20).find_map(|_| {
            let [more, again] = [3, 2].map(counts);
            (std::mem::replace(&mut few, again).launches() == few.launches()).then_some(more)
        });
        let more = settled.expect("every run has measured some layer");
        Counts(more.0.iter().map(|(row, count)| (row.clone(), count - few.of(row))).collect())
    }

    fn per_update_of_bench(&self, arguments: &str) -> Counts {
        self.per_update(|updates| format!("bench {arguments} --updates {updates}"))
    }
}

impl Counts {
    fn read(folder: &Path) -> Self {
        let mut sums = BTreeMap::new();
        let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        for report in files.filter(|file| file.extension().unwrap() == "tsv") {
            for line in fs::read_to_string(report).unwrap().lines() {
                let (row, count) = line.rsplit_once('\t').unwrap();
                *sums.entry(row.to_owned()).or_default() += count.parse::<i64>().unwrap();
            }
        }
        Self(sums)
    }

    fn of(&self, row: &str) -> i64 {
        self.0.get(row).copied().unwrap_or(0)
    }

    /// Counts all that the host queues except transfers, as `count.py` does.
    fn launches(&self) -> i64 {
        let kernels = self.0.iter().filter(|(row, _)| row.starts_with("kernel "));
        let others = ["products", "memsets", "copies_within_gpu", "graph_launches"];
        kernels.map(|(_, count)| *count).chain(others.map(|row| self.of(row))).sum()
    }
}

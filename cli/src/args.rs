//! The command line.

use std::num::{NonZeroU16, NonZeroUsize};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use baton_runtime::Schedule;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::config::{Config, Override, SCHEDULES, parse_bytes};

/// Trains models through a pipeline of devices. The split changes speed and memory, never the result.
#[derive(Parser)]
#[command(name = "baton", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Make a small video set, train on it and evaluate, with no download
    Demo {
        #[command(flatten)]
        run: RunArguments,
    },
    /// Write a config for your own clips and captions, fitted to this machine
    Init {
        #[command(flatten)]
        init: crate::init::Arguments,
    },
    /// Train the model that a config describes
    Train {
        /// A JSON config
        config: PathBuf,
        /// Go on from the run's newest checkpoint, or start if it has none
        #[arg(long)]
        resume: bool,
        #[command(flatten)]
        run: RunArguments,
        #[command(flatten)]
        launch: LaunchArguments,
    },
    /// Write one HTML page about a run, which may still be going, or about several
    Report {
        /// Runs' folders. Their curves are overlaid
        #[arg(required = true, value_name = "RUN")]
        runs: Vec<PathBuf>,
        /// The page [default: report.html in a single run's folder, else in this one]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
        /// Say how a bucket is reached, as in s3.endpoint=URL
        #[arg(long = "set", value_name = "a.b=VALUE")]
        overrides: Vec<Override>,
    },
    /// Score a checkpoint on a config's inference set
    Eval {
        #[command(flatten)]
        inference: InferenceArguments,
    },
    /// Write the embeddings of a retrieval model's inference set, or an auto-encoder's latents of videos
    Embed {
        #[command(flatten)]
        inference: InferenceArguments,
        /// For an auto-encoder: the folder of captioned videos
        #[arg(long, value_name = "FOLDER")]
        videos: Option<PathBuf>,
        /// The safetensors file, with the rows' paths beside it in its name + .items.jsonl; or the folder of latents
        #[arg(long, value_name = "PATH")]
        out: PathBuf,
    },
    /// Translate lines of text with GNMT
    Translate {
        #[command(flatten)]
        translate: crate::gnmt::translate::Arguments,
    },
    /// Generate latents for a prompt with the diffusion transformer, and decode them to a video
    Sample {
        #[command(flatten)]
        sample: crate::diffusion::sample::Arguments,
    },
    /// Embed a folder of videos and images for `search`, or what has changed in it
    Index {
        #[command(flatten)]
        index: IndexArguments,
    },
    /// Print an index's best matches for a sentence
    Search {
        /// What `baton index` wrote
        index: PathBuf,
        /// What the clip shows
        #[arg(required = true)]
        text: Vec<String>,
        /// How many matches to print
        #[arg(long, value_name = "K", default_value = "5")]
        top: NonZeroUsize,
    },
    /// Write a run's f32 weights under the published parameter names
    Export {
        /// A run's folder, or one checkpoint in it
        run: PathBuf,
        /// Take the checkpoint with the best monitored score, not the newest
        #[arg(long)]
        best: bool,
        /// The safetensors file to write
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// Show a split's memory, speed and timetable, with no dataset and no weights
    Plan {
        #[command(flatten)]
        plan: PlanArguments,
        /// Also draw the timeline, the memory and the layers, as one HTML page
        #[arg(long, value_name = "FILE")]
        html: Option<PathBuf>,
    },
    /// Search for a faster split on --devices and --device-memory, and write it as a config
    Tune {
        #[command(flatten)]
        plan: PlanArguments,
        /// The config to write
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        /// Run the best few splits, and keep the fastest
        #[arg(long)]
        measure: bool,
        /// Try no other size of micro-batch, so that the tuned config gives the same bits
        #[arg(long)]
        same_bits: bool,
    },
    /// Measure throughput on generated tensors
    Bench {
        #[command(flatten)]
        plan: PlanArguments,
        /// Time forward runs, not updates
        #[arg(long)]
        inference: bool,
        /// How many to time, after one that warms up
        #[arg(long, value_name = "N", default_value = "5")]
        updates: NonZeroU16,
        #[command(flatten)]
        launch: LaunchArguments,
    },
    /// Read every file of a config's datasets, list what is wrong, and fetch the model's files
    Check {
        /// A JSON config
        config: PathBuf,
        #[command(flatten)]
        changes: Changes,
        /// Files to read at once [default: one for each core]
        #[arg(long, value_name = "N")]
        workers: Option<NonZeroU16>,
    },
    /// Turn a throughput into the device-hours of a set of runs
    Budget {
        #[command(flatten)]
        budget: BudgetArguments,
    },
    /// Check libtorch, CUDA, NCCL, FFmpeg, the devices and their memory
    Doctor,
    /// Print the JSON Schema of a config, for an editor
    Schema,
    /// Print a script that completes commands and options in a shell
    Completions {
        /// Which shell
        shell: clap_complete::Shell,
    },
}

impl Command {
    /// For the commands that can run as several processes.
    pub fn launch(&self) -> Option<&LaunchArguments> {
        match self {
            Self::Train { launch, .. } | Self::Bench { launch, .. } => Some(launch),
            Self::Eval { inference } | Self::Embed { inference, .. } => Some(&inference.launch),
            Self::Translate { translate } => Some(&translate.inference.launch),
            Self::Sample { sample } => Some(&sample.inference.launch),
            _ => None,
        }
    }
}

#[derive(Args)]
pub struct LaunchArguments {
    /// Run as this many processes on this machine, each with its own --devices
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub processes: Option<u16>,
}

#[derive(Args)]
pub struct InferenceArguments {
    /// A JSON config, or a run's folder
    pub config: PathBuf,
    /// A run's folder, a checkpoint or a weights file [default: the config's run, else its load_checkpoint]
    #[arg(long, value_name = "PATH")]
    pub checkpoint: Option<PathBuf>,
    #[command(flatten)]
    pub machine: MachineArguments,
    #[command(flatten)]
    pub launch: LaunchArguments,
}

#[derive(Args)]
pub struct IndexArguments {
    /// The folder, which is read with all folders in it
    pub folder: PathBuf,
    /// A run's folder, a checkpoint or a weights file
    #[arg(long, value_name = "PATH")]
    pub checkpoint: PathBuf,
    /// The model's config [default: that of the checkpoint's run, else the published one]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The index: a folder to make, or to bring up to date
    #[arg(long, value_name = "INDEX")]
    pub out: PathBuf,
    #[command(flatten)]
    pub machine: MachineArguments,
}

#[derive(Args)]
pub struct PlanArguments {
    /// A JSON config
    pub config: PathBuf,
    /// The usual lengths of captions or sentences, such as 8..32 [default: the longest allowed]
    #[arg(long, visible_alias = "caption-tokens", value_name = "A..B", value_parser = parse_range)]
    pub tokens: Option<RangeInclusive<usize>>,
    #[command(flatten)]
    pub machine: MachineArguments,
}

impl PlanArguments {
    pub fn load(&self) -> anyhow::Result<Config> {
        Config::load(&self.config, &self.machine.changes.all())
    }
}

#[derive(Args)]
pub struct BudgetArguments {
    /// A config or a run's folder, to take the samples, throughput and devices from
    pub source: Option<PathBuf>,
    /// How many configurations are trained. A shorter one counts as a fraction
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_positive)]
    pub configurations: f64,
    /// Runs of each configuration
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..))]
    pub seeds: u32,
    /// Samples in one run, such as 1e8
    #[arg(long, value_name = "N", value_parser = parse_positive)]
    pub samples: Option<f64>,
    /// One run's samples a second: one figure, or one for each share
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = parse_positive)]
    pub throughput: Vec<f64>,
    /// The devices that one run takes, such as 0.5 or 8. Several are compared
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = parse_positive)]
    pub device_share: Vec<f64>,
    /// The price of a device-hour
    #[arg(long, value_parser = parse_positive)]
    pub price: Option<f64>,
    #[command(flatten)]
    pub machine: MachineArguments,
}

#[derive(Args)]
pub struct RunArguments {
    /// The run's folder [default: the config's save_dir/name, or for the demo baton-demo]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Stop after this many updates, counted from the run's start
    #[arg(long, value_name = "N")]
    pub max_updates: Option<u64>,
    /// Write the devices' measured actions to a file that Perfetto opens
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    #[command(flatten)]
    pub machine: MachineArguments,
}

#[derive(Args, Clone, Default)]
pub struct Changes {
    /// Replace a config value. VALUE is JSON, else a string; null removes the key
    #[arg(long = "set", value_name = "a.b.c=VALUE")]
    overrides: Vec<Override>,
    /// For BERT: the batch sizes and optimizer, of all phases or of the one with that length
    #[arg(long, alias = "deepspeed_config", value_name = "[LENGTH=]FILE", value_parser = crate::bert::deepspeed_override)]
    deepspeed_config: Vec<Override>,
    /// For diffusion: which of the config's models
    #[arg(long, value_parser = ["diffusion_auto_encoder", "transformer_ardm"])]
    model: Option<String>,
}

impl Changes {
    /// `--set` comes last, and so wins.
    pub fn all(&self) -> Vec<Override> {
        let model = self.model.iter().map(|name| Override::new("model", name.as_str().into()));
        model.chain(self.deepspeed_config.iter().chain(&self.overrides).cloned()).collect()
    }
}

#[derive(Args, Clone)]
pub struct MachineArguments {
    #[command(flatten)]
    pub changes: Changes,
    /// The kind of physical device
    #[arg(long, value_enum, default_value_t = Accelerator::Auto)]
    pub accelerator: Accelerator,
    /// This process's number of physical devices, or a list of GPUs such as "0,2" or "2,"
    #[arg(long, value_name = "N")]
    pub devices: Option<Devices>,
    /// Copies of the pipeline, which share the devices of all processes equally
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..=4096))]
    pub replicas: u16,
    /// Threads for each CPU device. The same number gives the same bits
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroU16>,
    /// The order of work [default: the config's, else auto]
    #[arg(long, value_parser = schedule_parser())]
    pub schedule: Option<Schedule>,
    /// The memory of each logical device, such as 512MiB
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    pub device_memory: Option<u64>,
}

impl MachineArguments {
    pub fn threads_or_default(&self) -> usize {
        self.threads.map_or_else(crate::setup::default_threads, |threads| threads.get().into())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Accelerator {
    /// The GPUs if there are any, else the CPU
    Auto,
    Cpu,
    Cuda,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Devices {
    Count(usize),
    Gpus(Vec<usize>),
}

impl Devices {
    pub fn count(&self) -> usize {
        match self {
            Self::Count(count) => *count,
            Self::Gpus(gpus) => gpus.len(),
        }
    }
}

impl FromStr for Devices {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "give a number from 1, or different GPUs such as \"0,2\" or \"2,\"";
        if !text.contains(',') {
            let count: NonZeroU16 = text.trim().parse().map_err(|_| EXPECTED)?;
            return Ok(Self::Count(count.get().into()));
        }
        let mut gpus = Vec::new();
        for part in text.strip_suffix(',').unwrap_or(text).split(',') {
            let gpu = part.trim().parse().ok().filter(|gpu| !gpus.contains(gpu));
            gpus.push(gpu.ok_or(EXPECTED)?);
        }
        Ok(Self::Gpus(gpus))
    }
}

fn parse_positive(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number > 0.0)
        .ok_or("give a number above 0")
}

/// Both ends count. One number is both.
fn parse_range(text: &str) -> Result<RangeInclusive<usize>, &'static str> {
    let (least, most) = text.split_once("..").unwrap_or((text, text));
    match (least.trim().parse(), most.trim().parse()) {
        (Ok(least @ 1..), Ok(most)) if least <= most => Ok(least..=most),
        _ => Err("give a number from 1, or a range such as 8..32"),
    }
}

fn schedule_parser() -> impl TypedValueParser<Value = Schedule> {
    PossibleValuesParser::new(SCHEDULES.map(|(name, _)| name)).try_map(|given| {
        let found = SCHEDULES.into_iter().find(|(name, _)| *name == given);
        found.map(|(_, schedule)| schedule).ok_or("not a schedule")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_are_a_count_or_a_list() {
        assert_eq!("2".parse(), Ok(Devices::Count(2)));
        assert_eq!("2,".parse(), Ok(Devices::Gpus(vec![2])));
        assert_eq!("0, 2".parse(), Ok(Devices::Gpus(vec![0, 2])));
        for bad in ["0", "", ",", "1,1", "-1", "two"] {
            assert!(bad.parse::<Devices>().is_err(), "{bad}");
        }
    }
}

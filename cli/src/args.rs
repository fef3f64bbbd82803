//! Describes the commands and the arguments that all models share.

use std::num::NonZeroU16;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use baton_recipes::MODELS;
use baton_runtime::{Gpu, Schedule};
use baton_trainer::config::{Override, SCHEDULES, parse_bytes};
use baton_trainer::trained::ModelSource;
use baton_trainer::{Accelerator, Devices, Machine, TrainOptions};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches, Parser, Subcommand};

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
        /// Give `text` a row for every caption, and not only for each item's first
        #[arg(long, conflicts_with = "videos")]
        all_captions: bool,
        /// The safetensors file, with the rows' paths beside it in its name + .items.jsonl; or the folder of latents
        #[arg(long, value_name = "PATH")]
        out: PathBuf,
    },
    /// Write a run's f32 weights under the published parameter names, or a folder that can be shared
    Export {
        /// A run's folder, or one checkpoint in it
        run: PathBuf,
        /// Take the checkpoint with the best monitored score, not the newest. --folder does so if there is one
        #[arg(long)]
        best: bool,
        /// The safetensors file to write
        #[arg(long, value_name = "FILE", required_unless_present = "folder")]
        out: Option<PathBuf>,
        /// The folder to write, with the weights, config, tokenizer and preprocessing
        #[arg(long, value_name = "DIR", conflicts_with = "out")]
        folder: Option<PathBuf>,
    },
    /// Show a split's memory, speed and timetable, with no dataset and no weights
    Plan {
        #[command(flatten)]
        plan: PlanArguments,
        #[command(flatten)]
        cards: CardArguments,
        /// Also draw the timeline, the memory and the layers, as one HTML page
        #[arg(long, value_name = "FILE")]
        html: Option<PathBuf>,
        /// Write what this machine's first device measures, for --costs
        #[arg(long, value_name = "FILE", conflicts_with_all = ["gpu", "costs"])]
        save_costs: Option<PathBuf>,
    },
    /// Find the fastest replicas, placement and micro-batch size for --devices, and write them as a config
    Tune {
        #[command(flatten)]
        plan: PlanArguments,
        #[command(flatten)]
        cards: CardArguments,
        /// The config to write
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        /// Run the best few splits, and keep the fastest
        #[arg(long, conflicts_with_all = ["gpu", "gpu_memory", "costs"])]
        measure: bool,
        /// Keep the replicas and the micro-batch size, so that the tuned config gives the same bits
        #[arg(long)]
        same_bits: bool,
        /// Grow or shrink the micro-batches to the largest that fit. That changes the batch
        #[arg(long, conflicts_with_all = ["same_bits", "costs"])]
        largest_batch: bool,
    },
    /// Measure throughput on generated tensors, or that of the loader alone
    Bench {
        #[command(flatten)]
        plan: PlanArguments,
        /// Time forward runs, not updates
        #[arg(long)]
        inference: bool,
        /// Time the training loader on the config's data, and run no model
        #[arg(long, conflicts_with = "inference")]
        loader: bool,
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
    /// Check libtorch, CUDA, NCCL, FFmpeg, buckets, the hub, the devices and their memory
    Doctor,
    /// Print the JSON Schema of a config, for an editor
    Schema,
    /// Print a script that completes commands and options in a shell
    Completions {
        /// Which shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub struct LaunchArguments {
    /// Run as this many processes on this machine, each with its own --devices
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    pub processes: Option<u16>,
}

#[derive(Args)]
pub struct InferenceArguments {
    /// A JSON config, a run's folder, or a folder that `export` wrote
    pub config: PathBuf,
    /// A run's folder, a checkpoint, a weights file, a model's folder or a name on the hub [default: the config's run, else its load_checkpoint]
    #[arg(long, value_name = "PATH")]
    pub checkpoint: Option<PathBuf>,
    #[command(flatten)]
    pub machine: MachineArguments,
    #[command(flatten)]
    pub launch: LaunchArguments,
}

impl InferenceArguments {
    pub fn source(&self) -> ModelSource {
        ModelSource { config: self.config.clone(), checkpoint: self.checkpoint.clone() }
    }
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

#[derive(Args)]
pub struct CardArguments {
    /// Plan for cards that are not here, from their data sheet: h100, a100-80gb, l4, rtx4090 and others
    #[arg(long, value_name = "NAME", value_parser = parse_gpu)]
    pub gpu: Option<Gpu>,
    /// The memory of each card, such as 24GiB, or one size for each. A plan that does not fit is refused
    #[arg(long, value_name = "SIZE,..", value_delimiter = ',', value_parser = parse_bytes)]
    pub gpu_memory: Vec<u64>,
    /// Plan with what `plan --save-costs` measured on one device
    #[arg(long, value_name = "FILE")]
    pub costs: Option<PathBuf>,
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
    pub cards: CardArguments,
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

impl RunArguments {
    pub fn options(&self, resume: bool) -> TrainOptions {
        let mut options = TrainOptions::default();
        (options.out, options.trace) = (self.out.clone(), self.trace.clone());
        (options.resume, options.max_updates) = (resume, self.max_updates);
        options
    }
}

/// Holds what the models' own options and `--set` change in a config. `--set` comes last, and so wins.
#[derive(Clone)]
pub struct Changes(pub Vec<Override>);

impl Changes {
    /// The argument behind `--set` has this name.
    pub const ID: &str = "changes";

    fn options() -> Vec<Arg> {
        let set =
            Arg::new(Self::ID).long("set").value_name("a.b.c=VALUE").action(ArgAction::Append);
        let set =
            set.help("Replace a config value. VALUE is JSON, else a string; null removes the key");
        let own = MODELS.iter().flat_map(|model| model.options).map(|option| option());
        [set.value_parser(clap::value_parser!(Override))].into_iter().chain(own).collect()
    }
}

impl Args for Changes {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(Self::options())
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Changes {
    fn from_arg_matches(given: &ArgMatches) -> Result<Self, clap::Error> {
        let values = |option: Arg| given.get_many::<Override>(option.get_id().as_str());
        Ok(Self(Self::options().into_iter().rev().filter_map(values).flatten().cloned().collect()))
    }

    fn update_from_arg_matches(&mut self, given: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(given).map(|changes| *self = changes)
    }
}

#[derive(Args, Clone)]
pub struct MachineArguments {
    #[command(flatten)]
    pub changes: Changes,
    /// The kind of physical device
    #[arg(long, default_value = "auto", value_parser = accelerator_parser())]
    pub accelerator: Accelerator,
    /// This process's number of physical devices, or a list of GPUs such as "0,2" or "2,"
    #[arg(long, value_name = "N")]
    pub devices: Option<Devices>,
    /// Copies of the pipeline, which share the devices of all processes equally [default: the config's, else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    pub replicas: Option<u16>,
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
    pub fn machine(&self) -> Machine {
        let mut machine = Machine::default();
        (machine.accelerator, machine.devices) = (self.accelerator, self.devices.clone());
        (machine.replicas, machine.threads) =
            (self.replicas.and_then(NonZeroU16::new), self.threads);
        (machine.schedule, machine.device_memory) = (self.schedule, self.device_memory);
        machine
    }
}

fn accelerator_parser() -> impl TypedValueParser<Value = Accelerator> {
    let auto = PossibleValue::new("auto").help("The GPUs if there are any, else the CPU");
    PossibleValuesParser::new([auto, "cpu".into(), "cuda".into()]).map(|name| match &*name {
        "cpu" => Accelerator::Cpu,
        "cuda" => Accelerator::Cuda,
        _ => Accelerator::Auto,
    })
}

fn parse_gpu(name: &str) -> Result<Gpu, String> {
    let known = Vec::from_iter(Gpu::ALL.iter().map(|gpu| gpu.name)).join(", ");
    Gpu::named(name).ok_or(format!(
        "give one of {known}. For another card, use --costs or a similar one with --gpu-memory"
    ))
}

fn parse_positive(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse::<f64>().ok();
    number.filter(|number| number.is_finite() && *number > 0.0).ok_or("give a number above 0")
}

/// Parses a range that includes both ends. A single number stands for both.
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

//! The command line.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::str::FromStr;

use baton_runtime::Schedule;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::config::{Override, SCHEDULES, parse_bytes};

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
    /// Train the model that a config describes
    Train {
        /// A JSON config
        config: PathBuf,
        /// Go on from the run's newest checkpoint, or start if it has none
        #[arg(long)]
        resume: bool,
        #[command(flatten)]
        run: RunArguments,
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
}

#[derive(Args)]
pub struct RunArguments {
    /// Replace a config value. VALUE is JSON, else a string; null removes the key
    #[arg(long = "set", value_name = "a.b.c=VALUE")]
    pub overrides: Vec<Override>,
    /// The run's folder [default: <save_dir>/<name>, or for the demo baton-demo]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Stop after this many updates, counted from the run's start
    #[arg(long, value_name = "N")]
    pub max_updates: Option<u64>,
    /// Write the devices' measured actions to a file that Perfetto opens
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// The kind of physical device
    #[arg(long, value_enum, default_value_t = Accelerator::Auto)]
    pub accelerator: Accelerator,
    /// A number of physical devices, or a list of GPUs such as "0,2" or "2,"
    #[arg(long, value_name = "N")]
    pub devices: Option<Devices>,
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

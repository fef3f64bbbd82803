//! Keeps what one device measured in a file, from which any machine can plan.

use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::Result;
use baton_data::storage;
use baton_runtime::MeasuredCosts;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tch::Kind;

use super::Setup;
use crate::job::Job;
use crate::text::{precision, printable};
use crate::{bad_input, files};

const FORMAT_VERSION: u64 = 1;
/// No such file comes near this size, so reading a larger one stops here.
const MOST_BYTES: u64 = 16 << 20;
/// Every such file starts with this.
const OPENING: &str = "{\n  \"baton_costs\"";

#[derive(Serialize, Deserialize)]
pub struct CostsFile {
    /// This is the format's version.
    baton_costs: u64,
    pub(super) device_name: String,
    pub(super) is_of_a_gpu: bool,
    pub(super) free_bytes: u64,
    pub(super) threads: usize,
    /// The config asked for this precision, which a CPU may not have followed.
    precision: String,
    pub(super) computes_in_f32: bool,
    pub costs: MeasuredCosts,
}

impl CostsFile {
    pub fn of(job: &Job, Setup { origin, options, split, .. }: &Setup) -> Result<Self> {
        if origin.is_estimated || origin.file.is_some() {
            return Err(bad_input!("only costs that are measured here can be saved"));
        }
        Ok(Self {
            baton_costs: FORMAT_VERSION,
            device_name: origin.device_name.clone(),
            is_of_a_gpu: origin.is_of_a_gpu,
            free_bytes: origin.free_bytes,
            threads: options.threads,
            precision: precision_of(job).to_owned(),
            computes_in_f32: options.compute == Kind::Float,
            costs: split.costs.clone(),
        })
    }

    /// Fails unless `path` is vacant or an earlier file of costs.
    pub fn check_target(path: &Path) -> Result<()> {
        crate::outputs::guard(path, "--save-costs", "file of costs", || {
            files::starts_with(path, OPENING)
        })
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        if self.costs.is_spoiled() {
            anyhow::bail!(
                "other programs kept this machine busy while the layers were timed, so {} is not written. \
                 Run this again when it is idle",
                path.display()
            );
        }
        files::write(path, serde_json::to_string_pretty(self)? + "\n")
    }

    pub(super) fn read(path: &Path, job: &Job) -> Result<Self> {
        let fault = |what: &dyn std::fmt::Display| bad_input!("{}: {what}", path.display());
        let foreign = |cause: &dyn std::fmt::Display| {
            fault(&format!("{cause}. --costs takes a file that `baton plan --save-costs` wrote"))
        };
        let file = storage::open(path).map_err(|error| foreign(&error))?;
        let document: Value = serde_json::from_reader(BufReader::new(file).take(MOST_BYTES))
            .map_err(|error| foreign(&error))?;
        match document.get("baton_costs").and_then(Value::as_u64) {
            Some(FORMAT_VERSION) => {}
            Some(_) => {
                return Err(fault(&format!(
                    "it is not of format {FORMAT_VERSION}. Use a newer Baton"
                )));
            }
            None => return Err(foreign(&"it has no `baton_costs`")),
        }
        let file: Self = serde_json::from_value(document).map_err(|error| foreign(&error))?;
        if file.precision != precision_of(job) {
            return Err(fault(&format!(
                "it was saved for {}, and the config is in {}. Save the costs again with this config",
                printable(&file.precision),
                precision_of(job)
            )));
        }
        Ok(file)
    }
}

fn precision_of(job: &Job) -> &'static str {
    precision(job.parsed.precision, job.pipeline.tf32)
}

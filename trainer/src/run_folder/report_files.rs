//! Describes what a run keeps for `baton report` besides its log. No result depends on these files.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::Result;
use baton_data::storage;
use baton_runtime::PlacedLayer;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::RunFolder;
use crate::bad_input;
use crate::timetable::Timetable;

const FORMAT_VERSION: u64 = 1;

pub trait ReportFile: Serialize + DeserializeOwned {
    const FILE: &str;

    /// Reads the file, or returns `None` if the run has none yet.
    fn read(run: &Path) -> Result<Option<Self>> {
        let path = run.join(Self::FILE);
        let fault = |cause: &dyn std::fmt::Display| bad_input!("{}: {cause}", path.display());
        let document: Value = match storage::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => serde_json::from_slice(&read.map_err(|error| fault(&error))?)
                .map_err(|error| fault(&error))?,
        };
        if document["format_version"] != FORMAT_VERSION {
            return Err(fault(&format!("it is not of format {FORMAT_VERSION}. Use a newer Baton")));
        }
        serde_json::from_value(document).map(Some).map_err(|error| fault(&error))
    }

    fn write(&self, folder: &RunFolder) -> Result<()> {
        let mut document = json!(self);
        document["format_version"] = FORMAT_VERSION.into();
        folder.write(Self::FILE, format!("{document}\n").as_bytes())
    }
}

/// Shows where the layers are, and what that costs.
#[derive(Serialize, Deserialize)]
pub struct SplitView {
    pub description: String,
    pub layers: Vec<Layer>,
    /// These are the logical devices.
    pub devices: Vec<DeviceMemory>,
    pub timetable: Timetable,
    /// The timetable was measured in this update. With `None`, it is predicted.
    pub measured_update: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Layer {
    pub name: String,
    pub device: usize,
    /// These are indices of earlier layers.
    pub inputs: Vec<usize>,
}

/// Holds a logical device's budget for temporary tensors, and its use of that budget.
#[derive(Serialize, Deserialize)]
pub struct DeviceMemory {
    pub index: usize,
    pub physical: usize,
    pub budget_bytes: u64,
    pub predicted_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_bytes: Option<u64>,
}

/// Holds what a plan takes when each logical device has `device_memory`.
#[derive(Serialize)]
pub struct CurvePoint {
    pub device_memory: u64,
    /// These are the totals of the fullest physical device, and of all together.
    pub fullest_bytes: u64,
    pub total_bytes: u64,
    pub update_seconds: f64,
    pub recomputed_share: f64,
}

/// Holds what the last validation found for single items. The model's own code fills and draws it.
#[derive(Serialize, Deserialize)]
pub struct Findings {
    pub update: u64,
    pub items: usize,
    #[serde(flatten)]
    pub details: Value,
}

impl ReportFile for SplitView {
    const FILE: &str = "split.json";
}

impl ReportFile for Findings {
    const FILE: &str = "matches.json";
}

impl From<PlacedLayer> for Layer {
    fn from(PlacedLayer { name, device, inputs, .. }: PlacedLayer) -> Self {
        Self { name, device, inputs }
    }
}

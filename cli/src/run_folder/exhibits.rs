//! What a run keeps for `baton report` besides its log. No result depends on these files.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::Result;
use baton_data::storage;
use baton_runtime::PlacedLayer;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::RunFolder;
use crate::fault::bad_input;
use crate::timetable::Timetable;

const FORMAT_VERSION: u64 = 1;

pub trait Exhibit: Serialize + DeserializeOwned {
    const FILE: &str;

    /// `None` if the run has none yet.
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

/// Where the layers are, and what that costs.
#[derive(Serialize, Deserialize)]
pub struct SplitView {
    pub description: String,
    pub layers: Vec<Layer>,
    /// The logical ones.
    pub devices: Vec<DeviceMemory>,
    pub timetable: Timetable,
    /// The update that the timetable was measured in. Without one, it is predicted.
    pub measured_update: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Layer {
    pub name: String,
    pub device: usize,
    /// Indices of earlier layers.
    pub inputs: Vec<usize>,
}

/// Of temporary tensors.
#[derive(Serialize, Deserialize)]
pub struct DeviceMemory {
    pub index: usize,
    pub physical: usize,
    pub budget_bytes: u64,
    pub predicted_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peak_bytes: Option<u64>,
}

/// Some captions of a validation, with the clips that they found.
#[derive(Serialize, Deserialize)]
pub struct Matches {
    pub update: u64,
    pub items: usize,
    pub queries: Vec<Query>,
}

#[derive(Serialize, Deserialize)]
pub struct Query {
    pub caption: String,
    /// The best few, from the best. Then the caption's own clip, unless it is among them.
    pub clips: Vec<Match>,
}

#[derive(Serialize, Deserialize)]
pub struct Match {
    pub path: String,
    /// From 1.
    pub rank: usize,
    /// The cosine. `None` if that is not a number.
    pub score: Option<f32>,
    pub is_own: bool,
}

impl Exhibit for SplitView {
    const FILE: &str = "split.json";
}

impl Exhibit for Matches {
    const FILE: &str = "matches.json";
}

impl From<PlacedLayer> for Layer {
    fn from(PlacedLayer { name, device, inputs, .. }: PlacedLayer) -> Self {
        Self { name, device, inputs }
    }
}

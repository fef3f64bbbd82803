//! Measured costs, kept in memory and in a folder with one small JSON file for each.

use std::collections::HashMap;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;

use baton_torch_ext::device::counts_launches;
use serde::{Deserialize, Serialize};
use tch::Device;

use super::probe::ValueForm;
use super::profiler::Profiler;
use crate::{LayerCost, Options};

pub struct CostCache {
    folder: Option<PathBuf>,
    /// This describes what every cost depends on: the build, the hardware and the options.
    setting: String,
    entries: HashMap<String, Entry>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    /// The key is stored in full, since a file's name is only its hash. It names the build, so no other
    /// build reads the entry.
    key: String,
    cost: LayerCost,
    outputs: Vec<ValueForm>,
}

impl CostCache {
    pub fn new(Profiler { device, options, cache, .. }: &Profiler) -> Self {
        let program = std::env::current_exe().and_then(fs::metadata);
        let build = program.and_then(|file| Ok((file.len(), file.modified()?))).ok();
        let Options { compute, threads, check_finite, tf32, .. } = options;
        let path = counts_launches(*device);
        Self {
            folder: cache.clone().filter(|_| build.is_some()),
            setting: format!(
                "{build:?} {device:?} {:?} {compute:?} {threads} {check_finite} {tf32} {path}",
                hardware(*device)
            ),
            entries: HashMap::new(),
        }
    }

    /// Looks up a layer's cost and the forms of its outputs. A file that cannot be read counts as
    /// absent.
    pub fn get(&mut self, key: &str) -> Option<(LayerCost, Vec<ValueForm>)> {
        let key = format!("{} {key}", self.setting);
        let stored = || serde_json::from_slice::<Entry>(&fs::read(self.file(&key)?).ok()?).ok();
        let entry =
            self.entries.get(&key).cloned().or_else(stored).filter(|entry| entry.key == key)?;
        Some((entry.cost, entry.outputs))
    }

    pub fn put(&mut self, key: String, cost: LayerCost, outputs: Vec<ValueForm>) {
        let entry = Entry { key: format!("{} {key}", self.setting), cost, outputs };
        if let (Some(folder), Some(file), Ok(text)) =
            (&self.folder, self.file(&entry.key), serde_json::to_vec(&entry))
        {
            // If this fails or is cut short, the layer is measured again next time.
            let _ = fs::create_dir_all(folder).and_then(|()| fs::write(file, text));
        }
        self.entries.insert(entry.key.clone(), entry);
    }

    fn file(&self, key: &str) -> Option<PathBuf> {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(key);
        Some(self.folder.as_ref()?.join(format!("layer-{hash:016x}.json")))
    }
}

/// Returns the model names of the CPU and, for a GPU, of the machine's GPUs.
fn hardware(device: Device) -> Vec<String> {
    let gpus = fs::read_dir("/proc/driver/nvidia/gpus").into_iter().flatten().flatten();
    let gpus = gpus.filter(|_| device.is_cuda()).map(|gpu| gpu.path().join("information"));
    let lines = |file| {
        let text = fs::read_to_string(file).unwrap_or_default();
        let about_model = text
            .lines()
            .take_while(|line| !line.is_empty())
            .filter(|line| line.to_lowercase().starts_with("model"));
        about_model.collect::<String>()
    };
    [PathBuf::from("/proc/cpuinfo")].into_iter().chain(gpus).map(lines).collect()
}

//! Measured costs, kept in a folder with one small JSON file for each.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;

use baton_torch_ext::device::counts_launches;
use serde::{Deserialize, Serialize};
use tch::Device;

use super::profiler::{CostSource, Profiler};
use crate::Options;
use crate::plan::KnownLayer;

pub struct CostCache {
    folder: Option<PathBuf>,
    /// This describes what every cost depends on: the build, the hardware and the options.
    setting: String,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    /// The key is stored in full, since a file's name is only its hash. It names the build, so no other
    /// build reads the entry.
    key: String,
    layer: KnownLayer,
}

impl CostCache {
    pub fn new(Profiler { device, options, cache, source, .. }: &Profiler) -> Self {
        let program = std::env::current_exe().and_then(fs::metadata);
        let build = program.and_then(|file| Ok((file.len(), file.modified()?))).ok();
        let Options { compute, threads, check_finite, tf32, .. } = options;
        let path = counts_launches(*device);
        Self {
            folder: cache
                .clone()
                .filter(|_| build.is_some() && matches!(source, CostSource::Device)),
            setting: format!(
                "{build:?} {device:?} {:?} {compute:?} {threads} {check_finite} {tf32} {path}",
                hardware(*device)
            ),
        }
    }

    /// A file that cannot be read counts as absent.
    pub fn get(&self, key: &str) -> Option<KnownLayer> {
        let key = format!("{} {key}", self.setting);
        let entry: Entry = serde_json::from_slice(&fs::read(self.file(&key)?).ok()?).ok()?;
        (entry.key == key).then_some(entry.layer)
    }

    pub fn put(&self, key: &str, layer: &KnownLayer) {
        let entry = Entry { key: format!("{} {key}", self.setting), layer: layer.clone() };
        if let (Some(folder), Some(file), Ok(text)) =
            (&self.folder, self.file(&entry.key), serde_json::to_vec(&entry))
        {
            // If this fails or is cut short, the layer is measured again next time.
            let _ = fs::create_dir_all(folder).and_then(|()| fs::write(file, text));
        }
    }

    fn file(&self, key: &str) -> Option<PathBuf> {
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(key);
        Some(self.folder.as_ref()?.join(format!("layer-{hash:016x}.json")))
    }
}

/// Returns the model name of the CPU and, for a GPU, those of the machine's GPUs.
pub fn hardware(device: Device) -> Vec<String> {
    let gpus = fs::read_dir("/proc/driver/nvidia/gpus").into_iter().flatten().flatten();
    let gpus = gpus.filter(|_| device.is_cuda()).map(|gpu| gpu.path().join("information"));
    let model = |file| {
        let text = fs::read_to_string(file).unwrap_or_default();
        let mut entries = text.lines().filter_map(|line| line.split_once(':'));
        let found = entries.find(|(key, _)| matches!(key.trim(), "model name" | "Model"));
        found.map_or(String::new(), |(_, name)| name.trim().to_owned())
    };
    [PathBuf::from("/proc/cpuinfo")].into_iter().chain(gpus).map(model).collect()
}

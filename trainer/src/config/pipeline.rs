//! Reads the `pipeline` block, which published configs call `IPU_options`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use baton_runtime::{GroupDevices, Recompute, Schedule};
use serde_json::Value;

use super::remove_key;
use super::section::{SHARE, Section, as_count, as_list, as_text};

#[doc(hidden)]
pub const BLOCK_NAMES: [&str; 2] = ["pipeline", "IPU_options"];

#[doc(hidden)]
pub const SCHEDULES: [(&str, Schedule); 4] = [
    ("auto", Schedule::Auto),
    ("gpipe", Schedule::GPipe),
    ("1f1b", Schedule::OneForwardOneBackward),
    ("zero-bubble", Schedule::ZeroBubble),
];

#[doc(hidden)]
pub const MAX_DEVICES: usize = 4096;
#[doc(hidden)]
pub const MAX_MICRO_BATCHES: usize = 16384;
const MAX_TIMEOUT_SECONDS: usize = 7 * 24 * 3600;

/// Holds the `pipeline` block.
#[derive(Debug)]
pub struct PipelineConfig {
    /// The block has this name in the config.
    pub block: &'static str,
    /// It counts the logical devices.
    pub device_count: Option<usize>,
    /// It gives each layer group its logical devices.
    pub layers: Option<Vec<(String, GroupDevices)>>,
    /// An update has this many micro-batches.
    pub micro_batches: usize,
    /// The devices get this many updates in one call.
    pub updates_per_call: usize,
    /// A forward run gets this many micro-batches in one call.
    pub inference_micro_batches_per_call: usize,
    /// It orders the devices' work.
    pub schedule: Schedule,
    pub(crate) replicas: Option<usize>,
    pub(crate) recompute: Recompute,
    pub(crate) device_memory: Option<u64>,
    /// Each key is a logical device.
    pub(crate) proportions: BTreeMap<usize, f64>,
    /// Measured layer costs are kept here.
    pub(crate) cost_cache: Option<PathBuf>,
    /// A rank may take this long to arrive, or stall for this long.
    pub(crate) timeout: Duration,
    pub(crate) check_finite: bool,
    pub(crate) force_precision: bool,
    pub(crate) tf32: bool,
    pub(crate) cuda_graphs: bool,
    pub(crate) random_seed: Option<usize>,
}

impl PipelineConfig {
    pub(crate) fn read(root: &Section) -> Self {
        let given = BLOCK_NAMES.map(|name| root.value(name).is_some());
        if given == [true, true] {
            root.fault(BLOCK_NAMES[0], "and `IPU_options` are one block under two names; keep one");
        }
        let block = BLOCK_NAMES[usize::from(given[1])];
        let top = root.section(block);
        let (training, inference) = (top.section("training"), top.section("inference"));
        // The nested key wins, but both are checked.
        let nested =
            |inner: &Section<'_>, key: &'static str| inner.count(key, 1..=MAX_MICRO_BATCHES);
        let for_training = |key| nested(&training, key).or(nested(&top, key)).unwrap_or(1);
        let micro_batches =
            for_training("gradientAccumulation") * for_training("replication_factor");
        if micro_batches > MAX_MICRO_BATCHES {
            let limit = format!("times `gradientAccumulation` must be at most {MAX_MICRO_BATCHES}");
            top.fault("replication_factor", limit);
        }
        let per_call = nested(&top, "batches_per_step").unwrap_or(8);
        let [device_count, published_count] =
            ["num_devices", "num_IPUs"].map(|key| top.count(key, 1..=MAX_DEVICES));
        let device_count = device_count.or(published_count);

        for section in [&top, &training, &inference] {
            section.without_effect(&[
                "enableStochasticRounding",
                "enable_half_partials",
                "autoRoundNumIPUs",
            ]);
        }
        inference.without_effect(&["replication_factor", "enableFloatingPointExceptions"]);
        for key in [
            "gradientAccumulation",
            "replication_factor",
            "enableFloatingPointExceptions",
            "batches_per_step",
        ] {
            let serves_inference = key == "batches_per_step" && inference.value(key).is_none();
            if training.value(key).is_some() && !serves_inference {
                top.without_effect(&[key]);
            }
        }
        let check_finite =
            [&training, &top].map(|section| section.flag("enableFloatingPointExceptions"));
        let recompute =
            [("auto", Recompute::Auto), ("always", Recompute::Always), ("never", Recompute::Never)];
        Self {
            block,
            device_count,
            layers: read_layers(&top.section("pipelined_layers")),
            micro_batches,
            updates_per_call: nested(&training, "batches_per_step").unwrap_or(per_call),
            inference_micro_batches_per_call: nested(&inference, "batches_per_step")
                .unwrap_or(per_call),
            schedule: top.choice("schedule", &SCHEDULES).unwrap_or_default(),
            replicas: top.count("replicas", 1..=MAX_DEVICES),
            recompute: top.choice("recompute", &recompute).unwrap_or_default(),
            device_memory: top.parsed("device_memory", "a size such as \"512MiB\"", |value| {
                parse_bytes(&as_text(value)?).ok()
            }),
            proportions: read_proportions(&top.section("available_memory_proportion")),
            cost_cache: read_cost_cache(&top),
            timeout: Duration::from_secs(
                top.count("timeout_seconds", 1..=MAX_TIMEOUT_SECONDS).unwrap_or(600) as u64,
            ),
            check_finite: check_finite[0].or(check_finite[1]).unwrap_or(true),
            force_precision: top.flag("force_precision").unwrap_or(false),
            tf32: top.flag("tf32").unwrap_or(false),
            cuda_graphs: read_cuda_graphs(&top),
            random_seed: top.count("random_seed", 0..=usize::MAX),
        }
    }

    /// Serves a dialect with its own key for the `devices`, over which the block wins. It also cuts each
    /// micro-batch into `parts`.
    pub fn spread(&mut self, devices: usize, parts: usize) {
        if self.layers.is_none() {
            self.device_count.get_or_insert(devices);
        }
        self.micro_batches *= parts;
    }

    /// Rewrites this block in `document`, so that its own keys give that many micro-batches.
    pub fn write_micro_batches(&self, document: &mut Value, count: usize) {
        let block = &mut document[self.block];
        for key in ["gradientAccumulation", "replication_factor"] {
            remove_key(block, key);
            remove_key(&mut block["training"], key);
        }
        block["training"]["gradientAccumulation"] = count.into();
    }
}

#[doc(hidden)]
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let size = text.trim().parse::<bytesize::ByteSize>();
    let bytes = size.ok().map(|size| size.as_u64()).filter(|&bytes| bytes <= 1 << 50);
    bytes.ok_or_else(|| "give a size such as 512MiB or 16GB, up to 1PiB".to_owned())
}

fn read_cuda_graphs(block: &Section) -> bool {
    /// Replay has been checked on dry GPUs and on the CPU, and not yet on a card.
    const AUTO: bool = false;
    let parse = |value: &Value| match value.as_str() {
        Some(word) => word.eq_ignore_ascii_case("auto").then_some(AUTO),
        None => value.as_bool(),
    };
    block.parsed("cuda_graphs", "true, false or \"auto\"", parse).unwrap_or(AUTO)
}

/// Reads each group's devices. The names are checked against the model when it is placed.
fn read_layers(section: &Section) -> Option<Vec<(String, GroupDevices)>> {
    let group = |name| {
        let devices = section.parsed(name, "a device number from 0, or a list of them", |value| {
            as_count(value)
                .map(GroupDevices::All)
                .or_else(|| as_list(value, as_count).map(GroupDevices::Each))
        });
        Some((String::from(name), devices?))
    };
    section.is_present().then(|| section.names().into_iter().filter_map(group).collect())
}

/// Reads each device's share of memory. That the devices exist is checked once the model is placed.
fn read_proportions(section: &Section) -> BTreeMap<usize, f64> {
    let entry = |key| {
        let proportion = section.number(key, SHARE);
        let device = device_of(key);
        if device.is_none() {
            section.fault(key, "must name a device, as \"0\" or \"IPU0\"");
        }
        device.zip(proportion)
    };
    // Of two spellings of one device the later wins, so `--set` overrules the file with either.
    section.names().into_iter().filter_map(entry).collect()
}

fn device_of(key: &str) -> Option<usize> {
    key.to_uppercase().trim_start_matches("IPU").parse().ok()
}

/// Reads the folder for measured costs. It is in the user's cache by default, and empty text means none.
fn read_cost_cache(block: &Section) -> Option<PathBuf> {
    const KEY: &str = "executable_cache_dir";
    if block.value(KEY).is_some() {
        return block.path(KEY);
    }
    Some(crate::files::cache()?.join("costs"))
}

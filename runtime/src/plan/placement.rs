//! Which logical device has each layer, and which physical device has each logical one.

use tch::Kind;

use crate::{Error, LayerId, MeasuredCosts, Model, Result};

/// A placement may have at most this many logical devices.
const MAX_DEVICES: usize = 4096;

/// A placement gives the logical device of every layer of one model.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placement {
    of_layer: Vec<usize>,
    device_count: usize,
}

/// This says where the layers of one group go.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupDevices {
    /// All layers go on this logical device.
    All(usize),
    /// Each layer goes on its own entry's logical device, in order. Surplus entries are ignored.
    Each(Vec<usize>),
}

/// This is what a logical device holds throughout training, beside its temporary tensors.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resident {
    /// These are the bytes of the f32 weights, and of their copies in a lower compute precision.
    pub parameter_bytes: u64,
    /// These are the bytes of the gradients and the optimizer's two moments, for the parameters that
    /// train.
    pub optimizer_bytes: u64,
}

impl Resident {
    /// Returns the parameters' and the optimizer's bytes together.
    pub fn total(self) -> u64 {
        self.parameter_bytes + self.optimizer_bytes
    }
}

impl Placement {
    /// Places every group as named. Without `device_count`, the highest index used sets it.
    pub fn new(
        model: &Model,
        groups: &[(&str, GroupDevices)],
        device_count: Option<usize>,
    ) -> Result<Self> {
        let limit = checked_count(device_count.unwrap_or(MAX_DEVICES))?;
        let mut of_layer = vec![0; model.layers.len()];
        for (position, (group, devices)) in groups.iter().enumerate() {
            let layers = model.group(group)?;
            if groups[..position].iter().any(|(earlier, _)| earlier == group) {
                return Err(Error::Invalid(format!("the group `{group}` is placed twice")));
            }
            let devices = match devices {
                GroupDevices::All(device) => &vec![*device; layers.len()],
                GroupDevices::Each(devices) => devices,
            };
            if devices.len() < layers.len() {
                return Err(Error::Invalid(format!(
                    "`{group}` has {} layers but its list places {}. Give a device for each layer, \
                     or one number for them all",
                    layers.len(),
                    devices.len()
                )));
            }
            for (layer, &device) in layers.iter().zip(devices) {
                if device >= limit {
                    return Err(Error::Invalid(format!(
                        "{} is placed on device {device}, but the devices are numbered 0 to {}",
                        model.layers[layer.0].label,
                        limit - 1
                    )));
                }
                of_layer[layer.0] = device;
            }
        }
        let mut missing = model.groups();
        missing.retain(|group| groups.iter().all(|(placed, _)| placed != group));
        if !missing.is_empty() {
            let missing = missing.join("`, `");
            return Err(Error::Invalid(format!("no device is given for `{missing}`")));
        }
        let used = of_layer.iter().max().map_or(1, |highest| highest + 1);
        Ok(Self::of_layers(model, of_layer, device_count.unwrap_or(used)))
    }

    /// Cuts the layers, in the order they were added, into runs of nearly equal estimated cost.
    ///
    /// If the model starts with a branch that the next layer does not depend on, as the first of
    /// two towers, the end of that branch may go last. That evens out what whole layers cannot.
    pub fn balanced(model: &Model, device_count: usize) -> Result<Self> {
        Self::balanced_by(model, &MeasuredCosts::default(), device_count)
    }

    /// Does what [`Self::balanced`] does, by measured costs where there are any.
    pub fn balanced_by(model: &Model, costs: &MeasuredCosts, device_count: usize) -> Result<Self> {
        checked_count(device_count)?;
        let loads = costs.layer_loads(model);
        let branch = first_branch(model);
        let cut_with = |ahead: usize| {
            let order: Vec<_> =
                (0..ahead).chain(branch..loads.len()).chain(ahead..branch).collect();
            let ordered_loads: Vec<_> = order.iter().map(|&layer| loads[layer]).collect();
            let (devices, most) = even_runs(&ordered_loads, device_count);
            let mut of_layer = vec![0; loads.len()];
            order.iter().zip(devices).for_each(|(&layer, device)| of_layer[layer] = device);
            (of_layer, most)
        };
        // A cut of the branch is one more transfer, so it has to gain more than rounding does.
        let better =
            |best: (_, f64), next: (_, f64)| if next.1 < 0.995 * best.1 { next } else { best };
        let (of_layer, _) = (0..branch).rev().map(cut_with).fold(cut_with(branch), better);
        Ok(Self::of_layers(model, of_layer, device_count))
    }

    /// Returns the number of logical devices, of which some may be empty.
    pub fn device_count(&self) -> usize {
        self.device_count
    }

    /// Returns each group with the logical devices of its layers, as [`Self::new`] takes them.
    pub fn groups<'a>(&self, model: &'a Model) -> Vec<(&'a str, Vec<usize>)> {
        let devices =
            |group| model.group(group).into_iter().flatten().map(|layer| self.of(layer)).collect();
        model.groups().into_iter().map(|group| (group, devices(group))).collect()
    }

    /// Returns what each logical device holds throughout training, when layers compute in this dtype.
    pub fn resident(&self, model: &Model, compute: Kind) -> Vec<Resident> {
        let mut devices = vec![Resident::default(); self.device_count];
        for spec in &model.parameters {
            let mut holders: Vec<_> = spec.users.iter().map(|&user| self.of(user)).collect();
            if !spec.frozen {
                devices[holders[0]].optimizer_bytes += 2 * spec.bytes();
                holders.iter().for_each(|&device| devices[device].optimizer_bytes += spec.bytes());
            }
            holders.sort_unstable();
            holders.dedup();
            let is_cast = compute != Kind::Float && compute != spec.kind;
            let copy = if is_cast { 2 * spec.shape.iter().product::<i64>() as u64 } else { 0 };
            holders
                .iter()
                .for_each(|&device| devices[device].parameter_bytes += spec.bytes() + copy);
        }
        devices
    }

    /// Creates a placement from a device for every layer. The entries of losses are overruled.
    pub(crate) fn of_layers(model: &Model, of_layer: Vec<usize>, device_count: usize) -> Self {
        Self { of_layer, device_count }.with_losses(model)
    }

    /// Puts every layer on a logical device of its own, losses too.
    pub(crate) fn apart(model: &Model) -> Self {
        Self { of_layer: (0..model.layers.len()).collect(), device_count: model.layers.len() }
    }

    pub(crate) fn of(&self, layer: LayerId) -> usize {
        self.of_layer[layer.0]
    }

    /// Returns the physical device of each logical one. The heaviest goes first, each onto the least
    /// loaded.
    pub(crate) fn fold(
        &self,
        model: &Model,
        costs: &MeasuredCosts,
        physical_count: usize,
    ) -> Result<Vec<usize>> {
        if physical_count == 0 {
            return Err(Error::Invalid("a split needs at least one device".to_owned()));
        }
        if self.of_layer.len() != model.layers.len() {
            return Err(Error::Invalid("the placement was made for another model".to_owned()));
        }
        let mut physical: Vec<usize> = (0..self.device_count).collect();
        if physical_count >= self.device_count {
            return Ok(physical);
        }
        let mut logical_loads = vec![0.0; self.device_count];
        for (&device, load) in self.of_layer.iter().zip(costs.layer_loads(model)) {
            logical_loads[device] += load;
        }
        let mut heaviest_first = physical.clone();
        heaviest_first.sort_by(|&a, &b| logical_loads[b].total_cmp(&logical_loads[a]));
        let mut loads = vec![0.0_f64; physical_count];
        for logical in heaviest_first {
            let lightest = (0..physical_count).min_by(|&a, &b| loads[a].total_cmp(&loads[b]));
            physical[logical] = lightest.unwrap_or(0);
            loads[physical[logical]] += logical_loads[logical];
        }
        Ok(physical)
    }

    fn with_losses(mut self, model: &Model) -> Self {
        for graph in &model.graphs {
            for (index, node) in graph.nodes.iter().enumerate() {
                if let (None, Some(producer)) =
                    (&model.layers[node.layer.0].group, graph.producers(index).last())
                {
                    self.of_layer[node.layer.0] = self.of(graph.nodes[producer].layer);
                }
            }
        }
        self
    }
}

/// Returns how many layers come before the second one that reads only the batch. That is zero for a
/// chain.
fn first_branch(model: &Model) -> usize {
    let sources = model.graphs.iter().flat_map(|graph| {
        let nodes = graph.nodes.iter().enumerate();
        nodes.filter(|&(index, _)| graph.producers(index).next().is_none())
    });
    sources.map(|(_, node)| node.layer.0).filter(|&layer| layer > 0).min().unwrap_or(0)
}

/// Returns the device of each load, in runs whose heaviest is as light as can be, and that run's load.
fn even_runs(loads: &[f64], device_count: usize) -> (Vec<usize>, f64) {
    let cut = |most: f64| -> Vec<usize> {
        let (mut device, mut load) = (0, 0.0);
        let place = |&layer_load: &f64| {
            if load > 0.0 && load + layer_load > most {
                (device, load) = (device + 1, 0.0);
            }
            load += layer_load;
            device
        };
        loads.iter().map(place).collect()
    };
    // Bisect for the lowest load per device with which the devices suffice.
    let (mut too_low, mut enough) = (0.0, 2.0 * loads.iter().sum::<f64>());
    for _ in 0..60 {
        let middle = (too_low + enough) / 2.0;
        match cut(middle).last() {
            Some(&last) if last >= device_count => too_low = middle,
            _ => enough = middle,
        }
    }
    (cut(enough), loads.iter().copied().fold(enough, f64::max))
}

fn checked_count(device_count: usize) -> Result<usize> {
    if (1..=MAX_DEVICES).contains(&device_count) {
        return Ok(device_count);
    }
    let range = format!("from 1 to {MAX_DEVICES}");
    Err(Error::Invalid(format!("the number of devices must be {range}, not {device_count}")))
}

//! Measures what a graph's layers cost on a device.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use baton_torch_ext::imitation::imitating;
use tch::Device;

use super::cost_cache::{CostCache, hardware};
use super::gpu::Gpu;
use super::probe::{Measurement, Probe, Value};
use crate::error::out_of_memory;
use crate::panics::catching;
use crate::plan::KnownLayer;
use crate::{Batch, Error, LayerCost, MeasuredCosts, Model, Options, Result};

/// A profiler measures layers by running them as the executor does, on weights of its own and one layer
/// at a time. So it disturbs no pipeline, and can measure a model that the machine could not hold.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Profiler {
    /// The layers run on this device.
    pub device: Device,
    /// These are the options that the pipeline will have.
    pub options: Options,
    /// This folder keeps results between runs. One that cannot be written is left alone.
    pub cache: Option<PathBuf>,
    /// A layer that by its estimate needs more memory than this is refused, and not run.
    pub most_bytes: u64,
    /// A whole-batch loss over more rows than this is measured on this many and on half as many, and
    /// scaled up. That is quick, and overstates its memory.
    pub most_loss_rows: usize,
    /// The costs come from here.
    pub source: CostSource,
}

/// This says how a [`Profiler`] finds costs. Only the first way needs the device to be present, and the
/// others give the same figures on any machine.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub enum CostSource {
    /// The layers are run and timed.
    #[default]
    Device,
    /// The layers' operations, bytes and launches are counted, and timed by a data sheet.
    DataSheet {
        /// The device stands for this GPU.
        gpu: Gpu,
        /// This says whether the GPU will [replay](crate::Split::cuda_graphs) the passes.
        cuda_graphs: bool,
    },
    /// The layers are looked up in what a profiler with these options found on such a device. Each must
    /// be there with the same shapes, but the model may have more of them.
    Earlier(MeasuredCosts),
}

impl Profiler {
    /// Creates a profiler with no cache and no limits.
    pub fn new(device: Device, options: Options) -> Self {
        let (cache, source) = Default::default();
        Self { device, options, cache, most_bytes: u64::MAX, most_loss_rows: usize::MAX, source }
    }

    /// Returns the model name of this machine's CPU or GPU, whichever the device is. It may be empty.
    pub fn device_name(&self) -> String {
        hardware(self.device)
            .into_iter()
            .nth(usize::from(self.device.is_cuda()))
            .unwrap_or_default()
    }

    /// Returns the device that the layers really run on.
    pub(super) fn present_device(&self) -> Device {
        if matches!(self.source, CostSource::Device) { self.device } else { Device::Cpu }
    }

    /// Measures a graph's layers. It takes bytes from the `largest` micro-batch that the graph will
    /// see, and times from a `typical` one. `micro_batches` is their number in an update.
    pub fn measure(
        &self,
        model: &Arc<Model>,
        graph: &str,
        [largest, typical]: [Batch; 2],
        micro_batches: usize,
    ) -> Result<MeasuredCosts> {
        self.options.prepare(&[self.present_device()])?;
        let measure = move || {
            let mut found = MeasuredCosts::default();
            let sizes = self.costs(model, graph, largest, micro_batches, &mut found)?;
            let times = self.costs(model, graph, typical, micro_batches, &mut found)?;
            baton_torch_ext::memory::release_freed_pages();
            // The typical one may take another kernel, which needs more.
            let combine = |(sizes, times): (LayerCost, LayerCost)| times.with_room_for(&sizes);
            found
                .graphs
                .insert(graph.to_owned(), sizes.into_iter().zip(times).map(combine).collect());
            Ok(found)
        };
        let measure = || {
            baton_torch_ext::device::set_kernel_threads(self.options.threads);
            baton_torch_ext::stream::use_device(self.present_device())?;
            match &self.source {
                CostSource::DataSheet { .. } => imitating(measure),
                CostSource::Earlier(_) if self.device.is_cuda() => imitating(measure),
                _ => measure(),
            }
        };
        // The number of kernel threads is a setting of the calling thread.
        let measured = std::thread::scope(|scope| scope.spawn(|| catching(measure)).join());
        measured.expect("its panics are caught").map_err(|error| match out_of_memory(&error) {
            Some(facts) => {
                Error::Failed(format!("{facts}. Make the layer or the micro-batch smaller"))
            }
            None => error,
        })
    }

    fn costs(
        &self,
        model: &Arc<Model>,
        graph: &str,
        batch: Batch,
        micro_batches: usize,
        found: &mut MeasuredCosts,
    ) -> Result<Vec<LayerCost>> {
        let half = (self.most_loss_rows / batch.rows().max(1) / 2).max(1);
        let Some(loss) = model.wiring(graph)?.barrier().filter(|_| micro_batches > 2 * half) else {
            return self.walk(model, graph, batch, micro_batches, found);
        };
        let smaller = self.walk(model, graph, batch.clone(), half, found)?[loss];
        let mut costs = self.walk(model, graph, batch, 2 * half, found)?;
        let (factor, cost) = (micro_batches as f64 / (2 * half) as f64, &mut costs[loss]);
        cost.forward = scaled([smaller.forward, cost.forward], factor);
        let bytes = [smaller.forward_scratch_bytes, cost.forward_scratch_bytes];
        cost.forward_scratch_bytes = scaled(bytes.map(|it| it as f64), factor).ceil() as u64;
        Ok(costs)
    }

    fn walk(
        &self,
        model: &Arc<Model>,
        graph: &str,
        batch: Batch,
        micro_batches: usize,
        found: &mut MeasuredCosts,
    ) -> Result<Vec<LayerCost>> {
        let wiring = model.wiring(graph)?;
        let estimates =
            MeasuredCosts::default().of_nodes(model, wiring, micro_batches, batch.rows())?;
        let mut probe = Probe::new(model, wiring, self, batch, micro_batches)?;
        let mut values: HashMap<usize, Value> = HashMap::new();
        let (cache, mut costs) = (CostCache::new(self), Vec::new());
        for (node, estimate) in estimates.iter().enumerate() {
            let inputs: Vec<_> =
                wiring.incoming(node).filter_map(|edge| values.remove(&edge)).collect();
            let (key, is_general) = probe.cost_key(node, &inputs);
            let layer = wiring.nodes[node].layer.0;
            let known = match &self.source {
                CostSource::Earlier(earlier) => {
                    Some(earlier.layers.get(&key).cloned().ok_or_else(|| {
                        let label = &model.layers[layer].label;
                        Error::Invalid(format!("{label} was not measured with these shapes"))
                    })?)
                }
                _ => found.layers.get(&key).cloned().or_else(|| cache.get(&key)),
            };
            let (known, outputs) = match known {
                Some(known) => {
                    (known.clone(), known.outputs.into_iter().map(Value::like).collect())
                }
                None => {
                    self.check_size(model, layer, estimate)?;
                    let Measurement { cost, outputs, is_spoiled } = probe.measure(node, &inputs)?;
                    let forms = outputs.iter().map(|output| output.form.clone()).collect();
                    let known = KnownLayer { cost, outputs: forms };
                    found.is_spoiled |= is_spoiled;
                    if is_general && !is_spoiled {
                        cache.put(&key, &known);
                    }
                    (known, outputs)
                }
            };
            costs.push(known.cost);
            found.layers.insert(key, known);
            values.extend(wiring.nodes[node].outgoing.iter().copied().zip(outputs));
        }
        Ok(costs)
    }

    fn check_size(&self, model: &Model, layer: usize, estimate: &LayerCost) -> Result<()> {
        let spec = &model.layers[layer];
        let weights: u64 =
            spec.parameters.iter().map(|parameter| model.parameters[parameter.0].bytes()).sum();
        let needed = 4 * weights + estimate.saved_bytes + estimate.input_backward_scratch_bytes;
        if needed <= self.most_bytes {
            return Ok(());
        }
        if let CostSource::DataSheet { .. } = self.source {
            return Err(Error::Invalid(format!(
                "this machine has too little memory to estimate {} with so large a micro-batch. Plan on a larger one",
                spec.label
            )));
        }
        Err(Error::Invalid(format!(
            "{} alone needs about {} MiB for one micro-batch, with its optimizer state, and {} MiB are free. \
             Make the layer or the micro-batch smaller",
            spec.label,
            needed >> 20,
            self.most_bytes >> 20
        )))
    }
}

/// Scales a figure up by `factor`, from its values at half of a size and at that size. What more than
/// doubled is taken to grow with the square, and all the rest in proportion, even what is constant.
fn scaled([at_half, at_size]: [f64; 2], factor: f64) -> f64 {
    let square = (2.0 * (at_size - 2.0 * at_half)).clamp(0.0, at_size);
    (at_size - square) * factor + square * factor * factor
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_linear_or_square_cost_is_scaled_exactly_and_a_constant_one_is_overstated() {
        let from_two_sizes = |cost: fn(f64) -> f64| scaled([cost(1.0), cost(2.0)], 8.0);
        assert_eq!(from_two_sizes(|rows| 3.0 * rows), 48.0);
        assert_eq!(from_two_sizes(|rows| rows + 5.0 * rows * rows), 16.0 + 5.0 * 256.0);
        assert_eq!(from_two_sizes(|rows| 10.0 + rows), 96.0);
    }
}

//! Measures what a graph's layers cost on a device.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use tch::Device;

use super::cost_cache::CostCache;
use super::probe::{Probe, Value};
use crate::error::out_of_memory;
use crate::panics::catching;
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
}

impl Profiler {
    /// Creates a profiler with no cache and no limit on memory.
    pub fn new(device: Device, options: Options) -> Self {
        Self { device, options, cache: None, most_bytes: u64::MAX }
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
        self.options.prepare(&[self.device])?;
        let measure = move || {
            baton_torch_ext::device::set_kernel_threads(self.options.threads);
            baton_torch_ext::stream::use_device(self.device)?;
            let mut cache = CostCache::new(self);
            let sizes = self.walk(model, graph, largest, micro_batches, &mut cache)?;
            let times = self.walk(model, graph, typical, micro_batches, &mut cache)?;
            let combine = |(sizes, times): (LayerCost, LayerCost)| {
                let LayerCost { forward, input_backward, weight_backward, step, .. } = times;
                LayerCost { forward, input_backward, weight_backward, step, ..sizes }
            };
            Ok(MeasuredCosts {
                graphs: [(graph.to_owned(), sizes.into_iter().zip(times).map(combine).collect())]
                    .into(),
            })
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

    fn walk(
        &self,
        model: &Arc<Model>,
        graph: &str,
        batch: Batch,
        micro_batches: usize,
        cache: &mut CostCache,
    ) -> Result<Vec<LayerCost>> {
        let wiring = model.wiring(graph)?;
        let estimates =
            MeasuredCosts::default().of_nodes(model, wiring, micro_batches, batch.rows())?;
        let mut probe = Probe::new(model, wiring, self, batch, micro_batches)?;
        let mut values: HashMap<usize, Value> = HashMap::new();
        let mut costs = Vec::new();
        for (node, estimate) in estimates.iter().enumerate() {
            let inputs: Vec<_> =
                wiring.incoming(node).filter_map(|edge| values.remove(&edge)).collect();
            let key = probe.cost_key(node, &inputs);
            let (cost, outputs) = match key.as_ref().and_then(|key| cache.get(key)) {
                Some((cost, forms)) => (cost, forms.into_iter().map(Value::like).collect()),
                None => {
                    self.check_size(model, wiring.nodes[node].layer.0, estimate)?;
                    let (cost, outputs) = probe.measure(node, &inputs)?;
                    if let Some(key) = key {
                        let forms = outputs.iter().map(|output| output.form.clone()).collect();
                        cache.put(key, cost, forms);
                    }
                    (cost, outputs)
                }
            };
            values.extend(wiring.nodes[node].outgoing.iter().copied().zip(outputs));
            costs.push(cost);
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
        Err(Error::Invalid(format!(
            "{} alone needs about {} MiB for one micro-batch, with its optimizer state, and {} MiB are free. \
             Make the layer or the micro-batch smaller",
            spec.label,
            needed >> 20,
            self.most_bytes >> 20
        )))
    }
}

//! Describes work by its shapes, so that it can be measured and planned without data.

use std::rc::Rc;

use anyhow::Result;
use baton_runtime::Batch;

/// A workload is one update or one forward run of a graph, with inputs that stand in for a dataset's.
#[derive(Clone)]
pub struct Workload {
    /// It names one of the model's graphs.
    pub graph: String,
    /// The work has this many micro-batches.
    pub micro_batches: usize,
    /// The largest of them has this many rows.
    pub rows: usize,
    pub(crate) most_samples: usize,
    pub(crate) trains: bool,
    pub(crate) input_bytes: u64,
    pub(crate) generate: Rc<dyn Fn(Example) -> Result<Batch>>,
}

impl Workload {
    /// Describes a workload. `generate` makes a micro-batch, whose tensors take about `input_bytes`
    /// at most.
    pub fn new(
        graph: &str,
        [micro_batches, rows]: [usize; 2],
        input_bytes: u64,
        generate: impl Fn(Example) -> Result<Batch> + 'static,
    ) -> Self {
        let (graph, generate) = (graph.to_owned(), Rc::new(generate));
        Self {
            graph,
            micro_batches,
            rows,
            most_samples: usize::MAX,
            trains: false,
            input_bytes,
            generate,
        }
    }

    /// Says that the micro-batches have no more than this many rows together, so that some may be short.
    pub fn of_at_most(self, samples: usize) -> Self {
        Self { most_samples: samples, ..self }
    }

    /// Counts the rows of all micro-batches.
    pub fn samples(&self) -> usize {
        (self.micro_batches * self.rows).min(self.most_samples)
    }
}

/// Says which stand-in micro-batch is wanted.
#[derive(Clone, Copy)]
pub enum Example {
    /// It has the largest shapes that the config allows, and decides the memory.
    Largest,
    /// It has the usual lengths, and decides the time. The number tells micro-batches apart.
    Typical(usize),
}

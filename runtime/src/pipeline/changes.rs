//! What a running pipeline may learn late: more graphs, and the memory of larger micro-batches. Every
//! rank makes the same calls.

use std::sync::Arc;

use super::Pipeline;
use crate::execute::Worker;
use crate::{Error, MeasuredCosts, Model, Result};

impl Pipeline {
    /// Goes on with a model that has the same parameters, layers and graphs, and further graphs after
    /// those.
    #[doc(hidden)]
    pub fn extend_model(&mut self, model: Arc<Model>) -> Result<()> {
        let (old, mut graphs) = (&self.model, model.graphs.iter());
        if model.parameters != old.parameters
            || model.layers.len() != old.layers.len()
            || !old.graphs.iter().all(|known| graphs.next().is_some_and(|it| it.name == known.name))
        {
            return Err(Error::Invalid("the new model does not extend the old one".to_owned()));
        }
        self.model = model;
        let set = self.workers.ask(|| {
            let model = self.model.clone();
            move |worker: &mut Worker| {
                worker.store.set_model(model.clone());
                worker.model = model;
                Ok(())
            }
        });
        set.wait().map(drop)
    }

    /// Plans from now on with the larger of each known size and that in `costs`. A known graph keeps its
    /// times, on which the folding of the devices depends, and so the training graph must be known.
    #[doc(hidden)]
    pub fn raise_costs(&mut self, costs: MeasuredCosts) {
        for (graph, costs) in costs.graphs {
            self.plans.retain(|(name, ..), _| *name != graph);
            let known = self.split.costs.graphs.entry(graph).or_insert_with(|| costs.clone());
            for (known, new) in known.iter_mut().zip(costs) {
                *known = known.with_room_for(&new);
            }
        }
    }
}

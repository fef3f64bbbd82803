//! A net's pipeline, under a watchdog and beside its reference.

use std::sync::{Arc, Mutex};

use baton_runtime::{
    Batch, Optimizer, Options, Pipeline, ProcessGroup, Result, Split, UpdateReport,
};
use tch::Tensor;

use super::net::{INDEX, Net, Passes};
use super::reference::Reference;
use super::{Tensors, Watchdog, assert_close, assert_near};

pub struct Rig {
    pub pipeline: Pipeline,
    pub optimizer: Optimizer,
    /// These are the forward passes of the latest call.
    pub passes: Arc<Mutex<Passes>>,
    net: Net,
    /// The watchdog comes last, so that it also watches the pipeline's drop.
    _watchdog: Watchdog,
}

impl Rig {
    pub fn new(net: &Net, split: Split) -> Self {
        Self::with_options(net, split, &Options::default())
    }

    pub fn with_options(net: &Net, split: Split, options: &Options) -> Self {
        let own_devices = split.devices.len();
        Self::in_group(net, split, options, &ProcessGroup::default(), own_devices)
    }

    pub fn in_group(
        net: &Net,
        split: Split,
        options: &Options,
        group: &ProcessGroup,
        own_devices: usize,
    ) -> Self {
        let (_watchdog, passes) = (Watchdog::start(), Arc::default());
        let pipeline =
            Pipeline::in_group(net.model(&passes), split, options, group, own_devices).unwrap();
        Self { pipeline, optimizer: Optimizer::adamw(0.01), passes, net: net.clone(), _watchdog }
    }

    pub fn weights(&self) -> Tensors {
        self.pipeline.weights().unwrap()
    }

    pub fn gradients(&self) -> Tensors {
        self.pipeline.gradients().unwrap()
    }

    /// Runs all the updates in one call, so that the devices run ahead of the host.
    pub fn train(
        &mut self,
        updates: impl IntoIterator<Item = Vec<Batch>>,
    ) -> Result<Vec<UpdateReport>> {
        self.passes.lock().unwrap().clear();
        let updates = updates.into_iter().map(|batches| Result::<_>::Ok(indexed(&batches)));
        let mut reports = Vec::new();
        self.pipeline.train("train", &self.optimizer, updates, |report| reports.push(report))?;
        Ok(reports)
    }

    pub fn update(&mut self, batches: &[Batch]) -> Result<UpdateReport> {
        Ok(self.train([batches.to_vec()])?.remove(0))
    }

    /// Runs an update without clipping, and compares it with the reference.
    #[track_caller]
    pub fn check_update(&mut self, batches: &[Batch]) -> UpdateReport {
        let weights = self.weights();
        let report = self.update(batches).unwrap();
        let passes = self.passes.lock().unwrap();
        for (place, passes) in passes.iter() {
            assert!(passes.len() <= 2, "{place:?} ran forward {} times", passes.len());
            assert!(passes[0] == passes[passes.len() - 1], "{place:?} drew other masks");
        }
        let (loss, gradients) =
            Reference::new(&self.net, &weights, &passes).loss_and_gradients(batches);
        assert_near("the loss", &Tensor::from(report.loss), &loss, 1e-4);
        assert_close(&self.gradients(), &gradients);
        report
    }

    pub fn evaluate(&mut self, batches: &[Batch]) -> Result<Vec<Batch>> {
        self.passes.lock().unwrap().clear();
        self.pipeline.forward("evaluate", &indexed(batches))
    }

    /// Runs forward, and compares the outputs with the reference.
    #[track_caller]
    pub fn check_evaluation(&mut self, batches: &[Batch]) {
        let outputs = self.evaluate(batches).unwrap();
        assert_eq!(outputs.len(), batches.len());
        let passes = self.passes.lock().unwrap();
        let reference = Reference::new(&self.net, &self.weights(), &passes);
        for (index, (batch, outputs)) in batches.iter().zip(outputs).enumerate() {
            let expected = reference.values(index, batch);
            for name in &self.net.layers.last().unwrap().outputs {
                let (actual, expected) = (outputs.field(name).unwrap(), &expected[name]);
                assert_eq!(actual.kind(), expected.kind(), "{name}");
                assert_near(name, &(actual * 1.0), &(expected * 1.0), 1e-4);
            }
        }
    }
}

pub fn indexed(batches: &[Batch]) -> Vec<Batch> {
    let number =
        |(batch, index): (&Batch, i64)| batch.clone().with(INDEX, Tensor::from_slice(&[index]));
    batches.iter().zip(0..).map(number).collect()
}

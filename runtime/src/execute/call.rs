//! One forward pass of one layer, as it is launched or captured.

use baton_torch_ext::device::counts_launches;
use baton_torch_ext::random;
use tch::{Device, Tensor};

use super::store::Store;
use super::tape::Tape;
use crate::model::{Call, Kept};
use crate::{Context, Error, Result};

impl Call {
    /// Runs `body` with the device's generator seeded for this pass, if layers draw from that there.
    pub fn seeded<T>(&self, device: Device, body: impl FnOnce() -> Result<T>) -> Result<T> {
        if !counts_launches(device) {
            return body();
        }
        random::seeded(device, { self.seed }.draw(), body)?
    }

    /// Runs the layer, inside [`Self::seeded`]. Without `kept`, it may neither keep nor take anything.
    ///
    /// A pass whose activations are dropped records them all the same: libtorch may choose other
    /// kernels where no gradient is needed, and that would change the bits.
    pub fn run(
        &self,
        store: &Store,
        kept: Option<&Kept>,
        inputs: &[Tensor],
    ) -> Result<(Vec<Tensor>, Tape)> {
        let model = store.model();
        let mut context = Context { model, store, call: *self, kept, uses: Vec::new() };
        let versions = || inputs.iter().map(Tensor::internal_version);
        let versions_before: Vec<_> = versions().collect();
        let outputs = model.layers[self.layer.0].layer.forward(&mut context, inputs);
        let outputs = outputs.map_err(|error| Error::Failed(error.to_string()))?;
        // Other layers and a second pass read the same data, and would see it or not by the split.
        if self.training && !versions().eq(versions_before) {
            return Err(Error::Failed("it changed one of its inputs in place".to_owned()));
        }
        if outputs.len() != self.output_count {
            let (given, expected) = (outputs.len(), self.output_count);
            return Err(Error::Failed(format!(
                "it gave {given} outputs, and the graph names {expected}"
            )));
        }
        let tape = Tape::new(inputs, &outputs, context.uses)?;
        Ok((outputs, tape))
    }
}

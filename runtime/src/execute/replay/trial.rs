//! Makes a recording, and admits it only if its first replay gives the bytes of the plain passes.

use baton_torch_ext::autograd::compact;
use baton_torch_ext::graph::{Pool, Recorder};
use baton_torch_ext::{lists, random};
use tch::{Kind, Tensor};

use super::recording::{Gradients, Recording, copy, each};
use crate::error::first_line;
use crate::execute::store::Store;
use crate::model::Call;
use crate::panics::catching;
use crate::{Error, Result};

pub struct Trial<'a> {
    pub call: Call,
    /// The inputs are on the device already.
    pub inputs: &'a [Tensor],
    /// This says, for each output, whether a gradient comes back for it if it can have one.
    pub gets_gradient: &'a [bool],
    /// The recording may take at most this many bytes.
    pub bytes: u64,
}

/// This is what the plain passes gave.
struct Expected {
    outputs: Vec<Tensor>,
    /// The outputs' gradients are noise, since the real ones are yet to come.
    output_gradients: Gradients,
    input_gradients: Gradients,
    sums: Vec<Tensor>,
}

impl Trial<'_> {
    /// Makes the recording and checks it. The inner error says why the layer has no recording. Either
    /// way the gradient `sums`, which are the layer's fixed ones, are left as they were.
    pub fn run(
        &self,
        store: &mut Store,
        sums: &[Tensor],
        (recorder, pool): (&mut Recorder, &mut Pool),
    ) -> Result<Result<Recording, String>> {
        let Ok(before) = copies(sums) else {
            return Ok(Err("the device lacks the memory to check one".to_owned()));
        };
        let outcome = catching(|| {
            // Large sums would hide a difference, and zeros a graph that overwrites them.
            let start =
                || sums.iter().try_for_each(|sum| sum.shallow_clone().f_fill_(1e-3).map(drop));
            start()?;
            let expected = self.run_plainly(store, sums)?;
            recorder.make_room(self.bytes)?;
            // Under another seed, so that a graph that holds on to its first masks is found out.
            let call = Call { seed: self.call.seed.other(), ..self.call };
            let gradients = &expected.output_gradients;
            let recording =
                Recording::capture(&call, store, (recorder, pool), self.inputs, gradients)?;
            start()?;
            match self.differs(&recording, sums, &expected)? {
                true => Err(Error::Failed("its first replay differs from the plain pass".into())),
                false => Ok(recording),
            }
        });
        lists::copy(sums.iter().zip(&before))?;
        Ok(outcome.map_err(|error| first_line(&error)))
    }

    fn run_plainly(&self, store: &mut Store, sums: &[Tensor]) -> Result<Expected> {
        let own =
            |input: &Tensor| copy(&input.f_detach()?)?.f_set_requires_grad(input.requires_grad());
        let inputs = self.inputs.iter().map(own).collect::<Result<Vec<_>, _>>()?;
        let (made, tape) =
            self.call.seeded(store.device(), || self.call.run(store, None, &inputs))?;
        let outputs = made.iter().map(compact).collect::<Result<Vec<_>, _>>()?;
        let gradient = |slot: usize| {
            let noise = || random::uniform(outputs[slot].f_empty_like()?, slot as u64, -1.0, 1.0);
            (self.gets_gradient[slot] && made[slot].requires_grad()).then(noise).transpose()
        };
        let output_gradients = (0..made.len()).map(gradient).collect::<Result<Gradients, _>>()?;
        drop(made);
        let mut input_gradients = Vec::new();
        if self.call.backward {
            let (found, work) = tape.input_backward(each(&output_gradients, Tensor::f_detach)?)?;
            work.add_to(store, self.call.layer)?;
            input_gradients = each(&found, compact)?;
        }
        Ok(Expected { outputs, output_gradients, input_gradients, sums: copies(sums)? })
    }

    fn differs(&self, recording: &Recording, sums: &[Tensor], expected: &Expected) -> Result<bool> {
        recording.forward(&self.call, self.inputs)?;
        let (outputs, mut gradients) = (recording.outputs()?, Vec::new());
        if self.call.backward {
            gradients = recording.input_backward(&expected.output_gradients)?;
            recording.weight_backward()?;
        }
        let Expected { outputs: plain, input_gradients, sums: plain_sums, .. } = expected;
        let replayed = outputs.iter().chain(gradients.iter().flatten()).chain(sums);
        let plain = plain.iter().chain(input_gradients.iter().flatten()).chain(plain_sums);
        let bytes = |tensor: &Tensor| tensor.f_detach()?.f_view([-1])?.f_view_dtype(Kind::Uint8);
        let differs = |(one, other)| bytes(one)?.f_ne_tensor(&bytes(other)?)?.f_any();
        let verdicts = replayed.zip(plain).map(differs).collect::<Result<Vec<_>, _>>()?;
        Ok(!verdicts.is_empty() && Tensor::f_stack(&verdicts, 0)?.f_any()?.f_int64_value(&[])? != 0)
    }
}

fn copies(tensors: &[Tensor]) -> Result<Vec<Tensor>> {
    Ok(tensors.iter().map(copy).collect::<Result<_, _>>()?)
}

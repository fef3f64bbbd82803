//! A layer's three passes as CUDA graphs, for inputs of one form.
//!
//! They are captured one after another in one pool, so each finds in place what the one before left.
//! Inputs and gradients are copied in before a replay and results are copied out after it, so
//! messages are ordinary tensors and the rest of the executor knows nothing of graphs.

use baton_torch_ext::autograd::compact;
use baton_torch_ext::graph::{Graph, Pool, Recorder, input_like};
use baton_torch_ext::lists;
use tch::{Device, Tensor};

use crate::execute::store::Store;
use crate::model::Call;
use crate::{Error, Result};

/// There is one gradient for each input or output of a layer. `None` says "no gradient".
pub type Gradients = Vec<Option<Tensor>>;

/// A recording has a layer's passes as CUDA graphs. Its tensors are places in the pool.
pub struct Recording {
    device: Device,
    forward: Graph,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    backward: Option<Backward>,
}

struct Port {
    place: Tensor,
    wants_gradient: bool,
}

struct Backward {
    input_half: Graph,
    weight_half: Graph,
    output_gradients: Gradients,
    input_gradients: Gradients,
}

impl Recording {
    /// Captures the layer's passes. `gradients` are like those that the outputs will get. The layer's
    /// sums must be fixed, and may be added to.
    pub fn capture(
        call: &Call,
        store: &mut Store,
        (recorder, pool): (&mut Recorder, &mut Pool),
        inputs: &[Tensor],
        gradients: &Gradients,
    ) -> Result<Self> {
        let device = store.device();
        call.seeded(device, || {
            let (forward, ran) = recorder.capture(pool, || -> Result<_> {
                let input = |like| input_like(like)?.f_set_requires_grad(like.requires_grad());
                let inputs = inputs.iter().map(input).collect::<Result<Vec<_>, _>>()?;
                let (outputs, tape) = call.run(store, None, &inputs)?;
                let output = |made: &Tensor| Ok((compact(made)?, made.requires_grad()));
                Ok((inputs, outputs.iter().map(output).collect::<Result<Vec<_>>>()?, tape))
            })?;
            // All of these stay alive to the end, so that no later capture takes their memory.
            let (inputs, outputs, tape) = ran?;
            let port = |(tensor, wants_gradient): (&Tensor, bool)| {
                Ok(Port { place: forward.view(tensor)?, wants_gradient })
            };
            let input_ports = inputs.iter().map(|it| port((it, it.requires_grad())));
            let input_ports = input_ports.collect::<Result<_>>()?;
            let output_ports = outputs.iter().map(|(it, wants)| port((it, *wants)));
            let output_ports = output_ports.collect::<Result<_>>()?;

            let mut backward = None;
            if call.backward {
                let (input_half, ran) = recorder.capture(pool, || -> Result<_> {
                    let given = each(gradients, input_like)?;
                    let (found, work) = tape.input_backward(each(&given, Tensor::f_detach)?)?;
                    Ok((given, each(&found, compact)?, work))
                })?;
                let (given, found, work) = ran?;
                let (weight_half, ran) =
                    recorder.capture(pool, || work.add_to(store, call.layer))?;
                ran?;
                let places = |gradients| each(gradients, |it| input_half.view(it));
                let (output_gradients, input_gradients) = (places(&given)?, places(&found)?);
                backward =
                    Some(Backward { input_half, weight_half, output_gradients, input_gradients });
            }
            Ok(Self { device, forward, inputs: input_ports, outputs: output_ports, backward })
        })
    }

    /// Replays the forward pass. An input may be in the host's pinned memory.
    pub fn forward(&self, call: &Call, inputs: &[Tensor]) -> Result<()> {
        for (port, input) in self.inputs.iter().zip(inputs) {
            lists::copy([(&port.place, input)])?;
        }
        call.seeded(self.device, || Ok(self.forward.replay()?))
    }

    /// Returns copies of the inputs of the last forward pass.
    pub fn inputs(&self) -> Result<Vec<Tensor>> {
        self.inputs.iter().map(Port::read).collect()
    }

    /// Returns copies of the outputs of the last forward pass.
    pub fn outputs(&self) -> Result<Vec<Tensor>> {
        self.outputs.iter().map(Port::read).collect()
    }

    /// Returns whether just those outputs have a gradient that had one in the capture.
    pub fn takes(&self, gradients: &Gradients) -> bool {
        let places = self.backward.iter().flat_map(|backward| &backward.output_gradients);
        self.outputs.iter().zip(places).zip(gradients).all(|((output, place), gradient)| {
            !output.wants_gradient || place.is_some() == gradient.is_some()
        })
    }

    pub fn input_backward(&self, gradients: &Gradients) -> Result<Gradients> {
        let backward = self.backward()?;
        for (place, gradient) in backward.output_gradients.iter().zip(gradients) {
            lists::copy(place.as_ref().zip(gradient.as_ref()))?;
        }
        backward.input_half.replay()?;
        each(&backward.input_gradients, copy)
    }

    pub fn weight_backward(&self) -> Result<()> {
        Ok(self.backward()?.weight_half.replay()?)
    }

    fn backward(&self) -> Result<&Backward> {
        self.backward.as_ref().ok_or_else(|| Error::Failed("it has no backward pass".to_owned()))
    }
}

impl Port {
    fn read(&self) -> Result<Tensor> {
        let copy = copy(&self.place)?;
        Ok(if self.wants_gradient { copy.f_set_requires_grad(true)? } else { copy })
    }
}

pub fn copy(tensor: &Tensor) -> Result<Tensor, tch::TchError> {
    tensor.f_to_device_(tensor.device(), tensor.kind(), false, true)
}

pub fn each(
    gradients: &Gradients,
    map: impl Fn(&Tensor) -> Result<Tensor, tch::TchError>,
) -> Result<Gradients> {
    Ok(gradients.iter().map(|it| it.as_ref().map(&map).transpose()).collect::<Result<_, _>>()?)
}

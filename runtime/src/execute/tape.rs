//! One layer's backward pass for one micro-batch, in its two halves.
//!
//! Weights never enter autograd's graph. The input half asks autograd for the gradients at the
//! layer's inputs and at each place where a parameter was used. The weight half turns the latter
//! into parameter gradients, so the graph is walked once, and a weight used twice counts twice.

use std::collections::BTreeMap;

use baton_torch_ext::autograd::{self, GradientEdge};
use tch::Tensor;

use super::store::Store;
use crate::model::Use;
use crate::{LayerId, Parameter, Result};

/// A weight with more uses than this, as in a recurrence, gets one product over all their rows. Each
/// product reads and writes the whole gradient, which then costs more than joining them.
const MOST_PRODUCTS_APART: usize = 2;

/// A tape holds a forward pass's activations. An edge is `None` where the tensor needs no gradient.
pub struct Tape {
    inputs: Vec<Option<GradientEdge>>,
    outputs: Vec<Option<GradientEdge>>,
    uses: Vec<(GradientEdge, Use)>,
}

/// This holds each use of a parameter, with the gradient that reached it.
pub struct WeightWork(Vec<(Use, Tensor)>);

impl Tape {
    pub fn new(
        inputs: &[Tensor],
        outputs: &[Tensor],
        uses: Vec<(GradientEdge, Use)>,
    ) -> Result<Self> {
        Ok(Self { inputs: edges(inputs)?, outputs: edges(outputs)?, uses })
    }

    /// Asks for the gradients of the tensors that the layer's inputs were made from.
    pub fn with_inputs(self, sources: &[Tensor]) -> Result<Self> {
        Ok(Self { inputs: edges(sources)?, ..self })
    }

    /// Runs the input half, from one gradient per output to one per input. `None` means that there is
    /// no gradient.
    pub fn input_backward(
        self,
        output_gradients: Vec<Option<Tensor>>,
    ) -> Result<(Vec<Option<Tensor>>, WeightWork)> {
        let roots = self.outputs.iter().zip(output_gradients);
        let roots: Vec<_> =
            roots.filter_map(|(edge, gradient)| edge.as_ref().zip(gradient)).collect();
        let use_edges = self.uses.iter().map(|(edge, _)| edge);
        let targets: Vec<_> = self.inputs.iter().flatten().chain(use_edges).collect();
        let mut found = autograd::backward(&roots, &targets)?.into_iter();
        let inputs =
            self.inputs.iter().map(|edge| edge.as_ref().and_then(|_| found.next()?)).collect();
        let reached = self.uses.into_iter().zip(found);
        let work = reached.filter_map(|((_, usage), gradient)| Some((usage, gradient?))).collect();
        Ok((inputs, WeightWork(work)))
    }
}

fn edges(tensors: &[Tensor]) -> Result<Vec<Option<GradientEdge>>> {
    Ok(tensors.iter().map(GradientEdge::of).collect::<Result<_, _>>()?)
}

impl WeightWork {
    /// Adds in place to the f32 gradients that `store` holds for this layer, which must be open.
    pub fn add_to(self, store: &mut Store, layer: LayerId) -> Result<()> {
        let mut products: BTreeMap<Parameter, Vec<[Tensor; 2]>> = BTreeMap::new();
        let (mut terms, mut biases) = (Vec::new(), Vec::new());
        for (usage, mut gradient) in self.0 {
            match usage {
                Use::Whole(parameter) => terms.push((parameter, gradient)),
                Use::Rows { table, indices } => {
                    store.accumulator(table, layer)?.add_rows(indices.get()?, &gradient)?;
                }
                Use::Linear { weight, bias, columns, is_transposed } => {
                    if let Some((start, width)) = columns {
                        gradient = gradient.f_narrow(-1, start, width)?;
                    }
                    biases.extend(bias.map(|bias| (bias, gradient.shallow_clone())));
                    if let Some((weight, input)) = weight {
                        let input = input.get()?.shallow_clone();
                        let factors =
                            if is_transposed { [input, gradient] } else { [gradient, input] };
                        products.entry(weight).or_default().push(factors);
                    }
                }
            }
        }
        store.add_small(layer, terms, biases)?;
        for (weight, mut uses) in products {
            if uses.len() > MOST_PRODUCTS_APART {
                let joined = |side: usize| {
                    let rows = uses.iter().map(|pair| pair[side].unsqueeze(0).flatten(0, -2));
                    Tensor::f_cat(&rows.collect::<Vec<_>>(), 0)
                };
                uses = vec![[joined(0)?, joined(1)?]];
            }
            for [gradient, input] in uses {
                store.accumulator(weight, layer)?.add_product(&gradient, &input);
            }
        }
        Ok(())
    }
}

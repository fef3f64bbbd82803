//! The running f32 gradients of one update, one for each parameter and node that uses it.

use std::collections::BTreeMap;

use baton_torch_ext::device::counts_launches;
use baton_torch_ext::kernels::{self, Sum};
use baton_torch_ext::lists;
use baton_torch_ext::memory::uncharged;
use tch::{Device, Kind, Tensor};

use super::Store;
use crate::model::DeviceTensors;
use crate::plan::Shard;
use crate::{LayerId, Parameter, Result};

/// Up to this size, copying a layer's gradients together takes a GPU less time than a launch for each
/// takes the host.
const MOST_JOINED_BYTES: i64 = 32 << 20;

impl Store {
    /// Opens a node's sums, before the node adds to them. On a GPU they start as zeros, so that the
    /// first micro-batch launches what the others do. A CPU is spared that pass: see [`Accumulator`].
    pub fn open_sums(&mut self, layer: LayerId, node: usize) -> Result<()> {
        if !counts_launches(self.device) {
            return Ok(());
        }
        let (model, mut opened) = (self.model.clone(), Vec::new());
        for parameter in model.trainable(layer) {
            if !self.sums.contains_key(&(parameter, node)) {
                let sum = match self.lasting_sums.get(&(parameter, layer)) {
                    Some(lasting) => lasting.shallow_clone(),
                    None => self.room_for_sum(parameter),
                };
                opened.push(sum.shallow_clone());
                self.sums.insert((parameter, node), sum);
            }
        }
        Ok(lists::zero(&opened)?)
    }

    /// Opens the node's sums, and gives its layer that same memory in every later update.
    pub fn fix_sums(&mut self, layer: LayerId, node: usize) -> Result<Vec<Tensor>> {
        self.open_sums(layer, node)?;
        let fix = |parameter: Parameter| {
            let sum = &self.sums[&(parameter, node)];
            self.lasting_sums.insert((parameter, layer), sum.shallow_clone());
            sum.shallow_clone()
        };
        Ok(self.model.trainable(layer).map(fix).collect())
    }

    /// Undoes [`Self::fix_sums`] for all layers.
    pub fn release_sums(&mut self) {
        self.lasting_sums.clear();
    }

    pub fn has_fixed_sums(&self, layer: LayerId) -> bool {
        let first = self.model.trainable(layer).next();
        first.is_some_and(|parameter| self.lasting_sums.contains_key(&(parameter, layer)))
    }

    pub fn accumulator(&mut self, parameter: Parameter, node: usize) -> Accumulator {
        if let Some(sum) = self.sums.get(&(parameter, node)) {
            return Accumulator { sum: sum.shallow_clone(), mode: Sum::Continue };
        }
        let sum = self.room_for_sum(parameter);
        self.sums.insert((parameter, node), sum.shallow_clone());
        Accumulator { sum, mode: Sum::Start }
    }

    /// Adds each of `terms` to its parameter's sum, and to each of `biases` the sum of the rows of
    /// its linear layer's output gradient.
    pub fn add_small(
        &mut self,
        node: usize,
        mut terms: Vec<(Parameter, Tensor)>,
        biases: Vec<(Parameter, Tensor)>,
    ) -> Result<()> {
        let mut by_rows: BTreeMap<i64, Vec<(Parameter, Tensor)>> = BTreeMap::new();
        for (bias, gradient) in biases {
            if counts_launches(self.device) {
                let rows = gradient.f_unsqueeze(0)?.f_flatten(0, -2)?;
                by_rows.entry(rows.size()[0]).or_default().push((bias, rows));
            } else {
                let Accumulator { mut sum, mode } = self.accumulator(bias, node);
                kernels::bias_gradient(&mut sum, mode, &gradient);
            }
        }
        for biases in by_rows.into_values() {
            terms.extend(self.sum_rows(node, biases)?);
        }
        self.add_terms(node, &terms)
    }

    /// Sums the rows of biases' gradients `[rows, width]`, which have equally many rows. Few or large
    /// ones are added in place. The others share one product, whose parts are returned.
    fn sum_rows(
        &mut self,
        node: usize,
        biases: Vec<(Parameter, Tensor)>,
    ) -> Result<Vec<(Parameter, Tensor)>> {
        let (biases, gradients): (Vec<_>, Vec<_>) = biases.into_iter().unzip();
        let (kind, rows) = (gradients[0].kind(), gradients[0].size()[0]);
        // A bias is the weight of an input that is always one.
        let length = (rows as u64).next_power_of_two() as i64;
        let ones = Box::new(|device| Tensor::ones([length, 1], (kind, device)));
        let ones =
            self.constant(&format!("{length} ones of {kind:?}"), ones).f_narrow(0, 0, rows)?;
        if biases.len() > 2 {
            let widths: Vec<_> = gradients.iter().map(|gradient| gradient.size()[1]).collect();
            let width: i64 = widths.iter().sum();
            let (elements, most) =
                (rows * width, MOST_JOINED_BYTES / kind.elt_size_in_bytes() as i64);
            // Also if they stay apart: a plan has the memory of the largest micro-batch.
            let room = Tensor::f_empty([elements.min(most)], (kind, self.device))?;
            let mut sums = Tensor::f_empty([width], (Kind::Float, self.device))?;
            if elements <= most {
                let joined = Tensor::f_cat_out(&room.f_view([rows, width])?, &gradients, 1)?;
                kernels::weight_gradient(&mut sums, Sum::Start, &ones, &joined);
                return Ok(biases.into_iter().zip(sums.f_split_with_sizes(widths, 0)?).collect());
            }
        }
        for (bias, gradient) in biases.into_iter().zip(gradients) {
            let Accumulator { mut sum, mode } = self.accumulator(bias, node);
            kernels::weight_gradient(&mut sum, mode, &ones, &gradient);
        }
        Ok(Vec::new())
    }

    /// Adds each term to its parameter's sum, in the order given.
    fn add_terms(&mut self, node: usize, terms: &[(Parameter, Tensor)]) -> Result<()> {
        let mut together: Vec<(Parameter, Tensor, &Tensor)> = Vec::new();
        let add = |all: &[(_, Tensor, &Tensor)]| lists::add(all.iter().map(|it| (&it.1, it.2)));
        for (parameter, term) in terms {
            if together.iter().any(|(earlier, ..)| earlier == parameter) {
                add(&std::mem::take(&mut together))?;
            }
            match self.accumulator(*parameter, node) {
                Accumulator { mut sum, mode: Sum::Start } => sum.f_copy_(term)?,
                Accumulator { sum, .. } => together.push((*parameter, sum, term)),
            }
        }
        Ok(add(&together)?)
    }

    /// Gives up a node's share of a gradient that travels, if it has one.
    pub fn take_sum(&mut self, parameter: Parameter, node: usize) -> Option<Tensor> {
        self.sums.remove(&(parameter, node))
    }

    fn room_for_sum(&mut self, parameter: Parameter) -> Tensor {
        let entry =
            self.entries.get_mut(&parameter).expect("a layer's parameters are on its device");
        let last = entry.gradient.take().filter(|_| self.shard == Shard::WHOLE);
        last.unwrap_or_else(|| uncharged(|| entry.weight.empty_like()))
    }
}

/// An accumulator adds to one sum. Unless the sum was opened as zeros, the first addition overwrites
/// it.
pub struct Accumulator {
    sum: Tensor,
    mode: Sum,
}

impl Accumulator {
    /// Adds the gradient of a linear layer's weight, from its output's gradient and its input.
    pub fn add_product(self, gradient: &Tensor, input: &Tensor) {
        kernels::weight_gradient(&mut self.sum.flatten(1, -1), self.mode, gradient, input);
    }

    pub fn add_rows(mut self, indices: &Tensor, rows: &Tensor) -> Result<()> {
        if self.mode == Sum::Start {
            let _ = self.sum.f_zero_()?;
        }
        // Each kind of device has one kernel that adds repeated rows in a fixed order.
        let _ = match self.sum.device() {
            Device::Cpu => self.sum.f_index_add_(0, indices, rows)?,
            // The forward pass has checked the indices, and checking them again waits for the GPU.
            _ => self.sum.f_internal_index_put_impl_(&[Some(indices)], rows, true, true)?,
        };
        Ok(())
    }
}

//! The running f32 gradients of one update, one for each parameter and layer that uses it.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use baton_torch_ext::device::counts_launches;
use baton_torch_ext::kernels::{self, Sum};
use baton_torch_ext::lists;
use baton_torch_ext::memory::uncharged;
use tch::{Device, Kind, Tensor};

use super::{Store, views};
use crate::model::DeviceTensors;
use crate::{LayerId, Parameter, Result};

/// Up to this size, copying a layer's gradients together takes a GPU less time than a launch for each
/// takes the host.
const MOST_JOINED_BYTES: i64 = 32 << 20;

/// These are one layer's sums for one bucket.
pub struct Sums {
    flat: Tensor,
    parts: BTreeMap<Parameter, Accumulator>,
}

impl Sums {
    pub fn restart(&mut self) {
        self.parts.values_mut().for_each(|part| part.mode = Sum::Start);
    }

    /// Makes zeros of the sums that nothing has been added to.
    fn fill(&mut self) -> Result<()> {
        let mut blank = Vec::new();
        for part in self.parts.values_mut().filter(|part| part.mode == Sum::Start) {
            part.mode = Sum::Continue;
            blank.push(part.sum.shallow_clone());
        }
        if blank.len() == self.parts.len() {
            blank = vec![self.flat.shallow_clone()];
        }
        Ok(lists::zero(&blank)?)
    }
}

impl Store {
    /// Opens a layer's sums, before the layer adds to them. On a GPU they start as zeros, so that the
    /// first micro-batch launches what the others do. A CPU is spared that pass: see [`Accumulator`].
    pub fn open_sums(&mut self, layer: LayerId) -> Result<()> {
        if counts_launches(self.device) {
            let bucket = |parameter| self.entries[&parameter].bucket;
            let buckets: BTreeSet<_> = self.model.trainable(layer).map(bucket).collect();
            buckets.into_iter().try_for_each(|bucket| self.sums(bucket, layer)?.fill())?;
        }
        Ok(())
    }

    /// Opens a layer's sums, and returns them.
    pub fn open_sums_of(&mut self, layer: LayerId) -> Result<Vec<Tensor>> {
        let model = self.model.clone();
        self.open_sums(layer)?;
        model
            .trainable(layer)
            .map(|parameter| self.accumulator(parameter, layer)?.into_sum())
            .collect()
    }

    /// Returns a layer's finished sums for a bucket, with zeros where nothing was added. The next update
    /// takes their memory over, so whoever reads them does so before the verdict.
    pub fn flat_sums(&mut self, bucket: usize, layer: LayerId) -> Result<Tensor> {
        let sums = self.sums(bucket, layer)?;
        sums.fill()?;
        Ok(sums.flat.shallow_clone())
    }

    /// Returns the sums of the bucket's first layer, which become the bucket's gradients.
    pub fn flat_gradients(&mut self, bucket: usize) -> Result<Tensor> {
        self.flat_sums(bucket, self.buckets[bucket].users[0])
    }

    pub fn accumulator(&mut self, parameter: Parameter, layer: LayerId) -> Result<Accumulator> {
        let sums = self.sums(self.entries[&parameter].bucket, layer)?;
        let part = sums.parts.get_mut(&parameter).expect("a parameter is in its bucket");
        let mode = std::mem::replace(&mut part.mode, Sum::Continue);
        Ok(Accumulator { sum: part.sum.shallow_clone(), mode })
    }

    /// Adds each of `terms` to its parameter's sum, and to each of `biases` the sum of the rows of
    /// its linear layer's output gradient.
    pub fn add_small(
        &mut self,
        layer: LayerId,
        mut terms: Vec<(Parameter, Tensor)>,
        biases: Vec<(Parameter, Tensor)>,
    ) -> Result<()> {
        let mut by_rows: BTreeMap<i64, Vec<(Parameter, Tensor)>> = BTreeMap::new();
        for (bias, gradient) in biases {
            if counts_launches(self.device) {
                let rows = gradient.f_unsqueeze(0)?.f_flatten(0, -2)?;
                by_rows.entry(rows.size()[0]).or_default().push((bias, rows));
            } else {
                let Accumulator { mut sum, mode } = self.accumulator(bias, layer)?;
                kernels::bias_gradient(&mut sum, mode, &gradient);
            }
        }
        for biases in by_rows.into_values() {
            terms.extend(self.sum_rows(layer, biases)?);
        }
        self.add_terms(layer, &terms)
    }

    /// Sums the rows of biases' gradients `[rows, width]`, which have equally many rows. Few or large
    /// ones are added in place. The others share one product, whose parts are returned.
    fn sum_rows(
        &mut self,
        layer: LayerId,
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
            let Accumulator { mut sum, mode } = self.accumulator(bias, layer)?;
            kernels::weight_gradient(&mut sum, mode, &ones, &gradient);
        }
        Ok(Vec::new())
    }

    /// Adds each term to its parameter's sum, in the order given.
    fn add_terms(&mut self, layer: LayerId, terms: &[(Parameter, Tensor)]) -> Result<()> {
        let mut together: Vec<(Parameter, Tensor, &Tensor)> = Vec::new();
        let add = |all: &[(_, Tensor, &Tensor)]| lists::add(all.iter().map(|it| (&it.1, it.2)));
        for (parameter, term) in terms {
            if together.iter().any(|(earlier, ..)| earlier == parameter) {
                add(&std::mem::take(&mut together))?;
            }
            match self.accumulator(*parameter, layer)? {
                Accumulator { mut sum, mode: Sum::Start } => sum.f_copy_(term)?,
                Accumulator { sum, .. } => together.push((*parameter, sum, term)),
            }
        }
        Ok(add(&together)?)
    }

    fn sums(&mut self, index: usize, layer: LayerId) -> Result<&mut Sums> {
        let place = match self.sums.entry((index, layer)) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(place) => place,
        };
        let bucket = &self.buckets[index];
        let flat = uncharged(|| Tensor::f_zeros([bucket.length], (Kind::Float, self.device)))?;
        let parameters = bucket.parameters.iter().map(|&(parameter, _)| parameter);
        let sums = views(&self.model, bucket, &flat)?.into_iter();
        let parts = parameters.zip(sums.map(|sum| Accumulator { sum, mode: Sum::Start })).collect();
        Ok(place.insert(Sums { flat, parts }))
    }
}

/// An accumulator adds to one sum. Unless the sum was opened as zeros, the first addition overwrites
/// it.
pub struct Accumulator {
    sum: Tensor,
    mode: Sum,
}

impl Accumulator {
    /// Returns the sum, which is zero if nothing has been added.
    pub fn into_sum(mut self) -> Result<Tensor> {
        Ok(if self.mode == Sum::Start { self.sum.f_zero_()? } else { self.sum })
    }

    /// Adds the gradient of a linear layer's weight, from its output's gradient and its input.
    pub fn add_product(self, gradient: &Tensor, input: &Tensor) {
        kernels::weight_gradient(&mut self.sum.flatten(1, -1), self.mode, gradient, input);
    }

    pub fn add_rows(self, indices: &Tensor, rows: &Tensor) -> Result<()> {
        let mut sum = self.into_sum()?;
        // Each kind of device has one kernel that adds repeated rows in a fixed order.
        let _ = match sum.device() {
            Device::Cpu => sum.f_index_add_(0, indices, rows)?,
            // The forward pass has checked the indices, and checking them again waits for the GPU.
            _ => sum.f_internal_index_put_impl_(&[Some(indices)], rows, true, true)?,
        };
        Ok(())
    }
}

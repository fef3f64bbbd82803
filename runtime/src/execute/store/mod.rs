//! The parameters of one physical device, with their gradients and optimizer state. None of
//! these is temporary memory, so none is charged to an account.

mod buffers;
mod casts;
mod saved;
mod step;
mod sums;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use baton_torch_ext::memory::uncharged;
use baton_torch_ext::{lists, random};
use buffers::Drafts;
use casts::Casts;
use rustc_hash::FxHashMap;
use sums::Sums;
use tch::{Device, Kind, Tensor};

use crate::model::DeviceTensors;
use crate::plan::{Bucket, Shard, buckets};
use crate::seed::Seed;
use crate::update::GradientSize;
use crate::{Init, LayerId, Model, Parameter, Result};

pub struct Store {
    model: Arc<Model>,
    device: Device,
    compute: Kind,
    /// These are all of the model's buckets.
    buckets: Vec<Bucket>,
    /// These are the flat weights of the buckets that this device holds.
    weights: FxHashMap<usize, Tensor>,
    longest_owned: i64,
    entries: BTreeMap<Parameter, Entry>,
    /// Each layer has its own sums for each of its buckets. They keep their memory for good, which CUDA
    /// graphs rely on.
    sums: FxHashMap<(usize, LayerId), Sums>,
    casts: RefCell<Casts>,
    constants: RefCell<FxHashMap<String, Tensor>>,
    drafts: RefCell<Drafts>,
}

struct Entry {
    bucket: usize,
    /// This is a view of the bucket's weights.
    weight: Tensor,
    /// This device steps these of the parameter's elements, and its gradient and moments have only
    /// those. It is `None` where other devices step them all.
    owned: Option<Range<i64>>,
    /// This is the last update's gradient, until the next update takes its memory over.
    gradient: Option<Tensor>,
    /// The first update makes the moments, so that inference holds none.
    moments: Option<[Tensor; 2]>,
    /// The run had taken this many steps when the moments began.
    missed_steps: u64,
}

/// A slot names one of the tensors that a parameter has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    Weight,
    Gradient,
    FirstMoment,
    SecondMoment,
}

impl Store {
    /// Creates the parameters of the layers that are `here`, and no others.
    pub fn new(
        model: Arc<Model>,
        here: impl Fn(LayerId) -> bool,
        shard: Shard,
        device: Device,
        compute: Kind,
        seed: u64,
    ) -> Result<Self> {
        baton_torch_ext::device::warm_up(device)?;
        baton_torch_ext::kernels::vetted::settle(device, compute)?;
        let buckets = buckets(&model, shard.replicas);
        let (mut weights, mut entries) = (FxHashMap::default(), BTreeMap::new());
        for (index, bucket) in buckets.iter().enumerate() {
            if !bucket.users.iter().any(|&user| here(user)) {
                continue;
            }
            let flat = Tensor::f_zeros([bucket.length], (bucket.kind, device))?;
            for ((parameter, span), mut weight) in
                shard.spans(bucket).zip(views(&model, bucket, &flat)?)
            {
                draw(&model, parameter, seed, &mut weight)?;
                // A parameter without elements is the first replica's.
                let has_some = !span.is_empty() || (weight.numel() == 0 && shard.replica == 0);
                let owned = Some(span).filter(|_| has_some && here(bucket.users[0]));
                let (gradient, moments, missed_steps) = (None, None, 0);
                let entry = Entry { bucket: index, weight, owned, gradient, moments, missed_steps };
                entries.insert(parameter, entry);
            }
            weights.insert(index, flat);
        }
        let owned = buckets.iter().filter(|bucket| !bucket.frozen && here(bucket.users[0]));
        let longest_owned = owned.map(|bucket| bucket.length).max().unwrap_or(0);
        let (sums, casts, constants, drafts) = Default::default();
        Ok(Self {
            model,
            device,
            compute,
            buckets,
            weights,
            longest_owned,
            entries,
            sums,
            casts,
            constants,
            drafts,
        })
    }

    pub fn clear(&mut self) {
        self.weights.clear();
        self.entries.clear();
        self.sums.clear();
        self.casts.take();
        self.drafts.take();
    }

    /// Takes a model with the same parameters.
    pub fn set_model(&mut self, model: Arc<Model>) {
        self.model = model;
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// Casts the weights again if they have changed. Call it before each job.
    pub fn renew_casts(&mut self) -> Result<()> {
        self.casts.get_mut().renew()
    }

    /// Returns the owned shards of that slot. They share their data with the store.
    pub fn read(&self, slot: Slot) -> Result<Vec<(Parameter, Tensor)>> {
        let shared = |(&parameter, entry): (&Parameter, &Entry)| {
            let tensor = match slot {
                Slot::Weight => entry.shard_of(&entry.weight).transpose()?,
                Slot::Gradient => Ok(entry.gradient.as_ref()?.shallow_clone()),
                Slot::FirstMoment => Ok(entry.moments.as_ref()?[0].shallow_clone()),
                Slot::SecondMoment => Ok(entry.moments.as_ref()?[1].shallow_clone()),
            };
            Some(tensor.map(|tensor| (parameter, tensor)))
        };
        self.entries.iter().filter_map(shared).collect()
    }

    /// Copies in what this device holds of a whole tensor.
    pub fn write(&mut self, parameter: Parameter, slot: Slot, value: &Tensor) -> Result<()> {
        let steps = !self.model.parameters[parameter.0].frozen;
        let Some(entry) = self.entries.get_mut(&parameter) else { return Ok(()) };
        let moment = match slot {
            Slot::Weight => {
                self.casts.get_mut().are_stale = true;
                return Ok(entry.weight.f_copy_(value)?);
            }
            Slot::FirstMoment if steps => 0,
            Slot::SecondMoment if steps => 1,
            _ => return Ok(()),
        };
        if let Some(shard) = entry.shard_of(value)? {
            entry.moments(&shard.size())?[moment].f_copy_(&shard)?;
        }
        Ok(())
    }

    /// Sets, by name, the steps that each parameter has missed. One that is absent has missed none.
    pub fn set_missed_steps(&mut self, missed: &BTreeMap<String, u64>) {
        for (parameter, entry) in &mut self.entries {
            let name = &self.model.parameters[parameter.0].name;
            entry.missed_steps = missed.get(name).copied().unwrap_or(0);
        }
    }

    /// Returns the length of the longest bucket that trains, of those that this device owns.
    pub fn longest_bucket(&self) -> i64 {
        self.longest_owned
    }

    /// Returns a bucket's weights, which the caller may change.
    pub fn flat_weights(&mut self, bucket: usize) -> Tensor {
        self.casts.get_mut().are_stale = true;
        self.weights[&bucket].shallow_clone()
    }

    /// Settles the gradient of every owned parameter that trains, from the sums of its bucket's first
    /// layer. The next update's sums start afresh.
    pub fn reduce(&mut self) -> Result<()> {
        let trains = |(&parameter, entry): (&Parameter, &Entry)| {
            let Bucket { frozen, users, .. } = &self.buckets[entry.bucket];
            (entry.owned.is_some() && !frozen).then_some((parameter, users[0]))
        };
        for (parameter, layer) in self.entries.iter().filter_map(trains).collect::<Vec<_>>() {
            let sum = self.accumulator(parameter, layer)?.into_sum()?;
            let entry = self.entries.get_mut(&parameter).expect("it was just listed");
            if entry.gradient.is_none() {
                let gradient = entry.shard_of(&sum)?.expect("it is owned");
                // Before the verdict: a step that ran out of memory would split the update.
                entry.moments(&gradient.size())?;
                entry.gradient = Some(gradient);
            }
        }
        self.sums.values_mut().for_each(Sums::restart);
        Ok(())
    }

    /// Reads the gradients' sizes back in one transfer.
    pub fn gradient_sizes(&self, with_largest: bool) -> Result<Vec<GradientSize>> {
        let gradients = self.read(Slot::Gradient)?;
        if gradients.is_empty() {
            return Ok(Vec::new());
        }
        let norms = |order: f64| -> Result<Vec<f64>> {
            Ok(Vec::try_from(lists::norms(gradients.iter().map(|(_, it)| it), order)?)?)
        };
        let largest = if with_largest { norms(f64::INFINITY)? } else { vec![0.0; gradients.len()] };
        let sizes = gradients.iter().zip(norms(2.0)?).zip(largest);
        Ok(sizes
            .map(|((&(parameter, _), norm), largest)| GradientSize { parameter, norm, largest })
            .collect())
    }
}

impl DeviceTensors for Store {
    fn device(&self) -> Device {
        self.device
    }

    fn weight(&self, parameter: Parameter) -> &Tensor {
        &self.entries[&parameter].weight
    }

    fn compute_weight(&self, parameters: &[Parameter]) -> Tensor {
        let weights = || parameters.iter().map(|&one| self.weight(one)).collect::<Vec<_>>();
        match (self.compute, parameters) {
            (kind, &[alone]) if self.model.parameters[alone.0].kind == kind => {
                self.weight(alone).shallow_clone()
            }
            (Kind::Float, _) => Tensor::cat(&weights(), 0).to_kind(Kind::Float),
            (kind, _) => {
                let known = self.casts.borrow().get(parameters);
                let add = || self.casts.borrow_mut().add(parameters, &weights(), kind);
                known.unwrap_or_else(|| uncharged(add))
            }
        }
    }

    fn constant(&self, name: &str, make: Box<dyn FnOnce(Device) -> Tensor + '_>) -> Tensor {
        if let Some(known) = self.constants.borrow().get(name) {
            return known.shallow_clone();
        }
        let made = uncharged(|| make(self.device));
        self.constants.borrow_mut().insert(name.to_owned(), made.shallow_clone());
        made
    }

    fn draft(&self, buffer: Parameter, micro_batch: usize) -> Tensor {
        self.drafts.borrow_mut().start(buffer, self.weight(buffer), micro_batch)
    }
}

impl Entry {
    /// Returns the owned elements of a tensor of the parameter's shape: the tensor itself if all are,
    /// and else a flat view of a contiguous one.
    fn shard_of(&self, whole: &Tensor) -> Result<Option<Tensor>> {
        let shard = |&Range { start, end }: &Range<i64>| match end - start == whole.numel() as i64 {
            true => Ok(whole.shallow_clone()),
            false => whole.f_reshape([-1])?.f_narrow(0, start, end - start),
        };
        Ok(self.owned.as_ref().map(shard).transpose()?)
    }

    fn moments(&mut self, shape: &[i64]) -> Result<&mut [Tensor; 2]> {
        let zeros = || Tensor::f_zeros(shape, (Kind::Float, self.weight.device()));
        let moments = match self.moments.take() {
            Some(moments) => moments,
            None => [zeros()?, zeros()?],
        };
        Ok(self.moments.insert(moments))
    }
}

/// Returns each parameter's part of a bucket's buffer, in its shape.
fn views(model: &Model, bucket: &Bucket, flat: &Tensor) -> Result<Vec<Tensor>> {
    let view = |(parameter, place): &(Parameter, Range<i64>)| {
        let part = flat.f_narrow(0, place.start, place.end - place.start)?;
        Ok(part.f_view(&*model.parameters[parameter.0].shape)?)
    };
    bucket.parameters.iter().map(view).collect()
}

/// Gives a weight its first values. They are drawn on the CPU, so that every kind of device starts from
/// the same.
fn draw(model: &Model, parameter: Parameter, seed: u64, weight: &mut Tensor) -> Result<()> {
    let spec = &model.parameters[parameter.0];
    let blank = || match (weight.device(), spec.kind) {
        (Device::Cpu, Kind::Float) => Ok(weight.shallow_clone()),
        _ => Tensor::f_empty(&spec.shape, (Kind::Float, Device::Cpu)),
    };
    let seed = Seed::for_parameter(seed, &spec.name).draw();
    let values = match spec.init {
        Init::Constant(value) => return Ok(weight.f_fill_(value).map(drop)?),
        Init::Uniform(bound) => random::uniform(blank()?, seed, -bound, bound)?,
        Init::Normal(deviation) => random::normal(blank()?, seed, deviation)?,
    };
    Ok(weight.f_copy_(&values)?)
}

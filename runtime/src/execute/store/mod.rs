//! The parameters of one physical device, with their gradients and optimizer state. None of
//! these is temporary memory, so none is charged to an account.

mod casts;
mod step;
mod sums;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use baton_torch_ext::memory::uncharged;
use baton_torch_ext::{lists, random};
use casts::Casts;
use rustc_hash::FxHashMap;
use tch::{Device, Kind, Tensor};

use crate::model::DeviceTensors;
use crate::plan::Shard;
use crate::seed::Seed;
use crate::update::GradientSize;
use crate::{Init, LayerId, Model, Parameter, Result};

pub struct Store {
    model: Arc<Model>,
    device: Device,
    compute: Kind,
    /// This replica steps this shard of each parameter. Gradients and moments have only that part.
    shard: Shard,
    entries: BTreeMap<Parameter, Entry>,
    /// These are the current update's gradients, one for each node that uses the parameter.
    sums: FxHashMap<(Parameter, usize), Tensor>,
    /// This is the memory of the sums that CUDA graphs add to.
    lasting_sums: FxHashMap<(Parameter, LayerId), Tensor>,
    casts: RefCell<Casts>,
    constants: RefCell<FxHashMap<String, Tensor>>,
}

struct Entry {
    weight: Tensor,
    /// This is false for the copy of a parameter that another device steps.
    owned: bool,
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
        device: Device,
        compute: Kind,
        seed: u64,
    ) -> Result<Self> {
        baton_torch_ext::device::warm_up(device)?;
        baton_torch_ext::kernels::vetted::settle(device, compute)?;
        let mut entries = BTreeMap::new();
        for (index, spec) in model.parameters.iter().enumerate() {
            if !spec.users.iter().any(|&user| here(user)) {
                continue;
            }
            // Drawn on the CPU, so that every kind of device starts from the same weights.
            let mut blank = Tensor::f_empty(&spec.shape, (Kind::Float, Device::Cpu))?;
            let seed = Seed::for_parameter(seed, &spec.name).draw();
            let weight = match spec.init {
                Init::Constant(value) => blank.f_fill_(value)?,
                Init::Uniform(bound) => random::uniform(blank, seed, -bound, bound)?,
                Init::Normal(deviation) => random::normal(blank, seed, deviation)?,
            };
            let entry = Entry {
                weight: weight.f_to_device(device)?,
                owned: here(spec.users[0]),
                gradient: None,
                moments: None,
                missed_steps: 0,
            };
            entries.insert(Parameter(index), entry);
        }
        let (sums, lasting_sums, casts, constants) = Default::default();
        let shard = Shard::WHOLE;
        Ok(Self { model, device, compute, shard, entries, sums, lasting_sums, casts, constants })
    }

    /// Leaves the rest of each parameter for the other replicas to step.
    pub fn own_only(&mut self, shard: Shard) {
        self.shard = shard;
        for (&parameter, entry) in &mut self.entries {
            entry.owned &= shard == Shard::WHOLE || shard.length(&self.model, parameter) > 0;
        }
    }

    pub fn clear(&mut self) {
        self.entries.clear();
        self.sums.clear();
        self.casts.take();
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
        let owned = self.entries.iter().filter(|(_, entry)| entry.owned);
        let shared = |(&parameter, entry): (&Parameter, &Entry)| {
            let tensor = match slot {
                Slot::Weight => self.shard.of(&entry.weight),
                Slot::Gradient => Ok(entry.gradient.as_ref()?.shallow_clone()),
                Slot::FirstMoment => Ok(entry.moments.as_ref()?[0].shallow_clone()),
                Slot::SecondMoment => Ok(entry.moments.as_ref()?[1].shallow_clone()),
            };
            Some(tensor.map(|tensor| (parameter, tensor)))
        };
        Ok(owned.filter_map(shared).collect::<Result<_, _>>()?)
    }

    /// Copies in what this device holds of a whole tensor.
    pub fn write(&mut self, parameter: Parameter, slot: Slot, value: &Tensor) -> Result<()> {
        let (steps, shard) = (!self.model.parameters[parameter.0].frozen, self.shard);
        let Some(entry) = self.entries.get_mut(&parameter) else { return Ok(()) };
        let target = match slot {
            Slot::Weight => return self.refresh(parameter, Shard::WHOLE, value),
            Slot::FirstMoment if entry.owned && steps => &mut entry.moments(shard)?[0],
            Slot::SecondMoment if entry.owned && steps => &mut entry.moments(shard)?[1],
            _ => return Ok(()),
        };
        Ok(target.f_copy_(&shard.of(value)?)?)
    }

    /// Sets, by name, the steps that each parameter has missed. One that is absent has missed none.
    pub fn set_missed_steps(&mut self, missed: &BTreeMap<String, u64>) {
        for (parameter, entry) in &mut self.entries {
            let name = &self.model.parameters[parameter.0].name;
            entry.missed_steps = missed.get(name).copied().unwrap_or(0);
        }
    }

    /// Copies in one shard of a weight that this device holds.
    pub fn refresh(&mut self, parameter: Parameter, shard: Shard, value: &Tensor) -> Result<()> {
        let entry = self.entries.get_mut(&parameter).expect("it holds the weight");
        self.casts.get_mut().are_stale = true;
        Ok(shard.of(&entry.weight)?.f_copy_(value)?)
    }

    /// Settles the gradient of every owned parameter that trains: zero if nothing reached it.
    /// The `shares` that travelled are added in the order given.
    pub fn reduce(&mut self, shares: Vec<(Parameter, Tensor)>) -> Result<()> {
        let mut totals: HashMap<Parameter, Tensor> = HashMap::new();
        let untied = self.sums.drain().map(|((parameter, _), sum)| (parameter, sum));
        for (parameter, share) in untied.chain(shares) {
            match totals.get_mut(&parameter) {
                Some(total) => drop(total.f_add_(&share)?),
                None => drop(totals.insert(parameter, share)),
            }
        }
        for (parameter, entry) in &mut self.entries {
            if entry.owned && !self.model.parameters[parameter.0].frozen {
                let total = totals.remove(parameter);
                let zeros = || self.shard.of(&entry.weight)?.f_zeros_like();
                entry.gradient = Some(total.map_or_else(zeros, Ok)?);
                // Before the verdict: a step that ran out of memory would split the update.
                entry.moments(self.shard)?;
            }
        }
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
    fn weight(&self, parameter: Parameter) -> &Tensor {
        &self.entries[&parameter].weight
    }

    fn compute_weight(&self, parameters: &[Parameter]) -> Tensor {
        let weights = || parameters.iter().map(|&one| self.weight(one)).collect::<Vec<_>>();
        match (self.compute, parameters) {
            (Kind::Float, &[alone]) => self.weight(alone).shallow_clone(),
            (Kind::Float, _) => Tensor::cat(&weights(), 0),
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
}

impl Entry {
    fn moments(&mut self, shard: Shard) -> Result<&mut [Tensor; 2]> {
        let zeros = || shard.of(&self.weight)?.f_zeros_like();
        let moments = match self.moments.take() {
            Some(moments) => moments,
            None => [zeros()?, zeros()?],
        };
        Ok(self.moments.insert(moments))
    }
}

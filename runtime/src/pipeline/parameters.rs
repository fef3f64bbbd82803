//! Reading and writing a pipeline's weights, gradients and optimizer state as whole tensors.

use std::collections::BTreeMap;
use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::Pipeline;
use crate::execute::{Slot, Worker};
use crate::model::DeviceTensors;
use crate::process_group::Audience;
use crate::{Error, Progress, Result};

impl Pipeline {
    /// Returns a copy of every weight, on the CPU. In a process group, rank 0 gets them and the others
    /// none.
    pub fn weights(&self) -> Result<BTreeMap<String, Tensor>> {
        self.copies(Slot::Weight)
    }

    /// Returns a copy of the gradients that the last update stepped with, unscaled and clipped. Those
    /// of a skipped update are neither. In a process group, rank 0 gets them.
    pub fn gradients(&self) -> Result<BTreeMap<String, Tensor>> {
        self.workers.check(self.jobs)?;
        self.copies(Slot::Gradient)
    }

    /// Replaces one weight, on every device that holds it. `value` may have any float dtype.
    pub fn set_weight(&mut self, name: &str, value: &Tensor) -> Result<()> {
        self.write(name, Slot::Weight, value)
    }

    /// Returns whether this process needs a value for that name. It does not if the model has such a
    /// parameter, and only other ranks' devices hold it.
    pub fn needs_weight(&self, name: &str) -> Result<bool> {
        let Some(&parameter) = self.model.parameters_by_name.get(name) else { return Ok(true) };
        let holds = || move |worker: &mut Worker| Ok(worker.store.holds(parameter));
        Ok(self.workers.ask(holds).wait()?.contains(&true))
    }

    /// Returns a copy of one weight on the CPU, or `None` if only other ranks hold it. It takes no part
    /// of theirs.
    #[doc(hidden)]
    pub fn held_weight(&self, name: &str) -> Result<Option<Tensor>> {
        let unknown = || Error::Invalid(format!("the model has no parameter `{name}`"));
        let parameter = *self.model.parameters_by_name.get(name).ok_or_else(unknown)?;
        let share = || {
            move |Worker { store, .. }: &mut Worker| {
                Ok(store.holds(parameter).then(|| store.weight(parameter).shallow_clone()))
            }
        };
        let held = self.workers.ask(share).wait()?.into_iter().flatten().next();
        Ok(held.map(|it| it.f_to_device_(Device::Cpu, Kind::Float, false, true)).transpose()?)
    }

    /// Returns, by name, the elements of each flattened parameter that this process holds of that slot.
    pub(crate) fn held(&self, slot: Slot) -> Result<BTreeMap<String, Range<i64>>> {
        let held = || move |worker: &mut Worker| Ok(worker.store.held(slot));
        let mut all = BTreeMap::new();
        for (parameter, elements) in self.workers.ask(held).wait()?.into_iter().flatten() {
            let name = self.model.parameters[parameter.0].name.clone();
            let known = all.entry(name).or_insert(elements.clone());
            *known = known.start.min(elements.start)..known.end.max(elements.end);
        }
        Ok(all)
    }

    pub(crate) fn write(&mut self, name: &str, slot: Slot, value: &Tensor) -> Result<()> {
        self.workers.check(self.jobs)?;
        let parameter = self.model.parameter_of_shape(name, &value.size())?;
        let written = self.workers.ask(|| {
            let value = value.detach();
            move |worker| worker.store.write(parameter, slot, &value)
        });
        written.wait().map(drop)
    }

    /// Returns the shards of that slot that this process owns, in the order of its devices, each with
    /// its parameter's number. They share their data with the devices, so they hold until the next
    /// update only. Every rank calls this.
    pub(crate) fn read_own(&self, slot: Slot) -> Result<Vec<(usize, Tensor)>> {
        let read =
            || move |worker: &mut Worker| Ok((worker.progress.updates(), worker.store.read(slot)?));
        let (updates, tensors): (Vec<_>, Vec<_>) =
            self.workers.ask(read).wait()?.into_iter().unzip();
        // Sending the new weights to their holders can still fail after their owners have stepped.
        let updates = [updates, vec![self.progress.updates()]].concat();
        let updates = self.group.exchange("the updates", updates)?.concat();
        if updates.iter().any(|&count| count != updates[0]) {
            return Err(Error::Failed(
                "the failure came in mid-step, so the weights are not whole".to_owned(),
            ));
        }
        Ok(tensors.into_iter().flatten().map(|(id, tensor)| (id.0, tensor)).collect())
    }

    /// Returns that slot of every parameter. The tensors may share their data with the devices, so they
    /// hold until the next update only. In a process group, rank 0 gets them.
    pub(crate) fn read(&self, slot: Slot) -> Result<BTreeMap<String, Tensor>> {
        let own = self.read_own(slot)?;
        // Devices come in order, and so do each parameter's shards.
        let mut shards: BTreeMap<usize, Vec<Tensor>> = BTreeMap::new();
        for (id, shard) in self.group.gather("the parameters", own, Audience::RankZero)? {
            shards.entry(id).or_default().push(shard);
        }
        let joined = |(id, mut shards): (usize, Vec<Tensor>)| {
            if shards.len() > 1 {
                let on_cpu = shards.iter().map(|shard| shard.f_to_device(Device::Cpu));
                shards = vec![Tensor::f_cat(&on_cpu.collect::<Result<Vec<_>, _>>()?, 0)?];
            }
            let spec = &self.model.parameters[id];
            Ok((spec.name.clone(), shards[0].f_view(&*spec.shape)?))
        };
        shards.into_iter().map(joined).collect()
    }

    pub(crate) fn set_progress(
        &mut self,
        progress: &Progress,
        missed_steps: BTreeMap<String, u64>,
    ) -> Result<()> {
        (self.progress, self.missed_steps) = (progress.clone(), missed_steps);
        let set = self.workers.ask(|| {
            let (progress, missed_steps) = (progress.clone(), self.missed_steps.clone());
            move |worker| {
                worker.progress = progress;
                worker.store.set_missed_steps(&missed_steps);
                Ok(())
            }
        });
        set.wait().map(drop)
    }

    fn copies(&self, slot: Slot) -> Result<BTreeMap<String, Tensor>> {
        let copy = |(name, tensor): (String, Tensor)| {
            Ok((name, tensor.f_to_device_(Device::Cpu, Kind::Float, false, true)?))
        };
        self.read(slot)?.into_iter().map(copy).collect()
    }
}

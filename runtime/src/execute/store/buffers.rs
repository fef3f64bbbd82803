//! The changes that an update's forward passes make to buffers.
//!
//! A pass changes a draft, and never the buffer itself. So a second pass finds what the first did, and
//! an update that is skipped or fails leaves nothing behind.

use std::collections::BTreeMap;

use baton_torch_ext::memory::uncharged;
use tch::Tensor;

use super::Store;
use crate::update::BufferValue;
use crate::{Parameter, Result};

/// Each buffer has a draft for each micro-batch that has run. A layer takes them in order.
#[derive(Default)]
pub struct Drafts(BTreeMap<Parameter, BTreeMap<usize, Tensor>>);

impl Drafts {
    /// Returns a micro-batch's draft, as the one before it ended. `value` is the buffer's own.
    pub fn start(&mut self, buffer: Parameter, value: &Tensor, micro_batch: usize) -> Tensor {
        let drafts = self.0.entry(buffer).or_default();
        let before = drafts.range(..micro_batch).next_back().map_or(value, |(_, draft)| draft);
        let draft = uncharged(|| before.copy());
        drafts.entry(micro_batch).or_insert_with(|| draft.shallow_clone());
        draft
    }

    fn last(&self) -> impl Iterator<Item = (Parameter, &Tensor)> {
        self.0.iter().filter_map(|(&buffer, drafts)| Some((buffer, drafts.last_key_value()?.1)))
    }
}

impl Store {
    /// Returns the buffers as this update's passes have left them, for the other replicas.
    pub fn changed_buffers(&self) -> Result<Vec<BufferValue>> {
        let read = |(parameter, draft): (Parameter, &Tensor)| {
            let values = Vec::<f32>::try_from(draft.f_detach()?.f_reshape([-1])?)?;
            Ok(BufferValue { parameter, bits: values.into_iter().map(f32::to_bits).collect() })
        };
        self.drafts.borrow().last().map(read).collect()
    }

    /// Makes this update's changes last. The values of the `first_replica` win over this device's.
    pub fn commit_buffers(&mut self, first_replica: &[BufferValue]) -> Result<()> {
        let drafts = self.drafts.take();
        for (buffer, draft) in drafts.last() {
            self.entries[&buffer].weight.shallow_clone().f_copy_(&draft.f_detach()?)?;
        }
        for BufferValue { parameter, bits } in first_replica {
            if let Some(entry) = self.entries.get_mut(parameter) {
                let values: Vec<_> = bits.iter().copied().map(f32::from_bits).collect();
                entry.weight.f_copy_(&Tensor::f_from_slice(&values)?.f_view_as(&entry.weight)?)?;
            }
        }
        Ok(())
    }

    /// Drops the changes of an update that was not applied. Call it before each job.
    pub fn discard_drafts(&mut self) {
        self.drafts.take();
    }
}

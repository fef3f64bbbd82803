//! Puts a checkpoint into a pipeline. Each process reads only what its own devices hold.

use std::collections::BTreeMap;
use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::checkpoint::{MOMENTS, State, TENSOR_FILES};
use super::{Checkpoint, TensorFile};
use crate::execute::Slot;
use crate::{Error, Pipeline, Result};

impl Checkpoint {
    /// Puts the checkpoint into a new pipeline of the same model, under any split and in any process
    /// group. All names and shapes, and the checksums of the files that this process reads, are checked
    /// before the pipeline is changed.
    pub fn restore(&self, pipeline: &mut Pipeline) -> Result<()> {
        let slots = [&[("", Slot::Weight)][..], &MOMENTS];
        let mut sets = Vec::new();
        for (whole, slots) in TENSOR_FILES.into_iter().zip(slots) {
            let mut wanted = BTreeMap::new();
            for &(prefix, slot) in slots {
                let held = pipeline.held(slot)?.into_iter();
                wanted.extend(held.map(|(name, elements)| (format!("{prefix}{name}"), elements)));
            }
            sets.push((self.tensors(whole, |key| wanted.get(key).cloned())?, wanted, slots));
        }
        let (weights, moments) = (&sets[0].0, &sets[1].0);
        let another_model = |file: &TensorFile, why: String| {
            Error::file(file.path(), format!("it is of another model: {why}"))
        };
        let mut names = pipeline.model.parameters_by_name.keys();
        if let Some(name) = names.find(|name| weights.shape(name).is_none()) {
            return Err(another_model(weights, format!("it has no tensor `{name}`")));
        }
        let mut reads = Vec::new();
        for (file, wanted, slots) in &sets {
            for (key, shape) in file.shapes() {
                for &(prefix, slot) in *slots {
                    let Some(name) = key.strip_prefix(prefix) else { continue };
                    let known = pipeline.model.parameter_of_shape(name, &shape);
                    known.map_err(|error| another_model(file, error.to_string()))?;
                    let read = |elements| (file, key.clone(), name.to_owned(), slot, elements);
                    reads.extend(wanted.get(&key).cloned().map(read));
                }
            }
        }
        for (file, key, name, slot, elements) in reads {
            pipeline.write(&name, slot, &with_only(file, &key, elements)?)?;
        }

        let State { progress, missed_steps, .. } = &self.state;
        let missed = |name: &String| match moments.shape(&format!("{}{name}", MOMENTS[0].0)) {
            Some(_) => missed_steps.get(name).map_or(0, |&missed| missed.min(progress.applied())),
            None => progress.applied(),
        };
        let trained = pipeline.model.parameters.iter().filter(|spec| !spec.frozen);
        let all = trained.map(|spec| (spec.name.clone(), missed(&spec.name)));
        pipeline.set_progress(progress, all.filter(|&(_, missed)| missed > 0).collect())
    }
}

/// Returns a tensor of the stored shape, in which only these elements are set.
fn with_only(file: &TensorFile, key: &str, elements: Range<i64>) -> Result<Tensor> {
    let shape = file.shape(key).expect("the key is the file's own");
    let whole = Tensor::f_empty(shape, (Kind::Float, Device::Cpu))?;
    let part = whole.f_view([-1])?.f_narrow(0, elements.start, elements.end - elements.start)?;
    file.read_into(key, elements, &part).map(|()| whole)
}

//! Tensors that are spread over several files: a sharded checkpoint's, or a Hugging Face model's.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use serde::Deserialize;
use tch::{Device, Kind, Tensor};

use super::TensorFile;
use super::shard_index::{Place, Places};
use crate::{Error, Result};

/// Hugging Face's libraries end the name of an index with this.
pub const HUB_INDEX_ENDING: &str = ".index.json";

pub struct Spread {
    pub places: Places,
    /// A file that has nothing which will be read may be left out.
    files: BTreeMap<usize, TensorFile>,
}

#[derive(Deserialize)]
struct HubIndex {
    /// This gives each tensor's file.
    weight_map: BTreeMap<String, String>,
}

impl Spread {
    /// Fails unless the files have the runs that the `index` has placed in them.
    pub fn new(index: &Path, places: Places, files: BTreeMap<usize, TensorFile>) -> Result<Self> {
        for (name, place) in &places {
            for (number, length) in &place.runs {
                let Some(file) = files.get(number) else { continue };
                if file.shape(name).map(|shape| shape.iter().product()) != Some(*length) {
                    let index = index.display();
                    let reason = format!("it lacks the part of `{name}` that {index} says it has");
                    return Err(Error::file(file.path(), reason));
                }
            }
        }
        Ok(Self { places, files })
    }

    /// Opens the files that a Hugging Face index lists. `text` is its contents.
    pub fn of_hub_index(
        index: &Path,
        text: &[u8],
        open: impl Fn(&Path) -> Result<TensorFile>,
    ) -> Result<Self> {
        let HubIndex { weight_map } = serde_json::from_slice(text)
            .map_err(|error| Error::file(index, format!("not an index of weights: {error}")))?;
        let names = Vec::from_iter(BTreeSet::from_iter(weight_map.values()));
        let open_beside = |name: &&String| {
            if Path::new(name).file_name() != Some(name.as_ref()) {
                return Err(Error::file(index, format!("`{name}` is not a file beside it")));
            }
            open(&index.with_file_name(name))
        };
        let files = names.iter().map(open_beside).collect::<Result<Vec<_>>>()?;
        let place = |(tensor, file): (&String, &String)| {
            let number = names.binary_search(&file).expect("every file is listed");
            let shape = files[number].shape(tensor).ok_or_else(|| {
                let fix = "Get both from the same version of the model";
                Error::file(index, format!("it has `{tensor}` in {file}, which lacks that. {fix}"))
            })?;
            let runs = vec![(number, shape.iter().product())];
            Ok((tensor.clone(), Place { shape: shape.to_vec(), runs }))
        };
        let places = weight_map.iter().map(place).collect::<Result<_>>()?;
        Ok(Self { places, files: files.into_iter().enumerate().collect() })
    }

    /// Reads a tensor that has a place.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        let Place { shape, runs } = &self.places[name];
        if let [(number, 1..)] = runs[..] {
            return Ok(self.files[&number].read(name)?.f_view(&shape[..])?);
        }
        let elements = shape.iter().product();
        let flat = Tensor::f_empty([elements], (Kind::Float, Device::Cpu))?;
        self.read_into(name, 0..elements, &flat)?;
        Ok(flat.f_view(&shape[..])?)
    }

    /// Does what [`TensorFile::read_into`] does, for a tensor that has a place.
    pub fn read_into(&self, name: &str, elements: Range<i64>, target: &Tensor) -> Result<()> {
        for (number, start, shared) in self.places[name].overlaps(elements.clone()) {
            let part = target.f_narrow(0, shared.start - elements.start, shared.end - shared.start);
            self.files[&number].read_into(
                name,
                shared.start - start..shared.end - start,
                &part?,
            )?;
        }
        Ok(())
    }
}

//! The index of a sharded checkpoint, which says what rank's file has which elements.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

pub const INDEX: &str = "shards.json";

#[derive(Serialize, Deserialize)]
pub struct ShardIndex {
    pub ranks: usize,
    pub weights: Places,
    pub optimizer: Places,
}

/// The keys are the tensors' names.
pub type Places = BTreeMap<String, Place>;

/// A place says where the elements of one tensor are.
#[derive(Serialize, Deserialize)]
pub struct Place {
    pub shape: Vec<i64>,
    /// Each run is a file's number and a count of elements. In this order they make the flattened
    /// tensor.
    pub runs: Vec<(usize, i64)>,
}

impl Place {
    /// Returns whether the runs have as many elements as the shape.
    pub fn is_whole(&self) -> bool {
        let add = |sum: i64, run: &(usize, i64)| sum.checked_add(run.1).filter(|_| run.1 >= 0);
        let multiply = |all: i64, &size: &i64| all.checked_mul(size).filter(|_| size >= 0);
        let elements = self.shape.iter().try_fold(1, multiply);
        elements.is_some() && elements == self.runs.iter().try_fold(0, add)
    }

    /// Lists the runs that have some of these elements. Each comes as its file's number, the position
    /// in the tensor at which it starts, and those of the elements that it has.
    pub fn overlaps(&self, elements: Range<i64>) -> impl Iterator<Item = (usize, i64, Range<i64>)> {
        let all = self.runs.iter().scan(0, move |end, &(file, length)| {
            let start = std::mem::replace(end, *end + length);
            Some((file, start, start.max(elements.start)..elements.end.min(*end)))
        });
        all.filter(|(.., shared)| !shared.is_empty())
    }
}

/// Names one rank's shard of a tensor file, as in `weights-00002-of-00004.safetensors`.
pub fn shard_name(whole: &str, rank: usize, ranks: usize) -> String {
    whole.replace('.', &format!("-{rank:05}-of-{ranks:05}."))
}

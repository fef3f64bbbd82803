//! Datasets and runs in buckets, against a server on loopback. `make test-storage` runs these.

mod cloud;
mod diffusion;
mod faults;
mod runs;

use std::fs;

use serde_json::Value;

use crate::support::Scratch;
use crate::trainer::checkpoints;

/// The tiny config's two sets, from the bucket's `clips`.
const DATA: &str = "--set data_loader.training.data_dir=BUCKET/clips \
    --set data_loader.inference.data_dir=BUCKET/clips";

/// Both folders' `run` have the same checkpoints to the bit, and the same log but for its timings.
fn assert_same_run(actual: &Scratch, expected: &Scratch) {
    let names = checkpoints(expected, "run");
    assert_eq!(checkpoints(actual, "run"), names);
    for name in names {
        for file in ["weights", "optimizer"] {
            let file = format!("run/checkpoints/{name}/{file}.safetensors");
            let read = |scratch: &Scratch| fs::read(scratch.path(&file)).unwrap();
            assert!(read(actual) == read(expected), "{file} differs");
        }
    }
    assert_eq!(log(actual), log(expected));
}

fn log(scratch: &Scratch) -> Vec<Value> {
    let mut lines = scratch.lines("run/metrics.jsonl", "update");
    for line in &mut lines {
        line.as_object_mut().unwrap().shift_remove("samples_per_second");
    }
    lines
}

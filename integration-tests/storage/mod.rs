//! Tests datasets and runs in buckets, against a server on loopback. `make test-storage` runs these.

mod cloud;
mod diffusion;
mod faults;
mod runs;
mod shards;

use crate::shards::tensor_bytes;
use crate::support::Scratch;
use crate::trainer::checkpoints;

/// These options read the tiny config's two sets from the bucket's `clips`.
const DATA: &str = "--set data_loader.training.data_dir=BUCKET/clips \
    --set data_loader.inference.data_dir=BUCKET/clips";

/// Asserts that both folders' `run` have the same checkpoints to the bit, and the same log but for
/// its timings.
fn assert_same_run(actual: &Scratch, expected: &Scratch) {
    let names = checkpoints(expected, "run");
    assert_eq!(checkpoints(actual, "run"), names);
    for name in names {
        for file in ["weights", "optimizer"] {
            let read = |run: &Scratch| tensor_bytes(&run.path("run/checkpoints").join(&name), file);
            assert!(read(actual) == read(expected), "the {file} of {name} differ");
        }
    }
    assert_eq!(actual.log("run"), expected.log("run"));
}

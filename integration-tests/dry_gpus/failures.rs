//! Tests a GPU that runs out of memory, and a graph that replays wrongly or is refused.

use super::{GRAPHS, Machine, by_torch};
use crate::support::Finished;

/// A video block is estimated to need about 200 MiB, and takes more than 250.
const LARGE_CLIPS: &str = "TINY --set arch.args.video_params.img_size=128 \
    --set arch.args.video_params.embed_dim=192 --set data_loader.training.batch_size=14 \
    --set data_loader.inference=null --set trainer.monitor=off";

/// cuBLAS takes some of each GPU first.
#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn a_gpu_that_is_too_small_is_refused_or_runs_out_of_memory_with_one_error() {
    for (mebibytes, expected, cause) in [(200, 2, "alone needs"), (256, 1, "out of memory")] {
        let machine = Machine::new(2).with("DRY_GPU_MIB", mebibytes);
        let (Finished { status, stdout, stderr }, _) =
            machine.run(&format!("train {LARGE_CLIPS} --out run"));
        assert_eq!((status, stdout.as_str()), (Some(expected), ""), "{stderr}");
        let errors: Vec<_> = stderr.lines().filter(|line| line.starts_with("error: ")).collect();
        let [error] = errors[..] else { panic!("{stderr}") };
        assert!(error.contains("vid_blocks[0]") && error.contains(cause), "{stderr}");
        assert!(!stderr.contains("panicked") && !stderr.contains("frame #"), "{stderr}");
        assert!(error.ends_with("Make the layer or the micro-batch smaller"), "{stderr}");
    }
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn running_out_of_memory_at_the_start_is_one_line_and_blames_no_operation() {
    // On 2.16 cuBLAS keeps no workspace, so the larger cards get as far as a plan.
    for mebibytes in by_torch([50, 80, 100], [10, 20, 30]) {
        let machine = Machine::new(2).with("DRY_GPU_MIB", mebibytes);
        let (Finished { status, stderr, .. }, _) =
            machine.run(&format!("train TINY {GRAPHS} --out run"));
        assert!(matches!(status, Some(1 | 2)) && stderr.contains("out of memory"), "{stderr}");
        assert!(!stderr.contains("frame #") && !stderr.contains("disagrees"), "{stderr}");
    }
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn a_layer_whose_first_replay_differs_or_whose_capture_is_refused_runs_plainly_and_one_line_says_so()
 {
    let bench = |machine: Machine| {
        let outcome = machine.succeeds(&format!("bench TINY {GRAPHS} --updates 2"));
        let warnings = outcome.stderr.lines().filter(|line| line.contains("without a CUDA graph"));
        let replayed = outcome.json["replayed_passes"].as_u64().unwrap();
        (replayed, Vec::from_iter(warnings.map(String::from)))
    };
    let (all, warnings) = bench(Machine::new(1));
    assert!(warnings.is_empty(), "{warnings:?}");
    // The first layer has dropout, which fails if a refused capture keeps hold of the generator.
    for (planted, number, reason) in [
        ("DRY_GPU_WRONG_REPLAY", 1, "first replay differs"),
        ("DRY_GPU_REFUSED_CAPTURE", 1, "CUDA error"),
        ("DRY_GPU_REFUSED_CAPTURE", 3, "CUDA error"),
    ] {
        let (fewer, warnings) = bench(Machine::new(1).with(planted, number));
        assert!(warnings.len() == 1 && warnings[0].contains(reason), "{warnings:?}");
        assert!(0 < fewer && fewer < all, "{fewer} of {all}");
    }
}

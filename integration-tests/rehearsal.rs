//! Runs the code that a GPU takes, with the CPU's numbers: libtorch's kernels, padded text, joined
//! products, and a stand-in for CUDA graphs.

use std::process::Command;

use crate::image_text::{CLIP, SIGLIP};
use crate::support::{BATON, Finished, Scratch, repository};

const SWITCH: (&str, &str) = ("BATON_REHEARSE_GPU", "1");

#[test]
fn every_model_gives_its_expected_numbers() {
    let modules = ["golden::", "bert::numbers::", "gnmt::model::", "diffusion::oracle::"];
    let mut tests = Command::new(std::env::current_exe().unwrap());
    let Finished { status, stdout, stderr } =
        tests.args(modules).envs([SWITCH]).output().unwrap().into();
    assert_eq!(status, Some(0), "{stdout}\n{stderr}");
    assert!(modules.iter().all(|module| stdout.contains(&format!("test {module}"))), "{stdout}");
}

/// Trains without graphs on one device, and then with them in two legs under other splits. It returns
/// the warnings of those legs.
fn assert_replay_and_splits_give_the_same_bits(config: &str) -> String {
    let scratch = Scratch::new();
    scratch.link("configs", &repository("configs"));
    let mut warnings = String::new();
    let mut train = |more: &str| {
        let mut baton = Command::new(BATON);
        baton.envs([SWITCH]);
        let command = format!("train {config} --threads 1 {more} --json");
        let end = scratch.run_with(baton, &command).succeeded(&command);
        let lines = end.stderr.split_inclusive('\n');
        warnings.extend(lines.filter(|line| line.contains("CUDA graph")));
        end.json()
    };
    let whole = train("--set pipeline.num_devices=1 --out whole --max-updates 8");
    let legs = "--set pipeline.cuda_graphs=true --out legs --resume";
    let first = train(&format!(
        "{legs} --set pipeline.num_devices=3 --set pipeline.recompute=always --max-updates 3"
    ));
    let last = train(&format!("{legs} --set pipeline.num_devices=2 --devices 2 --max-updates 8"));
    assert_eq!(whole["replayed_passes"], 0);
    assert!([&first, &last].iter().all(|leg| leg["replayed_passes"].as_u64() > Some(0)));
    assert!(scratch.export("whole") == scratch.export("legs"), "the weights differ");
    assert_eq!((&whole["loss"], &whole["metrics"]), (&last["loss"], &last["metrics"]));
    warnings
}

#[test]
fn frozen_in_time_gives_the_same_bits_with_graphs_and_under_other_splits() {
    let half = "--set arch.precision=16.16 --set pipeline.force_precision=true \
        --set optimizer.args.loss_scaling=dynamic --set loss.args.negatives=micro_batch";
    let matches = format!("{CLIP} --set loss.args.same_captions_match=true");
    for settings in ["", half, SIGLIP, &matches] {
        let config = format!("TINY --set pipeline.pipelined_layers=null {settings}");
        assert_eq!(assert_replay_and_splits_give_the_same_bits(&config), "");
    }
}

#[test]
fn bert_and_diffusion_give_the_same_bits_with_graphs_and_under_other_splits() {
    for config in [
        "configs/bert-tiny.json --set bert_model_config.hidden_dropout_prob=0.1 \
         --set bert_model_config.attention_probs_dropout_prob=0.1",
        "configs/diffusion-tiny.json --model diffusion_auto_encoder",
        "configs/diffusion-tiny.json --model transformer_ardm",
    ] {
        assert_eq!(assert_replay_and_splits_give_the_same_bits(config), "");
    }
}

#[test]
fn gnmt_gives_the_same_bits_and_says_which_layers_run_plainly() {
    let warnings = assert_replay_and_splits_give_the_same_bits("configs/gnmt-tiny.json");
    assert!(warnings.contains("it reads a field on the host") && !warnings.contains("differs"));
}

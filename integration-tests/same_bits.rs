//! The split changes speed and memory, never the result. The tiny config has dropout and clipping.

use crate::image_text::{BERT, CLIP, SIGLIP};
use crate::support::Scratch;

const TWENTY_UPDATES: &str =
    "train TINY --threads 1 --set trainer.epochs=5 --set trainer.save_period=5";

const PLACEMENTS: [&str; 5] = [
    "",
    "--set pipeline.pipelined_layers=null",
    "--set pipeline.pipelined_layers.vid_blocks=[3,0,2] --set pipeline.pipelined_layers.vid_proj=1",
    "--set pipeline.pipelined_layers.vid_blocks=[1,1,0] --set pipeline.pipelined_layers.txt_transformer=[3,2]",
    "--set pipeline.num_devices=8 --set pipeline.pipelined_layers.vid_blocks=[4,5,6] \
     --set pipeline.pipelined_layers.vid_proj=7",
];

/// Returns the options of one split. The lists' lengths differ, so that their entries meet in many ways.
fn split(index: usize) -> String {
    let pick = |options: &[&'static str]| options[index % options.len()];
    format!(
        "{} --schedule {} --devices {} --set pipeline.training.batches_per_step={} \
         --set data_loader.training.num_workers={} --set pipeline.recompute={}",
        pick(&PLACEMENTS),
        pick(&["auto", "gpipe", "1f1b", "zero-bubble"]),
        pick(&["1", "2", "4"]),
        pick(&["1", "2", "3", "8", "3", "1", "2"]),
        pick(&["0", "1", "2", "2", "1", "0", "3", "1"]),
        pick(&["auto", "always", "never", "always", "auto", "always", "never"]),
    )
}

fn assert_all_splits_agree(settings: &str, splits: std::ops::Range<usize>) {
    let scratch = Scratch::new();
    let train = |index: usize, more: &str| {
        let summary = scratch
            .json(&format!("{TWENTY_UPDATES} {settings} {} --out {index} {more}", split(index)));
        assert_eq!(summary["updates"], 20);
        (scratch.export(&index.to_string()), summary["loss"].clone(), summary["metrics"].clone())
    };
    let first = train(splits.start, "");
    let updates = scratch.updates(&splits.start.to_string());
    let has_clipped = updates.iter().any(|line| line["grad_norm"].as_f64() > Some(0.5));
    assert!(has_clipped, "nothing was clipped");
    for index in splits.clone().skip(1) {
        assert!(train(index, "") == first, "{} gives other bits", split(index));
    }
    let no_dropout =
        "--set arch.args.text_params.dropout=0 --set arch.args.text_params.attention_dropout=0";
    assert!(train(splits.end, no_dropout).0 != first.0, "dropout does nothing");
}

#[test]
fn whole_batch_negatives_give_the_same_bits_under_every_split() {
    assert_all_splits_agree("", 0..24);
}

#[test]
fn micro_batch_negatives_give_the_same_bits_under_every_split() {
    assert_all_splits_agree("--set loss.args.negatives=micro_batch", 24..36);
}

#[test]
fn half_precision_with_a_moving_loss_scale_gives_the_same_bits_under_every_split() {
    let half = "--set arch.precision=16.16 --set pipeline.force_precision=true --set optimizer.args.loss_scaling=dynamic";
    assert_all_splits_agree(half, 36..40);
}

#[test]
fn siglip_clip_and_bert_give_the_same_bits_under_every_split() {
    assert_all_splits_agree(&format!("{SIGLIP} --set loss.args.same_captions_match=true"), 40..46);
    assert_all_splits_agree(&format!("{CLIP} --set loss.args.negatives=micro_batch"), 46..50);
    assert_all_splits_agree(BERT, 50..52);
}

#[test]
fn a_run_resumed_under_other_splits_equals_an_unbroken_one() {
    let scratch = Scratch::new();
    let schedule = r#"--set lr_scheduler={"type":"ExponentialLR","args":{"gamma":0.8}} --set trainer.init_val=true"#;
    scratch.json(&format!("{TWENTY_UPDATES} {schedule} --out unbroken"));
    // The stops lie before any update, within an epoch, at an epoch's end, and where nothing is left
    // to do.
    for (index, stop) in [0, 3, 8, 13, 20, 99].into_iter().enumerate() {
        let command = format!(
            "{TWENTY_UPDATES} {schedule} {} --out resumed --resume --max-updates {stop}",
            split(index)
        );
        assert_eq!(scratch.json(&command)["updates"], stop.min(20));
    }
    assert!(scratch.export("resumed") == scratch.export("unbroken"));
    assert!(scratch.export("resumed --best") == scratch.export("unbroken --best"));
    assert_eq!(scratch.log("resumed"), scratch.log("unbroken"));
}

#[test]
fn another_seed_gives_another_result() {
    let scratch = Scratch::new();
    let [first, second] = [0, 1].map(|seed| {
        scratch.json(&format!("train TINY --max-updates 0 --set seed={seed} --out {seed}"));
        scratch.export(&seed.to_string())
    });
    assert!(first != second);
}

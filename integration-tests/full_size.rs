//! Runs that take minutes each. They download DistilBERT and ViT, and need about 16 GiB of memory.

use crate::published::{TARGET, lay_out_datasets};
use crate::support::{Scratch, column, repository, sample};

#[test]
#[ignore = "full size"]
fn the_target_config_validates_and_trains_with_only_its_paths_replaced() {
    let scratch = Scratch::new();
    lay_out_datasets(&scratch, 420);
    let finished = scratch.run(&format!(
        "train {TARGET} --max-updates 2 --out run --set arch.args.load_checkpoint= \
         --set data_loader.training.data_dir=WebVid --set data_loader.inference.data_dir=MSRVTT"
    ));
    println!("{}{}", finished.stderr, finished.stdout);
    assert_eq!(finished.status, Some(0));
    // The published 182,581,760, and the learned temperature.
    assert!(finished.stderr.contains("182,581,761 parameters"));
    let updates = scratch.lines("run/metrics.jsonl", "loss");
    assert_eq!(column(&updates, "/samples"), [210.0; 2]);
    let losses = column(&updates, "/loss");
    assert!(losses[1] < losses[0], "{losses:?}");
    assert_eq!(column(&scratch.lines("run/metrics.jsonl", "metrics"), "/items"), [33.0; 2]);
}

#[test]
#[ignore = "full size"]
fn from_pretrained_weights_the_full_model_learns_real_clips() {
    let scratch = Scratch::new();
    scratch.link("clips", &sample("clips"));
    scratch.link("finetune.json", &repository("configs/finetune.json"));
    let loaders = ["training", "inference"].map(|loader| {
        format!("--set data_loader.{loader}.data_dir=clips --set data_loader.{loader}.manifest=clips.csv")
    });
    let every_33_clips =
        "--set trainer.epochs=30 --set trainer.save_period=30 --set trainer.monitor=off";
    scratch.json(&format!("train finetune.json --out run {every_33_clips} {}", loaders.join(" ")));

    let losses = column(&scratch.lines("run/metrics.jsonl", "loss"), "/loss");
    let recalls = column(&scratch.lines("run/metrics.jsonl", "metrics"), "/metrics/t2v_metrics/R1");
    println!("loss {losses:.3?}\nR1 {recalls:.1?}");
    assert_eq!(losses.len(), 30);
    assert!(losses[29] < losses[0] / 2.0 && recalls[30] > recalls[0] + 30.0);
}

#[test]
#[ignore = "full size"]
fn the_demo_learns_shape_colour_and_motion() {
    let summary = Scratch::new().json("demo");
    // Without motion, four captions fit each clip equally well, and R1 stays near 25.
    assert!(summary["metrics"]["t2v_metrics"]["R1"].as_f64().unwrap() >= 50.0, "{summary}");
}

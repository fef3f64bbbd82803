//! These runs take minutes each. They download DistilBERT and ViT, and need about 16 GiB of memory.

#[path = "own_trainer.rs"]
mod own_trainer;

use crate::memory::check_devices;
use crate::published::{TARGET, lay_out_datasets};
use crate::support::{Scratch, column, repository, sample};

#[test]
#[ignore = "full size"]
fn the_target_config_validates_and_trains_with_only_its_paths_replaced() {
    let scratch = Scratch::new();
    lay_out_datasets(&scratch, 420);
    let (summary, bytes) = scratch.json_and_memory(&format!(
        "train {TARGET} --max-updates 2 --out run --set arch.args.load_checkpoint= \
         --set data_loader.training.data_dir=WebVid --set data_loader.inference.data_dir=MSRVTT"
    ));
    println!("{summary}\n{} MiB", bytes >> 20);
    check_devices(&summary);
    assert!(bytes < 10 << 30);
    // The model has the published 182,581,760 parameters, and the learned temperature.
    let checkpoint = summary["checkpoint"].as_str().unwrap();
    let shapes = scratch.tensors(&format!("{checkpoint}/weights.safetensors")).shapes();
    let parameters = shapes.values().map(|shape| shape.iter().product::<i64>()).sum::<i64>();
    assert_eq!(parameters, 182_581_761);
    let updates = scratch.updates("run");
    assert_eq!(column(&updates, "/samples"), [210.0; 2]);
    let losses = column(&updates, "/loss");
    assert!(losses[1] < losses[0], "{losses:?}");
    assert_eq!(column(&scratch.validations("run"), "/items"), [33.0; 2]);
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

    let losses = column(&scratch.updates("run"), "/loss");
    let recalls = column(&scratch.validations("run"), "/metrics/t2v_metrics/R1");
    println!("loss {losses:.3?}\nR1 {recalls:.1?}");
    assert_eq!(losses.len(), 30);
    assert!(losses[29] < losses[0] / 2.0 && recalls[30] > recalls[0] + 30.0);
}

#[test]
#[ignore = "full size"]
fn the_demo_learns_shape_colour_and_motion() {
    let scratch = Scratch::new();
    let summary = scratch.json("demo");
    // Without motion, four captions fit each clip equally well, and R1 stays near 25.
    assert!(summary["metrics"]["t2v_metrics"]["R1"].as_f64().unwrap() >= 50.0, "{summary}");
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", summary["search"].as_str().unwrap()]).current_dir(scratch.path(""));
    let found = String::from_utf8(shell.output().unwrap().stdout).unwrap();
    assert!(found.lines().next().unwrap().ends_with("/a-red-square-moves-left-0.mp4"), "{found}");
}

#[test]
#[ignore = "full size"]
fn under_three_budgets_the_full_model_takes_less_memory_and_gives_the_same_bits() {
    let scratch = Scratch::new();
    scratch.link("webvid.json", &repository("configs/webvid-2f.json"));
    // With one long caption and one clip, every micro-batch has the largest shapes.
    scratch.link("clip.mp4", &sample("clips/mdn/flower.mp4"));
    let rows = (0..56).map(|row| {
        scratch.link(&format!("{row}.mp4"), &scratch.path("clip.mp4"));
        format!("{row}.mp4,{}\n", format!("flower {row} ").repeat(40))
    });
    scratch.write("clips.csv", format!("path,caption\n{}", rows.collect::<String>()));
    let one_update = "train webvid.json --max-updates 1 --set data_loader.inference=null \
        --set data_loader.training.dataset_name=Manifest --set data_loader.training.data_dir=. \
        --set data_loader.training.manifest=clips.csv --set pipeline.training.gradientAccumulation=4 \
        --set optimizer.args.loss_scaling=1 --set arch.args.load_checkpoint=";
    let [roomy, middling, tight] = ["2GiB", "1000MiB", "700MiB"].map(|memory| {
        let (summary, bytes) = scratch
            .json_and_memory(&format!("{one_update} --device-memory {memory} --out {memory}"));
        let closeness = check_devices(&summary);
        println!(
            "{memory}: {} MiB, {} samples/s, peak over prediction {closeness:.3?}",
            bytes >> 20,
            summary["samples_per_second"]
        );
        assert!(closeness.iter().all(|&share| share >= 0.9));
        (bytes, scratch.export(memory))
    });
    assert!(roomy.0 > middling.0 && middling.0 > tight.0);
    assert!(roomy.1 == middling.1 && roomy.1 == tight.1);
}

#[test]
#[ignore = "full size"]
fn whole_batch_negatives_over_32768_pairs_stay_under_two_gibibytes() {
    let (summary, bytes) = Scratch::new().json_and_memory(
        "bench TINY --updates 1 --device-memory 256MiB --set data_loader.training.batch_size=256 \
         --set pipeline.training.gradientAccumulation=128",
    );
    println!("{summary}\n{} MiB", bytes >> 20);
    check_devices(&summary);
    assert!(bytes < 2 << 30);
}

//! Tests `tune`.

use std::fs;

use serde_json::json;

use crate::cards::{OPEN, scratch_with_configs};
use crate::memory::check_devices;
use crate::support::{Scratch, column, fixture};

const LOPSIDED: &str = "--set pipeline.num_devices=2 --set pipeline.pipelined_layers.txt_transformer=0 \
    --set pipeline.pipelined_layers.txt_proj=1 --set pipeline.pipelined_layers.vid_patch_embed=0 \
    --set pipeline.pipelined_layers.vid_blocks=0 --set pipeline.pipelined_layers.vid_proj=0";

/// This is the published batch and precision.
const PUBLISHED: &str = "configs/bench-base.json --set arch.precision=16.16 \
    --set data_loader.training.batch_size=14 --set pipeline.training.gradientAccumulation=15";

#[test]
fn tuning_writes_a_faster_config_that_trains_to_the_same_bits() {
    let scratch = Scratch::new();
    let original = format!(
        "TINY {LOPSIDED} --set loss.args.negatives=micro_batch --set pipeline.training.gradientAccumulation=8"
    );
    let tuned = scratch.json(&format!(
        "tune {original} --devices 2 --device-memory 16MiB --same-bits --out tuned.json"
    ));
    assert!(tuned["speed_up"].as_f64().unwrap() > 1.0 && tuned["same_bits"] == true, "{tuned}");
    let plan = scratch.json("plan tuned.json --devices 2");
    assert_eq!(plan["update_seconds"], tuned["after"]["update_seconds"]);

    let config = scratch.document("tuned.json");
    assert_eq!(config["data_loader"]["training"]["batch_size"], 4);
    assert_eq!(config["pipeline"]["device_memory"], "16MiB");
    check_devices(&scratch.json("train tuned.json --out tuned --devices 2"));
    scratch.json(&format!("train {original} --out original"));
    assert!(scratch.export("tuned") == scratch.export("original"));
}

#[test]
fn a_tuned_config_leaves_its_memory_free_for_a_larger_batch() {
    let scratch = Scratch::new();
    let held_back =
        "--set pipeline.available_memory_proportion.3=0.05 --set pipeline.recompute=always";
    scratch.json(&format!(
        "tune TINY {held_back} --devices 2 --device-memory 16MiB --same-bits --out tuned.json"
    ));
    let larger =
        scratch.json("plan tuned.json --devices 2 --set data_loader.training.batch_size=12");
    assert_eq!(larger["recomputed_share"], 0.0);
}

#[test]
fn tuning_keeps_the_dialect_and_the_batch_and_can_measure() {
    let scratch = Scratch::new();
    let published = fs::read_to_string(fixture("tiny.json")).unwrap();
    let for_ipus =
        published.replace("\"pipeline\"", "\"IPU_options\"").replace("num_devices", "num_IPUs");
    scratch.write("ipu.json", for_ipus);
    scratch.json("tune ipu.json --devices 2 --replicas 1 --device-memory 16MiB --out roomy.json");
    let config = scratch.document("roomy.json");
    assert_eq!(config["IPU_options"]["available_memory_proportion"]["IPU1"], 1.0);
    assert!(config["IPU_options"]["num_IPUs"].is_number() && config["pipeline"].is_null());

    // Micro-batches of twelve do not fit, so it has to find smaller ones.
    let one_large =
        "--set data_loader.training.batch_size=12 --set pipeline.training.gradientAccumulation=1";
    let tuned = scratch.json(&format!(
        "tune ipu.json {one_large} --devices 2 --device-memory 900KiB --measure --out tuned.json"
    ));
    assert!(tuned["before"].is_null(), "{tuned}");
    assert!(tuned["measured_update_seconds"].as_f64().unwrap() > 0.0, "{tuned}");

    let config = scratch.document("tuned.json");
    let (block, rows) =
        (&config["IPU_options"], config["data_loader"]["training"]["batch_size"].as_u64().unwrap());
    assert!(rows < 12 && rows * block["training"]["gradientAccumulation"].as_u64().unwrap() == 12);
    let too_small = "tune ipu.json --devices 2 --device-memory 100KiB --out none.json";
    scratch.fails(too_small, 2, &["no placement", "--device-memory"]);
}

#[test]
fn tuning_keeps_a_split_that_it_cannot_beat() {
    let scratch = Scratch::new();
    scratch.json("tune TINY --same-bits --devices 1 --device-memory 900KiB --out tuned.json");
    assert_eq!(scratch.document("tuned.json")["pipeline"]["num_devices"], 4);
}

#[test]
fn a_model_that_fits_one_card_gets_replicas_and_the_same_file_twice() {
    let scratch = scratch_with_configs();
    let tune = format!("tune {PUBLISHED} --gpu a100-80gb --devices 4 --out tuned.json");
    let (first, written) = (scratch.succeeds(&tune), scratch.read("tuned.json"));
    for words in ["The choice is 4 replicas with no pipeline", "fits one card", "estimated"] {
        assert!(first.stdout.contains(words), "{}", first.stdout);
    }
    first.assert_says("4 replicas in place of 1, which changes rounding; and micro-batches of 56");

    let second = scratch.json(&tune);
    assert!(scratch.read("tuned.json") == written);
    let plan = scratch.json("plan tuned.json --gpu a100-80gb --devices 4");
    assert_eq!([&plan["replicas"], &plan["micro_batch"]], [4, 56]);
    assert_eq!(plan["update_seconds"], second["after"]["update_seconds"]);
    let [speed, seconds] =
        ["samples_per_second", "update_seconds"].map(|key| plan[key].as_f64().unwrap());
    assert_eq!((speed * seconds).round(), 210.0);
    let candidates = second["candidates"].as_array().unwrap();
    assert!(candidates.len() >= 5 && candidates.iter().any(|it| it["same_bits"] == true));
}

#[test]
fn on_eight_cards_of_24_gb_the_choice_is_no_slower_than_replicas_alone_and_all_get_work() {
    let (scratch, cards) = (scratch_with_configs(), "--gpu l4 --devices 8");
    let after =
        scratch.json(&format!("tune {PUBLISHED} {cards} --out tuned.json"))["after"].clone();
    let replicas = scratch.json(&format!("plan {PUBLISHED} {OPEN} {cards} --replicas 8"));
    assert!(after["update_seconds"].as_f64() <= replicas["update_seconds"].as_f64());
    assert!(
        after["physical_devices"].as_array().unwrap().len() == 8
            && after["idle_share"].as_f64() < Some(0.3)
    );
    scratch
        .succeeds(&format!("budget {PUBLISHED} {cards} --samples 1e6"))
        .assert_says("only 2 of the 8 cards");
}

/// Dropout is off, since its masks depend on the cut.
#[test]
fn every_cut_of_a_batch_has_the_same_loss() {
    let scratch = Scratch::new();
    let batch = "--set pipeline.training.gradientAccumulation=5 --set data_loader.training.batch_size=2 \
        --set arch.args.text_params.dropout=0 --set arch.args.text_params.attention_dropout=0";
    for negatives in ["micro_batch", "batch"] {
        let losses = |name: &str, options: &str| {
            let run = format!("{negatives}-{name}");
            let loss = format!("--set loss.args.negatives={negatives}");
            scratch
                .json(&format!("train TINY {batch} {loss} {options} --max-updates 6 --out {run}"));
            column(&scratch.updates(&run), "/loss")
        };
        let expected = losses("whole", "");
        for (rows, ranks) in [(4, "--processes 2 --replicas 2"), (3, ""), (64, "")] {
            let found = losses(
                &rows.to_string(),
                &format!("--set data_loader.training.micro_batch_size={rows} {ranks}"),
            );
            let is_close = found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4 * b);
            assert!(found.len() == 6 && is_close, "{rows}: {found:?} {expected:?}");
        }
    }
}

#[test]
fn every_model_is_tuned_for_the_same_batch() {
    let scratch = scratch_with_configs();
    let configs = [
        ("bert", "configs/bert-tiny.json", 32.0),
        ("gnmt", "configs/gnmt-tiny.json", 64.0),
        ("diffusion", "configs/diffusion-tiny.json --model transformer_ardm", 16.0),
    ];
    for (name, config, samples) in configs {
        let tuned = scratch.json(&format!("tune {config} --gpu l4 --out {name}.json"));
        let plan = scratch.json(&format!("plan {name}.json --gpu l4"));
        let batch = |plan: &serde_json::Value| {
            let figures =
                ["samples_per_second", "update_seconds"].map(|key| plan[key].as_f64().unwrap());
            (figures[0] * figures[1]).round()
        };
        assert!(batch(&plan) == batch(&tuned["before"]) && batch(&plan) == samples);
        // A card waits for the host with so small a model, so larger micro-batches win.
        assert!(plan["micro_batch"].as_u64() > tuned["before"]["micro_batch"].as_u64(), "{name}");
        assert_eq!(plan["update_seconds"], tuned["after"]["update_seconds"]);
    }
}

#[test]
fn the_largest_batch_fits_and_a_tenth_more_does_not() {
    let scratch = Scratch::new();
    let card = "--gpu l4 --gpu-memory 850MiB";
    let tune = scratch
        .succeeds(&format!("tune TINY {OPEN} {card} --largest-batch --out large.json --json"));
    tune.assert_says("in place of 12, which changes the loss");
    let rows = tune.json()["after"]["micro_batch"].as_u64().unwrap();
    assert!(
        rows > 8
            && scratch.document("large.json")["pipeline"]["training"]["gradientAccumulation"] == 3
    );
    assert_eq!(scratch.json(&format!("plan large.json {card}"))["micro_batch"], json!(rows));
    let more = format!("--set data_loader.training.batch_size={}", rows + rows.div_ceil(10));
    scratch.fails(&format!("plan large.json {card} {more}"), 2, &["GPU 0 needs"]);
}

#[test]
fn the_configs_replicas_serve_unless_the_command_gives_others() {
    let scratch = Scratch::new();
    let two = "TINY --set pipeline.replicas=2";
    scratch
        .succeeds(&format!("train {two} --out keyed --max-updates 2"))
        .assert_says("as 2 replicas");
    scratch.json("train TINY --replicas 2 --out flagged --max-updates 2");
    assert!(scratch.export("keyed") == scratch.export("flagged"));
    scratch.json("eval keyed --devices 1");
    assert_eq!(scratch.json(&format!("plan {two} --replicas 1 --devices 3"))["replicas"], 1);
    scratch.fails(&format!("plan {two} --devices 3"), 2, &["`pipeline.replicas`"]);
    let tuned = scratch.succeeds(&format!("tune {two} --gpu l4 --devices 1 --out one.json --json"));
    tuned.assert_says("1 replica in place of 2");
    assert_eq!(tuned.json()["same_bits"], false);
}

//! Holds what is planned without a card against what dry GPUs take.

use super::{MODELS, Machine, Outcome};
use crate::cards::OPEN;
use crate::memory::check_devices;
use crate::shards::bert_of;
use crate::support::column;

/// cuBLAS and the first segments of the allocator take about this much, even for a tiny model.
const LEAST_RESERVED: f64 = (100 << 20) as f64;
/// The planner leaves the rest of a card to the allocator's cache.
const USABLE_SHARE: f64 = 0.8;

/// `bench` runs the largest shapes of the first phase, so the configs must have no other work. The
/// placement and the schedule are fixed, since timings would change them.
fn compare(machine: &Machine, config: &str) {
    let tune = format!(
        "tune {config} --gpu h100 --devices 2 --schedule 1f1b --same-bits --out tuned.json"
    );
    machine.scratch.write("tuned.json", "");
    machine.scratch.json(&tune);
    let plan = machine.scratch.json("plan tuned.json --gpu h100 --devices 2");
    let Outcome { json, counts, .. } = machine.succeeds("bench tuned.json --updates 1");
    for card in plan["physical_devices"].as_array().unwrap() {
        let mut here = json["devices"].as_array().unwrap().clone();
        here.retain(|device| device["physical"] == card["index"]);
        let [total, temporary] =
            ["total_bytes", "temporary_bytes"].map(|key| card[key].as_f64().unwrap());
        let peak = column(&here, "/peak_bytes").iter().sum::<f64>();
        let reserved = counts.of(&format!("peak_reserved_bytes_{}", card["index"])) as f64;
        println!(
            "{config}\n  temporary: {:.3} of the peak; total: {:.3} of what was reserved",
            temporary / peak,
            total / reserved
        );
        assert!((1.0..=1.25).contains(&(temporary / peak)), "{temporary} for {peak}");
        assert!(total <= 1.25 * reserved && reserved <= total / USABLE_SHARE + LEAST_RESERVED);
    }
}

const NO_VALIDATION: &str = "--set data_loader.inference=null --set trainer.monitor=off";

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn every_models_memory_is_estimated_a_little_above_what_it_takes() {
    let options = [
        &format!("{NO_VALIDATION} --set arch.precision=bf16"),
        "--set validation=null --set trainer.init_val=false --set mixed_seq_training.48=null --set data.mixed_seq_datasets.48=null",
        "--set eval_params=null --set train_params.data_layer_params.shortest=12",
        "",
        "",
    ];
    let machine = Machine::new(2);
    for ((_, config), options) in MODELS.iter().zip(options) {
        compare(&machine, &format!("{config} {options}"));
    }
}

#[test]
#[ignore = "full size"]
fn full_size_models_are_estimated_as_closely() {
    let machine = Machine::new(2);
    for config in [
        "configs/bench-base.json --set arch.precision=bf16 --set data_loader.training.batch_size=14",
        "configs/bench-base.json --set arch.precision=16.16 --set arch.args.video_params.patch_size=16",
        "configs/bert-large.json --set bert_token_file=synthetic --set validation=null --set mixed_seq_training.128=null \
         --set data.mixed_seq_datasets.128=null --set deepspeed.train_batch_size=64",
        "configs/gnmt.json --set eval_params=null",
        "configs/diffusion.json --model diffusion_auto_encoder",
        "configs/diffusion.json --model transformer_ardm",
    ] {
        compare(&machine, config);
    }
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn a_bert_too_large_for_one_card_gets_a_pipeline_that_runs_on_such_cards() {
    let machine = Machine::new(4).with_nccl().with("DRY_GPU_MIB", 2 << 10);
    let tune = format!(
        "tune configs/bert-tiny.json {} {OPEN} --gpu h100 --gpu-memory 2GiB --devices 4 --out tuned.json",
        bert_of(512, 32)
    );
    let tuned = machine.scratch.json(&tune);
    assert!(tuned["fits_one_device"] == false && tuned["after"]["replicas"] != 4, "{tuned}");
    for ranks in ["", "--processes 4"] {
        check_devices(&machine.succeeds(&format!("bench tuned.json --updates 1 {ranks}")).json);
    }
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn costs_from_one_gpu_plan_for_many_on_a_machine_without_any() {
    let (machine, config) =
        (Machine::new(1).with("DRY_GPU_MIB", 4096), "TINY --set arch.precision=bf16");
    let saved = machine.succeeds(&format!("plan {config} --save-costs costs.json")).json;
    let plan = machine.scratch.json(&format!("plan {config} --costs costs.json"));
    assert!(
        plan["physical_devices"] == saved["physical_devices"]
            && plan["update_seconds"] == saved["update_seconds"]
    );
    let text =
        machine.scratch.succeeds(&format!("plan {config} --costs costs.json --devices 4")).stdout;
    assert!(text.contains("run by 4 GPUs") && text.contains("measured on a GPU"), "{text}");
}

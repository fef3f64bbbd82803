//! Tests plans for cards that are not here, and the limit of each physical device.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use serde_json::Value;

use crate::support::{Scratch, column, repository};

/// These leave the placement to Baton.
pub const OPEN: &str = "--set pipeline.pipelined_layers=null --set pipeline.num_devices=null";

/// Its activations outweigh the 32 MiB that torch 2.16 takes on each device for a matrix product.
const LARGE_BATCH: &str = "TINY --set data_loader.training.batch_size=1024";

pub fn scratch_with_configs() -> Scratch {
    let scratch = Scratch::new();
    for folder in ["configs", "benchmarks"] {
        scratch.link(folder, &repository(folder));
    }
    scratch
}

fn of_cards(plan: &Value, key: &str) -> Vec<f64> {
    column(plan["physical_devices"].as_array().unwrap(), key)
}

fn assert_fits(plan: &Value) {
    let (totals, limits) = (of_cards(plan, "/total_bytes"), of_cards(plan, "/limit_bytes"));
    assert!(
        totals.iter().zip(&limits).all(|(total, limit)| total <= limit),
        "{totals:?} {limits:?}"
    );
}

#[test]
fn two_logical_devices_on_a_card_are_added_up_and_warned_of_or_refused() {
    let scratch = Scratch::new();
    let command = "plan TINY --devices 1 --device-memory 1MiB";
    let finished = scratch.succeeds(&format!("{command} --json"));
    for words in ["past a card of 1.0 MiB", "these are CPU figures, in f32"] {
        finished.assert_says(words);
    }
    let plan = finished.json();
    let logical = |key| column(plan["devices"].as_array().unwrap(), key).iter().sum::<f64>();
    let total: f64 =
        ["/parameter_bytes", "/optimizer_bytes", "/predicted_bytes"].map(logical).iter().sum();
    assert!(of_cards(&plan, "/total_bytes") == [total] && total > f64::from(1 << 20));
    assert_eq!(plan["costs"], "measured");

    // CUDA is taken to need 768 MiB.
    scratch.fails(
        &format!("{command} --gpu-memory 769MiB"),
        2,
        &["GPU 0 has 1.0 MiB free", "--device-memory"],
    );
    assert_fits(&scratch.json(&format!("{command} --gpu-memory 772MiB")));
}

#[test]
fn a_budget_says_where_its_speed_comes_from() {
    let scratch = Scratch::new();
    let here = scratch.succeeds("budget TINY --price 1");
    here.assert_says("these are CPU figures");
    assert!(here.stdout.contains("measured on this machine's CPU"), "{}", here.stdout);

    let cards = "TINY --gpu h100 --devices 2";
    let rented = scratch.succeeds(&format!("budget {cards} --price 1 --json"));
    assert!(!rented.stderr.contains("warning") && rented.json()["costs"] == "estimated");
    assert_eq!(
        rented.json()["throughput"],
        scratch.json(&format!("plan {cards}"))["samples_per_second"]
    );
    scratch.fails("budget --samples 9 --throughput 1 --gpu h100", 2, &["--gpu", "Give a config"]);
}

#[test]
fn an_estimate_follows_the_card_and_the_precision_and_nothing_else() {
    let scratch = scratch_with_configs();
    let plan = |options: &str| {
        let large = "--set data_loader.training.batch_size=128 --set pipeline.training.gradientAccumulation=2";
        scratch.json(&format!("plan configs/bench-base.json {large} {options}"))
    };
    let half = plan("--gpu h100 --set arch.precision=bf16");
    assert_eq!(half, plan("--gpu H100 --set arch.precision=bf16 --threads 2 --accelerator cpu"));
    let plans = [
        half,
        plan("--gpu h100 --set pipeline.tf32=true"),
        plan("--gpu h100"),
        plan("--gpu a100_80GB"),
    ];
    let seconds = column(&plans, "/update_seconds");
    assert!(seconds.is_sorted_by(|a, b| 1.2 * a < *b), "{seconds:?}");
    // A sample takes about 80 GFLOP with the longest captions, and an A100 has 19.5 TFLOP/s in f32.
    assert!((1.0..2.0).contains(&(seconds[3] / (256.0 * 80e9 / 19.5e12))), "{seconds:?}");
    assert!(of_cards(&plans[0], "/total_bytes")[0] < 0.8 * of_cards(&plans[2], "/total_bytes")[0]);

    scratch.fails("plan TINY --gpu h1000", 2, &["a100-80gb", "rtx4090"]);
    scratch.fails(
        "plan TINY --gpu l4 --devices 3 --gpu-memory 9GB,9GB",
        2,
        &["2 sizes", "--devices is 3"],
    );
}

#[test]
fn logical_devices_share_a_card_by_need() {
    let scratch = Scratch::new();
    let roomy = scratch.json(&format!("plan {LARGE_BATCH} --gpu l4"));
    let (needs, total) = (
        column(roomy["devices"].as_array().unwrap(), "/predicted_bytes"),
        of_cards(&roomy, "/total_bytes")[0],
    );
    // With equal parts, the neediest would have too little.
    assert!(needs.iter().any(|need| 4.0 * need > 1.25 * needs.iter().sum::<f64>()), "{needs:?}");
    let size = (768 << 20) + (1.01 * total / 0.8) as u64;
    let tight = scratch.json(&format!("plan {LARGE_BATCH} --gpu l4 --gpu-memory {size}"));
    assert_fits(&tight);
    assert_eq!(
        (&tight["update_seconds"], &tight["recomputed_share"]),
        (&roomy["update_seconds"], &0.0.into())
    );
    // A device that may use a tenth of its memory needs ten times as much.
    let (tenth, size) =
        ("--set pipeline.available_memory_proportion.1=0.1", size + (12.5 * needs[1]) as u64);
    let held_back =
        scratch.json(&format!("plan {LARGE_BATCH} --gpu l4 --gpu-memory {size} {tenth}"));
    assert_eq!(held_back["recomputed_share"], 0.0);
}

#[test]
fn the_default_placement_fits_cards_of_unequal_size_in_any_order() {
    let scratch = scratch_with_configs();
    let plan = format!(
        "plan configs/bench-base.json {OPEN} --gpu l4 --set pipeline.training.gradientAccumulation=4 --gpu-memory"
    );
    for (sizes, small) in [("1500MiB,5GiB", 0), ("5GiB,1500MiB", 1), ("3GiB,1800MiB,3GiB", 1)] {
        let plan = scratch.json(&format!("{plan} {sizes}"));
        assert_fits(&plan);
        let totals = of_cards(&plan, "/total_bytes");
        assert!(2.0 * totals[small] < totals[1 - small], "{totals:?}");
    }
    scratch.fails(&format!("{plan} 2GiB,2GiB"), 2, &["GPU 0 needs", "more or larger cards"]);
}

#[test]
fn the_default_placement_fits_whenever_tuning_finds_one_that_does() {
    let (scratch, mut outcomes) = (Scratch::new(), Vec::new());
    for kibibytes in (460..700).step_by(40) {
        let options = format!("TINY {OPEN} --devices 2 --device-memory {kibibytes}KiB");
        let fits =
            scratch.run(&format!("tune {options} --same-bits --out tuned.json")).status == Some(0);
        let planned = scratch.run(&format!("plan {options}"));
        assert_eq!(planned.status == Some(0), fits, "{kibibytes}: {}", planned.stderr);
        outcomes.push(fits);
    }
    assert!(outcomes.is_sorted() && !outcomes[0] && outcomes[5], "{outcomes:?}");
}

#[test]
fn saved_costs_plan_any_number_of_devices_and_refuse_other_shapes() {
    let scratch = Scratch::new();
    let config = "TINY --set loss.args.negatives=micro_batch";
    let saved = scratch.json(&format!("plan {config} --devices 1 --save-costs costs.json"));
    let from_file =
        |options: &str| scratch.json(&format!("plan {config} --costs costs.json {options}"));
    assert_eq!(from_file("")["update_seconds"], saved["update_seconds"]);
    let larger = "--devices 8 --replicas 2 --set pipeline.training.gradientAccumulation=32";
    assert!(
        from_file(larger) == from_file(larger) && of_cards(&from_file(larger), "/index").len() == 8
    );
    let tuned =
        scratch.succeeds(&format!("tune {config} --costs costs.json --devices 2 --out tuned.json"));
    assert!(
        tuned.stdout.contains("from costs.json, measured on a CPU")
            && tuned.stdout.contains("1 of 12"),
        "{}",
        tuned.stdout
    );

    let refused = |options: &str, parts: &[&str]| {
        scratch.fails(&format!("plan {config} {options}"), 2, parts)
    };
    refused(
        "--costs costs.json --set data_loader.training.batch_size=5",
        &["costs.json", "Save the costs again"],
    );
    refused("--costs costs.json --set arch.precision=bf16", &["saved for f32", "is in bf16"]);
    refused("--costs tuned.json", &["tuned.json", "--save-costs"]);
    refused("--save-costs tuned.json", &["is no file of costs"]);
    scratch.write("cut.json", &scratch.read("costs.json")[..500]);
    refused("--costs cut.json", &["cut.json", "--save-costs"]);
    scratch.write(
        "new.json",
        scratch.text("costs.json").replace("\"baton_costs\": 1", "\"baton_costs\": 2"),
    );
    refused("--costs new.json", &["Use a newer Baton"]);
}

/// A pass of this block takes far longer than the kernel lets a thread run while others wait.
#[test]
fn timings_on_a_busy_machine_are_noticed_and_not_kept() {
    let scratch = Scratch::new();
    let plan = "plan TINY --set arch.args.video_params.embed_dim=768 --set arch.args.video_params.img_size=64 \
        --set data_loader.inference=null --set trainer.monitor=off --set pipeline.executable_cache_dir=costs";
    let is_done = AtomicBool::new(false);
    let busy = std::thread::scope(|scope| {
        for _ in 0..2 * std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        let finished = scratch.run(plan);
        is_done.store(true, Relaxed);
        finished
    });
    busy.succeeded(plan).assert_says("other programs kept this machine busy");
    let kept = std::fs::read_dir(scratch.path("costs"))
        .unwrap()
        .map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap());
    assert!(Vec::from_iter(kept).iter().all(|entry| !entry.contains("[3072, 768]")));
}

#[test]
fn each_point_of_the_curve_is_the_plan_at_its_memory_and_the_page_draws_it() {
    let scratch = Scratch::new();
    let plan = format!(
        "plan {LARGE_BATCH} --gpu h100 --devices 4 --set pipeline.training.gradientAccumulation=8"
    );
    let whole = scratch.json(&format!("{plan} --html plan.html"));
    let points = whole["memory_curve"].as_array().unwrap();
    let (seconds, totals) = (column(points, "/update_seconds"), column(points, "/total_bytes"));
    assert!(
        points.len() > 2
            && seconds.is_sorted_by(|a, b| a > b)
            && 2.0 * totals[0] < totals[points.len() - 1],
        "{points:#?}"
    );
    for point in points {
        let picked = scratch.json(&format!("{plan} --device-memory {}", point["device_memory"]));
        assert_eq!(picked["update_seconds"], point["update_seconds"]);
    }
    let page = scratch.text("plan.html");
    assert!(
        ["Memory against time", "estimated from the data sheet", "Physical devices"]
            .iter()
            .all(|it| page.contains(it))
    );
}

//! Budgets hold, predictions are close, and a refusal says what would fit.

use serde_json::Value;

use crate::support::{Scratch, column};

/// Asserts peak <= prediction <= budget on every device, and returns each peak over its prediction.
pub fn check_devices(summary: &Value) -> Vec<f64> {
    let devices = summary["devices"].as_array().unwrap();
    let [peak, predicted, budget] =
        ["/peak_bytes", "/predicted_bytes", "/budget_bytes"].map(|key| column(devices, key));
    let holds = |device: usize| {
        0.0 < peak[device]
            && peak[device] <= predicted[device]
            && predicted[device] <= budget[device]
    };
    assert!((0..devices.len()).all(holds), "{devices:#?}");
    peak.iter().zip(&predicted).map(|(peak, predicted)| peak / predicted).collect()
}

#[test]
fn over_a_sweep_of_budgets_peaks_stay_within_predictions_and_the_bits_stay_the_same() {
    for negatives in ["batch", "micro_batch"] {
        let scratch = Scratch::new();
        let (mut exports, mut plans) = (Vec::new(), Vec::new());
        for (index, memory) in
            ["1GiB", "1100KiB", "900KiB", "750KiB", "640KiB", "600KiB"].into_iter().enumerate()
        {
            let config = format!(
                "TINY --set loss.args.negatives={negatives} --device-memory {memory} --devices {}",
                [4, 2, 1][index % 3]
            );
            check_devices(&scratch.json(&format!("train {config} --out {memory}")));
            exports.push(scratch.export(memory));
            plans.push(scratch.json(&format!("plan {config}")));
            // By default its captions have the largest length.
            let closeness = check_devices(&scratch.json(&format!("bench {config}")));
            assert!(closeness.iter().all(|&share| share >= 0.9), "{config}: {closeness:?}");
        }
        assert!(exports.iter().all(|export| *export == exports[0]));
        let (peaks, recomputed) =
            (column(&plans, "/devices/3/predicted_bytes"), column(&plans, "/recomputed_share"));
        assert_eq!(recomputed[0], 0.0);
        // A loss per micro-batch may save memory by having fewer in flight, as the costs suggest.
        if negatives == "batch" {
            assert!(peaks[5] < peaks[0] / 2.0 && recomputed[5] > 0.0, "{peaks:?} {recomputed:?}");
        }
    }
}

#[test]
fn predictions_hold_in_half_precision_with_frozen_groups_and_for_inference() {
    let scratch = Scratch::new();
    let cases = [
        "--set arch.precision=bf16 --set pipeline.force_precision=true",
        r#"--set arch.args.freeze=["txt_embeddings","vid_patch_embed","vid_blocks"]"#,
        "--set pipeline.recompute=always --caption-tokens 3..16 --schedule gpipe",
        "--threads 2 --devices 1",
        // This is enough for the weights, but not for their training state.
        "--inference --device-memory 400KiB",
    ];
    for case in cases {
        check_devices(&scratch.json(&format!("bench TINY --updates 2 {case}")));
    }
}

#[test]
fn nothing_builds_up_over_two_hundred_updates() {
    let scratch = Scratch::new();
    let [(short, short_bytes), (long, long_bytes)] = [20, 200].map(|updates| {
        scratch.json_and_memory(&format!("bench TINY --devices 1 --updates {updates}"))
    });
    let peaks = |bench: &Value| column(bench["devices"].as_array().unwrap(), "/peak_bytes");
    assert_eq!(peaks(&long), peaks(&short));
    assert!(long_bytes < short_bytes + (2 << 20), "{short_bytes} and then {long_bytes}");
}

#[test]
fn a_refusal_names_the_device_and_the_missing_bytes_and_its_advice_fits() {
    let scratch = Scratch::new();
    let advice = |arguments: &str, flag: &str| {
        scratch.fails(&format!("train TINY {arguments}"), 2, &["logical device 3 lacks", "bytes)"]);
        format!("{flag} {}", scratch.run(&format!("train TINY {arguments}")).advised(flag))
    };
    let fits = |arguments: String| {
        check_devices(&scratch.json(&format!("bench TINY --updates 1 {arguments}")))
    };

    fits(advice("--device-memory 400KiB", "--device-memory"));
    fits(advice("--device-memory 1KiB", "--device-memory"));
    let small_share = "--set pipeline.available_memory_proportion.IPU3=0.01";
    let arguments = format!("{small_share} --device-memory 8MiB");
    fits(format!("{arguments} {}", advice(&arguments, "--set")));
    fits(format!("{small_share} {}", advice(&arguments, "--device-memory")));
    assert!(!scratch.path("exps").exists());
}

#[test]
fn a_proportion_is_a_share_of_the_devices_memory_and_says_how_to_lift_it() {
    let scratch = Scratch::new();
    let plan = "plan TINY --device-memory 4MiB --set pipeline.available_memory_proportion.3=0.125";
    let devices = scratch.json(plan)["devices"].clone();
    assert_eq!(devices[3]["budget_bytes"], 512 << 10);
    let bytes = |key: &str| devices[2][key].as_u64().unwrap();
    let state = bytes("parameter_bytes") + bytes("optimizer_bytes");
    assert_eq!(bytes("budget_bytes"), (4 << 20) - state);
    assert!(!devices[3]["recomputed_layers"].as_array().unwrap().is_empty());

    let lift = "--set pipeline.available_memory_proportion=null";
    assert!(scratch.run(plan).stderr.contains(lift));
    assert_eq!(scratch.json(&format!("{plan} {lift}"))["recomputed_share"], 0.0);
    let absent_device = "plan TINY --set pipeline.available_memory_proportion.IPU4=0.5";
    scratch.fails(absent_device, 2, &["device 4", "0 to 3"]);
}

//! Tests `plan`, `bench` and `budget`.

use std::fs;

use serde_json::json;

use crate::support::{Scratch, column, fixture};

#[test]
fn a_plan_needs_no_dataset_no_weights_and_no_tokenizer() {
    let scratch = Scratch::new();
    scratch.link("text/config.json", &fixture("golden/text/config.json"));
    let nothing = "--set data_loader.training.data_dir=none --set arch.args.load_checkpoint=none \
        --set arch.args.text_params.model=text --set pipeline.executable_cache_dir=costs";
    let plan = scratch.json(&format!("plan TINY {nothing} --devices 4"));

    let devices = plan["devices"].as_array().unwrap();
    assert_eq!(devices[3]["layers"], json!(["vid_blocks[1]", "vid_blocks[2]", "vid_proj[0]"]));
    // There are 51,073 parameters in f32, and their gradients and moments take three times as much.
    let total = |key| column(devices, key).iter().sum::<f64>();
    assert_eq!((total("/parameter_bytes"), total("/optimizer_bytes")), (204_292.0, 612_876.0));
    assert_eq!(plan["idle_share"].as_f64().unwrap(), total("/idle_share") / 4.0);
    // The second plan reads the first one's costs, so even its times are the same.
    let second = scratch.json(&format!("plan TINY {nothing} --devices 4"));
    assert_eq!(second["update_seconds"], plan["update_seconds"]);
    assert!(fs::read_dir(scratch.path("costs")).unwrap().count() >= 10);

    let text = scratch.run(&format!("plan TINY {nothing} --devices 4")).stdout;
    assert!(text.contains("vid_blocks[1-2] vid_proj") && text.contains("\n  0 F"), "{text}");
}

#[test]
fn a_plan_may_have_more_devices_and_memory_than_the_machine() {
    let scratch = Scratch::new();
    let huge = "--set pipeline.pipelined_layers=null --set pipeline.num_devices=null \
        --set arch.args.video_params.num_layers=512 --set arch.args.video_params.embed_dim=960";
    let (plan, bytes) =
        scratch.json_and_memory(&format!("plan TINY {huge} --devices 64 --device-memory 1TiB"));
    let devices = plan["devices"].as_array().unwrap();
    assert_eq!((devices.len(), &devices[63]["physical"]), (64, &63.into()));
    let parameter_bytes = column(devices, "/parameter_bytes").iter().sum::<f64>();
    assert!(parameter_bytes > 30e9 && bytes < 1 << 30, "{bytes}");
}

#[test]
fn bench_counts_the_samples_of_an_update_or_of_a_call() {
    let scratch = Scratch::new();
    for (arguments, samples) in [("--caption-tokens 4..9", 12.0), ("--inference", 40.0)] {
        let bench = scratch.json(&format!("bench TINY --updates 2 {arguments}"));
        let counted = bench["samples_per_second"].as_f64().unwrap()
            * bench["update_seconds"].as_f64().unwrap();
        assert!((counted - samples).abs() < 1e-9, "{bench}");
    }
    let parts = ["--caption-tokens", "`max_length` is 16"];
    scratch.fails("bench TINY --caption-tokens 8..32", 2, &parts);
}

/// The expected totals are those of `gpuh.py` in flowersteam/social-ai.
#[test]
fn budget_gives_the_published_totals() {
    let scratch = Scratch::new();
    let totals = |configurations: f64, arguments: &str| {
        let budget = scratch.json(&format!(
            "budget --configurations {configurations} --seeds 8 --samples 1e8 {arguments}"
        ));
        assert_eq!(budget["device_hours"], budget["shares"][0]["device_hours"]);
        column(budget["shares"].as_array().unwrap(), "/device_hours")
    };
    assert_eq!(
        totals(
            0.06,
            "--device-share 1,0.5,0.5,0.5,0.33,0.25,1,1 --throughput 580,370,275,300,250,190,500,300"
        ),
        [
            22.988505747126435,
            18.01801801801802,
            24.242424242424242,
            22.22222222222222,
            17.6,
            17.54385964912281,
            26.666666666666668,
            44.44444444444444
        ]
    );
    let others =
        [8.5, 3.3, 2.18, 1.0].map(|configurations| totals(configurations, "--throughput 580")[0]);
    assert_eq!(others, [3256.704980842912, 1264.367816091954, 835.249042145594, 383.1417624521073]);

    let text = scratch.run("budget --samples 1e8 --throughput 580 --price 2").stdout;
    assert!(text.contains("2d 0h") && text.contains("95.79"), "{text}");
    scratch.fails("budget --samples 1e8", 2, &["--throughput"]);
    let mismatched = "budget --samples 1 --throughput 1,2 --device-share 1,2,3";
    scratch.fails(mismatched, 2, &["for each --device-share"]);
}

#[test]
fn budget_takes_samples_and_throughput_from_a_config_or_a_run() {
    let scratch = Scratch::new();
    let of_config = scratch.json("budget TINY --devices 3");
    assert_eq!((&of_config["samples"], &of_config["device_share"]), (&84.0.into(), &3.0.into()));
    let plan = scratch.json("plan TINY --devices 3");
    assert_eq!(of_config["throughput"], plan["samples_per_second"]);

    assert_eq!(scratch.json("budget TINY --throughput 100 --devices 8")["device_share"], 8.0);

    let trained = scratch.json("train TINY --out run --devices 2 --max-updates 5");
    let of_run = scratch.json("budget run");
    assert_eq!((&of_run["samples"], &of_run["device_share"]), (&54.0.into(), &2.0.into()));
    let ratio =
        of_run["throughput"].as_f64().unwrap() / trained["samples_per_second"].as_f64().unwrap();
    assert!((ratio - 1.0).abs() < 1e-9);
}

//! Tests training and scoring through the commands.

use serde_json::Value;

use super::{AUTO_ENCODER, MODELS, TRANSFORMER, scratch, set};
use crate::support::{Scratch, column, fixture, repository, sample};

#[test]
fn both_models_give_the_same_bits_under_every_split_and_across_resumes() {
    let placements = [
        r#"{"enc_in":2,"enc_block":0,"enc_out":1,"dec_in":0,"dec_block":[2,1],"dec_out":0}"#,
        r#"{"embed":1,"block":[0,2,0],"head":1}"#,
    ];
    for (model, placement) in MODELS.into_iter().zip(placements) {
        let scratch = scratch();
        let train = |run: &str, more: &str| {
            let summary = scratch
                .json(&format!("train small.json --model {model} --threads 1 --out {run} {more}"));
            (summary["updates"].clone(), summary["loss"].clone(), summary["metrics"].clone())
        };
        let first = (train("first", ""), scratch.export("first"));
        let splits = [
            format!(
                "--set pipeline.pipelined_layers={placement} --devices 3 --schedule zero-bubble"
            ),
            set(model, "dist_manager.mesh_shape=[1,4,3] data_loader.workers_per_node=3")
                + " --devices 2 --schedule 1f1b",
            set(model, "dist_manager.mesh_shape=[3,2,1] data_loader.workers_per_node=0")
                + " --schedule gpipe --set pipeline.recompute=always --processes 2 --devices 1",
        ];
        for (run, split) in ["a", "b", "c"].into_iter().zip(&splits) {
            assert!((train(run, split), scratch.export(run)) == first, "{split} gives other bits");
        }
        // The second and third stops lie within later passes over the data.
        let stops = [2, 5, 99].into_iter().zip(&splits);
        let resumes = stops.map(|(stop, split)| format!("{split} --resume --max-updates {stop}"));
        let ends: Vec<_> = resumes.map(|more| train("resumed", &more)).collect();
        assert_eq!([&ends[0].0, &ends[1].0], [2, 5]);
        let is_same = ends[2] == first.0 && scratch.export("resumed") == first.1;
        assert!(is_same, "a resume gives other bits");
        assert!(train("seeded", "--set seed=1").1 != first.0.1);
    }
}

#[test]
fn another_cut_of_the_batch_or_replicas_change_only_the_rounding() {
    for model in MODELS {
        let scratch = scratch();
        let losses = |run: &str, mesh: &str, more: &str| {
            let mesh = set(model, &format!("dist_manager.mesh_shape={mesh}"));
            let summary = scratch
                .json(&format!("train small.json --model {model} --out {run} {mesh} {more}"));
            let mut losses = column(&scratch.updates(run), "/loss");
            losses.push(summary["metrics"]["held_out"]["loss"].as_f64().unwrap());
            losses
        };
        let whole = losses("whole", "[1,1,1]", "");
        assert_eq!(whole.len(), 9);
        for other in [
            losses("rows", "[32,1,1]", ""),
            losses("replicas", "[2,1,2]", "--replicas 2 --devices 2"),
        ] {
            let agree = whole.iter().zip(&other).all(|(a, b)| (a - b).abs() < 1e-3 * a);
            assert!(agree, "{whole:?}\n{other:?}");
        }
    }
}

#[test]
fn a_run_keeps_its_schedule_and_the_shared_commands_serve_it() {
    for model in MODELS {
        let scratch = scratch();
        let changes =
            set(model, "train.ckpt_freq=3 train.log_freq=4 checkpoints.ckpt_root_directory=runs");
        let train = scratch.run(&format!("train small.json --model {model} {changes} --json"));
        let summary = train.json();
        assert_eq!(train.stderr.matches("\nUpdate ").count(), 2, "{}", train.stderr);
        let run = format!("runs/{model}");
        let rates = column(&scratch.updates(&run), "/lr");
        assert_eq!(rates, [0.25, 0.5, 0.75, 1.0, 1.0, 1.0, 1.0, 1.0].map(|share| 0.05 * share));
        assert_eq!(std::fs::read_dir(scratch.path(&run).join("checkpoints")).unwrap().count(), 3);

        // Held-out noise follows no seed.
        let scores = scratch.json(&format!("eval {run} --set seed=5"));
        assert_eq!(scores["metrics"], summary["metrics"]);
        let held_out = &scores["metrics"]["held_out"];
        assert_ne!(held_out["loss"], held_out["shuffled_loss"]);

        let config = format!("small.json --model {model}");
        let mesh = set(model, "dist_manager.mesh_shape=[2,3,2]");
        let plan = scratch.json(&format!("plan {config} {mesh}"));
        assert_eq!(plan["devices"].as_array().unwrap().len(), 3);
        let bench = scratch.json(&format!("bench {config} --updates 1"));
        assert!(bench["samples_per_second"].as_f64() > Some(0.0));
        scratch.json(&format!("tune {config} --devices 2 --out tuned.json"));
        assert_eq!(scratch.json("train tuned.json --max-updates 1")["updates"], 1);
        let budget = scratch.json(&format!("budget {config} --throughput 1"));
        assert!(budget["device_hours"] != Value::Null);
    }
}

#[test]
fn the_originals_pickles_train_the_transformer() {
    let scratch = scratch();
    scratch.link("pickles", &fixture("diffusion/pickles"));
    let data =
        set(TRANSFORMER, "data_loader.data_root_directory=pickles data_loader.max_latents=2");
    let checked = scratch.run(&format!("check small.json --model {TRANSFORMER} {data}"));
    assert!(checked.stdout.contains("training set: 4"), "{}", checked.stdout);
    assert_eq!(checked.stderr.matches("has 6 tokens and 3 latents, so it is cut").count(), 1);
    let trained = scratch.json(&format!("train small.json --model {TRANSFORMER} {data}"));
    assert_eq!(trained["updates"], 8);
}

/// The configs are narrowed with `--set`. `full_size` runs them at their own size.
#[test]
#[ignore = "needs BATON_SAMPLES"]
fn the_published_configs_load_and_train() {
    let scratch = scratch();
    scratch.link("target.json", &sample("configs/target/config_tpu_v3-32.json"));
    scratch.link("sibling.json", &sample("configs/siblings/monkfish/config_tpu_v3-8.json"));
    scratch.link("pickles", &fixture("diffusion/pickles"));
    scratch.link("clips", &sample("clips/mdn"));
    let local =
        "data_loader.fs_type=local checkpoints.fs_type=local checkpoints.ckpt_root_directory=runs";
    let narrowed = [
        (
            AUTO_ENCODER,
            "resolution=[32,16] model.encoder.k=1 model.decoder.k=1 data_loader.data_root_directory=clips data_loader.batch_size=2",
        ),
        (
            TRANSFORMER,
            "model.res_dim=16 model.mlp_dim=16 model.qk_dim=4 model.v_dim=4 data_loader.data_root_directory=pickles",
        ),
    ];
    for (model, sizes) in narrowed {
        for config in ["target.json", "sibling.json"] {
            let budget = format!("budget {config} --model {model} --throughput 1 --devices 1");
            assert!(scratch.json(&budget)["device_hours"] != Value::Null);
        }
        let changes = set(model, local) + &set(model, sizes);
        let run = scratch
            .succeeds(&format!("train target.json --model {model} --max-updates 1{changes}"));
        assert_eq!(run.stderr.matches("which libtorch lacks").count(), 1, "{}", run.stderr);
        run.assert_says("Keys with no effect: backend, tpu, cpu, gpu");
        assert_eq!(column(&scratch.updates(&format!("runs/{model}")), "/lr"), [1e-4 * 1e-3]);
    }
    let sampled = scratch.json(&format!("sample runs/{TRANSFORMER} --steps 2 --out a.safetensors"));
    assert_eq!(sampled["prompt"], Value::from_iter(0..8));
    assert_eq!(sampled["shape"], Value::from_iter([20, 8]));
}

#[test]
fn tune_says_when_it_cuts_the_batch_anew_and_can_be_told_not_to() {
    let scratch = scratch();
    let config = format!(
        "small.json --model {TRANSFORMER} --devices 1 {}",
        set(TRANSFORMER, "dist_manager.mesh_shape=[1,1,1] data_loader.batch_size=64")
    );
    // Only a smaller micro-batch fits in this.
    let refusal = scratch.run(&format!("plan {config} --device-memory 1KiB"));
    let enough = refusal.advised("--device-memory").strip_suffix("KiB").unwrap();
    let tight = format!("--device-memory {}KiB", enough.parse::<u64>().unwrap() * 3 / 4);
    let tuned = scratch.run(&format!("tune {config} {tight} --out recut.json --json"));
    // Which of those is the fastest depends on the timings.
    let rows = scratch.json("plan recut.json --devices 1")["micro_batch"].as_u64().unwrap();
    assert!(rows < 64);
    tuned.assert_says(&format!("micro-batches of {rows} in place of 64"));
    assert!(tuned.stdout.contains(r#""same_bits":false"#), "{}", tuned.stdout);
    scratch.fails(&format!("tune {config} {tight} --same-bits --out kept.json"), 2, &["fits"]);
    let kept = scratch.json(&format!("tune {config} --same-bits --out kept.json"));
    assert_eq!(kept["same_bits"], true);
}

#[test]
fn sampling_runs_within_the_memory_that_its_refusal_advises() {
    let scratch = Scratch::new();
    scratch.link("tiny.json", &repository("configs/diffusion-tiny.json"));
    let few = set(TRANSFORMER, "data_loader.held_out_examples=8");
    scratch.json(&format!("train tiny.json --model {TRANSFORMER} --max-updates 1 --out run {few}"));
    let sample = "sample run --out a.safetensors --steps 2 --device-memory";
    let refusal = scratch.run(&format!("{sample} 100KiB"));
    let advice = refusal.advised("--device-memory");
    let said = scratch.succeeds(&format!("{sample} {advice}")).stderr;
    assert!(!said.contains("budget"), "{said}");
}

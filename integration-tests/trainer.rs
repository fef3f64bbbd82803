//! Tests the keys of the `trainer` block, the run's folder, and the commands around a run.

use std::collections::BTreeSet;
use std::fs;

use baton_runtime::TensorFile;
use serde_json::Value;

use crate::support::{CLIPS, Scratch, clip_table, column, fixture, read_json};

pub fn checkpoints(scratch: &Scratch, run: &str) -> Vec<String> {
    let entries = fs::read_dir(scratch.path(run).join("checkpoints")).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.collect::<BTreeSet<_>>().into_iter().collect()
}

#[test]
fn a_run_logs_each_update_and_validation_and_keeps_a_short_last_update() {
    let scratch = Scratch::new();
    let summary = scratch.json("train TINY --set trainer.init_val=true");

    let updates = scratch.updates("exps/tiny");
    assert_eq!(column(&updates, "/update"), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
    assert_eq!(column(&updates, "/samples"), [12.0, 12.0, 12.0, 6.0].repeat(2));
    assert_eq!(column(&updates, "/lr"), [0.001; 8]);
    let validations = scratch.validations("exps/tiny");
    assert_eq!(column(&validations, "/update"), [0.0, 4.0, 8.0]);
    assert_eq!(column(&validations, "/items"), [18.0; 3]);

    assert_eq!((&summary["updates"], &summary["run_dir"]), (&8.into(), &"exps/tiny".into()));
    assert_eq!(summary["loss"], updates[7]["loss"]);
    assert_eq!(summary["metrics"], validations[2]["metrics"]);
    assert_eq!(column(summary["devices"].as_array().unwrap(), "/index"), [0.0, 1.0, 2.0, 3.0]);
    let tokenizer = fs::read(fixture("golden/text/tokenizer.json")).unwrap();
    assert_eq!(scratch.read("exps/tiny/text/tokenizer.json"), tokenizer);
    assert_eq!(scratch.document("exps/tiny/config.json")["trainer"]["init_val"], true);
}

#[test]
fn without_a_validation_set_it_saves_by_period_and_at_the_end() {
    let scratch = Scratch::new();
    let summary = scratch.json(
        "train TINY --out run --set data_loader.inference=null --set trainer.epochs=5 \
         --set trainer.save_period=2 --set trainer.early_stop=0",
    );
    assert_eq!(summary["metrics"], Value::Null);
    let expected =
        ["update-00000008-epoch-2", "update-00000016-epoch-4", "update-00000020-epoch-5"];
    assert_eq!(checkpoints(&scratch, "run"), expected);
    let parts = ["no best checkpoint", "trainer.monitor"];
    scratch.fails("export run --best --out best.safetensors", 2, &parts);
}

#[test]
fn the_monitor_picks_the_best_epoch_and_early_stop_ends_the_run() {
    for mode in ["max", "min"] {
        let scratch = Scratch::new();
        let mut config = read_json(&fixture("tiny.json"));
        config["trainer"]["monitor"] = format!("{mode} v2t_metrics@MeanR").into();
        scratch.write("config.json", config.to_string());
        scratch.json("train config.json --out run --set trainer.epochs=50 --set trainer.save_period=99 --set trainer.keep_last=99 --set trainer.early_stop=1");

        let sign = if mode == "max" { 1.0 } else { -1.0 };
        let scores = column(&scratch.validations("run"), "/metrics/v2t_metrics/MeanR");
        let improves = |epoch: &usize| {
            scores[..*epoch].iter().all(|earlier| sign * scores[*epoch] >= sign * earlier)
        };
        let best_epochs: Vec<usize> =
            (0..scores.len()).filter(improves).map(|index| index + 1).collect();
        let best = *best_epochs.last().unwrap();
        assert_eq!(scores.len(), best + 2, "it stops on the second epoch in a row without a best");
        assert!(best_epochs.windows(2).all(|pair| pair[1] - pair[0] <= 2));

        let name = |epoch: &usize| format!("update-{:08}-epoch-{epoch}", 4 * epoch);
        let kept = best_epochs.iter().chain([&scores.len()]).map(name).collect::<Vec<_>>();
        assert_eq!(checkpoints(&scratch, "run"), kept);
        let of_best_epoch = scratch.export(&format!("run/checkpoints/{}", name(&best)));
        assert!(scratch.export("run --best") == of_best_epoch);
        assert!(scratch.export("run --best") != scratch.export("run"));
    }
}

#[test]
fn an_export_has_the_published_names_and_starts_a_new_run() {
    let scratch = Scratch::new();
    scratch.json("train TINY --out first --max-updates 2");
    let exported = scratch.export("first");
    let golden = TensorFile::open(&fixture("golden/weights.safetensors")).unwrap();
    assert_eq!(scratch.tensors("exported.safetensors").shapes(), golden.shapes());

    scratch.write("first.safetensors", &exported);
    for (index, source) in ["first.safetensors", "first"].into_iter().enumerate() {
        scratch.json(&format!("train TINY --out {index} --max-updates 0 --set seed=9 --set arch.args.load_checkpoint={source}"));
        assert!(scratch.export(&index.to_string()) == exported);
    }
}

#[test]
fn frozen_groups_keep_their_weights_and_the_others_train() {
    let scratch = Scratch::new();
    let freeze = r#"--set arch.args.freeze=["txt_embeddings","txt_transformer","vid_blocks"]"#;
    let [before, after] = [0, 3].map(|updates| {
        scratch.json(&format!("train TINY --out run --resume --max-updates {updates} {freeze}"));
        scratch.json(&format!("export run --out {updates}.safetensors"));
        scratch.tensors(&format!("{updates}.safetensors"))
    });
    for name in before.shapes().keys() {
        let frozen = name.starts_with("text_model.") || name.starts_with("video_model.blocks.");
        assert_eq!(before.read(name).unwrap().equal(&after.read(name).unwrap()), frozen, "{name}");
    }
}

#[test]
fn lax_loading_replaces_and_lists_what_it_cannot_read() {
    let scratch = Scratch::new();
    scratch.link("clips/train", &CLIPS.join("train"));
    let rows: Vec<_> = clip_table("train.csv").lines().take(11).map(String::from).collect();
    scratch.write("clips/empty.mp4", "");
    let unreadable = "\ngone.mp4,a red ball\nempty.mp4,a blue ball\n";
    scratch.write("clips/list.csv", rows.join("\n") + unreadable);
    let loaders = ["training", "inference"].map(|loader| {
        let key = format!("--set data_loader.{loader}");
        format!("{key}.data_dir=clips {key}.manifest=list.csv {key}.subsample=1 {key}.video_params.loading=lax")
    });
    let summary =
        scratch.json(&format!("train TINY --out run --set trainer.epochs=1 {}", loaders.join(" ")));

    assert_eq!(column(&scratch.updates("run"), "/samples"), [12.0]);
    assert_eq!(column(&scratch.validations("run"), "/items"), [10.0]);
    let skipped = scratch.lines("run/skipped.jsonl", "path");
    assert_eq!(summary["skipped_samples"], skipped.len());
    let describe = |line: &Value| format!("{} {}", line["during"], line["path"]).replace('"', "");
    let listed: BTreeSet<_> = skipped.iter().map(describe).collect();
    let expected = [
        "training clips/empty.mp4",
        "training clips/gone.mp4",
        "validation clips/empty.mp4",
        "validation clips/gone.mp4",
    ];
    assert_eq!(Vec::from_iter(listed), expected);
}

#[test]
fn the_trace_has_every_action_once_and_none_overlap_on_a_device() {
    let scratch = Scratch::new();
    scratch.json(
        "train TINY --max-updates 2 --devices 2 --set pipeline.recompute=always --trace trace.json",
    );
    let trace = scratch.document("trace.json");
    let events = trace["traceEvents"].as_array().unwrap();
    let spans: Vec<_> = events.iter().filter(|event| event["ph"] == "X").collect();
    let count = |action: &str| spans.iter().filter(|span| span["cat"] == action).count();
    // The run has two updates of three micro-batches through nine layers.
    assert_eq!(["forward", "recompute", "input backward", "weight backward"].map(count), [54; 4]);
    assert_eq!(["whole-batch loss", "step"].map(count), [2, 4]);
    for device in [1, 2] {
        let spans: Vec<_> =
            spans.iter().filter(|span| span["tid"] == device).map(|&span| span.clone()).collect();
        let (starts, durations) = (column(&spans, "/ts"), column(&spans, "/dur"));
        let follows = |next: usize| starts[next - 1] + durations[next - 1] <= starts[next];
        assert!(spans.len() > 20 && (1..spans.len()).all(follows));
    }
}

#[test]
fn the_demo_leaves_a_config_that_trains_to_the_same_weights() {
    let scratch = Scratch::new();
    let summary = scratch.json("demo --max-updates 3");
    assert_eq!(summary["run_dir"], "baton-demo");
    assert_eq!(summary["devices"].as_array().unwrap().len(), 4);
    scratch.json("train baton-demo/config.json --max-updates 3");
    assert!(scratch.export("exps/shapes") == scratch.export("baton-demo"));
    scratch.fails("demo --out baton-demo", 2, &["not empty", "--out"]);
}

#[test]
fn a_resume_under_another_monitor_forgets_the_best_score() {
    let scratch = Scratch::new();
    let mut config = read_json(&fixture("tiny.json"));
    // R50 of 18 items is 100, which no R1 of this model reaches.
    for (epochs, monitor) in [(1, "max t2v_metrics@R50"), (2, "max t2v_metrics@R1")] {
        config["trainer"]["monitor"] = monitor.into();
        scratch.write("changed.json", config.to_string());
        scratch
            .json(&format!("train changed.json --out run --resume --set trainer.epochs={epochs}"));
    }
    assert!(scratch.export("run --best") == scratch.export("run"));
}

#[test]
fn a_pair_without_negatives_gets_a_warning_that_names_the_fix() {
    let scratch = Scratch::new();
    let alone = "train TINY --max-updates 0 --set data_loader.training.batch_size=1";
    let said = |negatives: &str| {
        let command = format!("{alone} --set loss.args.negatives={negatives} --out {negatives}");
        let run = scratch.succeeds(&command);
        run.stderr.contains("nothing is learned. Raise `batch_size`, or set `loss.args.negatives`")
    };
    assert!(said("micro_batch") && !said("batch"));
}

#[test]
fn names_lose_the_prefix_of_torch_compile_and_only_frozen_in_time_loses_others() {
    let scratch = Scratch::new();
    scratch.json("train TINY --max-updates 0 --out run");
    let plain = scratch.export("run");
    let file = scratch.tensors("exported.safetensors");
    let compiled = |name: String| {
        let inner = name.replace(".mlp.", "._orig_mod.mlp.");
        (format!("module._orig_mod.{inner}"), file.read(&name).unwrap())
    };
    let tensors = file.shapes().into_keys().map(compiled).collect();
    TensorFile::write(&scratch.path("compiled.safetensors"), &tensors).unwrap();
    scratch.json("eval TINY --checkpoint compiled.safetensors");
    assert!(scratch.export("compiled.safetensors") == plain);

    let names = ["loss.scale", "model.weight"];
    let tensors = names.map(|name| (name.to_owned(), tch::Tensor::from(1.0_f32))).into();
    TensorFile::write(&scratch.path("other.safetensors"), &tensors).unwrap();
    scratch.json("export other.safetensors --out again.safetensors");
    assert!(scratch.tensors("again.safetensors").shapes().into_keys().eq(names));
}

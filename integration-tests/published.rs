//! Runs the published configs, unedited, on datasets laid out as published.

use std::fmt::Write;

use baton_data::{Dataset, Source};

use crate::support::{Scratch, column, fixture, read_json, sample};

/// Lays out `WebVid` with this many rows and `MSRVTT` with one of each, from the sample clips.
/// The sample folder appears as `samples`.
pub fn lay_out_datasets(scratch: &Scratch, webvid_rows: usize) {
    scratch.link("samples", &sample(""));
    let source = Source::Manifest { data_dir: sample("clips"), manifest: "clips.csv".into() };
    let clips = Dataset::open(&source, baton_data::Split::Training).unwrap();
    let caption = |item| clips.item(item).unwrap().captions.remove(0);

    let mut table = "videoid,name,page_idx,page_dir,duration,contentUrl\n".to_owned();
    for row in 0..webvid_rows {
        let item = row % clips.len();
        scratch.link(
            &format!("WebVid/videos/000001_000050/{row}.mp4"),
            &clips.item(item).unwrap().location.unwrap().file,
        );
        writeln!(table, "{row},{},1,000001_000050,PT00H00M05S,none", caption(item)).unwrap();
    }
    scratch.write("WebVid/metadata/results_2M_training.csv", table);

    // This is a protocol 0 pickle of {id: 0}, which picks each video's only caption.
    let (mut annotations, mut list, mut pickle) = (Vec::new(), String::new(), "(d".to_owned());
    for item in 0..clips.len() {
        let id = format!("video{item}");
        scratch.link(
            &format!("MSRVTT/videos/all/{id}.mp4"),
            &clips.item(item).unwrap().location.unwrap().file,
        );
        annotations.push(serde_json::json!({"image_id": id, "caption": caption(item)}));
        writeln!(list, "{id}").unwrap();
        write!(pickle, "V{id}\nI0\ns").unwrap();
    }
    let annotations = serde_json::json!({"annotations": annotations});
    scratch.write("MSRVTT/annotation/MSR_VTT.json", annotations.to_string());
    let lists = "MSRVTT/high-quality/structured-symlinks";
    scratch.write(&format!("{lists}/train_list_jsfusion.txt"), &list);
    scratch.write(&format!("{lists}/val_list_jsfusion.txt"), &list);
    scratch.write(&format!("{lists}/jsfusion_val_caption_idx.pkl"), pickle + ".");
}

pub const TARGET: &str = "samples/configs/target/webvid2m-8ipu-2f.json";

#[test]
#[ignore = "needs BATON_SAMPLES"]
fn unedited_the_target_config_names_all_three_placeholders() {
    let scratch = Scratch::new();
    scratch.link("samples", &sample(""));
    let keys = [
        "arch.args.load_checkpoint",
        "data_loader.training.data_dir",
        "data_loader.inference.data_dir",
    ];
    let parts = [&keys[..], &["3 faults", "placeholder", "--set"]].concat();
    scratch.fails(&format!("train {TARGET}"), 2, &parts);
}

#[test]
#[ignore = "needs BATON_SAMPLES"]
fn every_graphcore_config_trains_once_its_model_is_narrowed() {
    let scratch = Scratch::new();
    lay_out_datasets(&scratch, 40);
    scratch.link("text/tokenizer.json", &fixture("golden/text/tokenizer.json"));
    let sizes = r#"{"vocab_size": 64, "dim": 24, "hidden_dim": 48, "n_heads": 3}"#;
    scratch.write("text/config.json", sizes);
    let narrow = "--set arch.args.load_checkpoint= --set arch.args.video_params.pretrained=false \
        --set arch.args.video_params.embed_dim=24 --set arch.args.text_params.pretrained=false \
        --set arch.args.text_params.model=text --set arch.precision=32.32 --set trainer.init_val=false";
    let sibling = |name| format!("samples/configs/siblings/graphcore/{name}.json");
    let cases = [
        (TARGET.to_owned(), "WebVid", 40, 8),
        (sibling("webvid2m-8ipu-1f"), "WebVid", 40, 8),
        (sibling("webvid2m-8ipu-4f"), "WebVid", 40, 8),
        (sibling("msrvtt_8ipu_4f"), "MSRVTT", 33, 8),
        (sibling("unit_test"), "", 6, 2),
    ];
    for (index, (config, training, samples, devices)) in cases.into_iter().enumerate() {
        let data = format!(
            "--set data_loader.training.data_dir={training} --set data_loader.inference.data_dir=MSRVTT"
        );
        let summary =
            scratch.json(&format!("train {config} {narrow} {data} --max-updates 1 --out {index}"));
        assert_eq!(summary["devices"].as_array().unwrap().len(), devices, "{config}");
        assert_eq!(column(&scratch.updates(&index.to_string()), "/samples"), [f64::from(samples)]);
    }
}

#[test]
#[ignore = "needs BATON_SAMPLES"]
fn the_original_trainers_config_trains_and_scores_once_its_model_is_narrowed() {
    let scratch = Scratch::new();
    lay_out_datasets(&scratch, 0);
    scratch.link("data/MSRVTT", &scratch.path("MSRVTT"));
    let config = "samples/configs/siblings/original/msrvtt_4f_i21k.json \
        --set arch.args.video_params.pretrained=false --set arch.args.video_params.embed_dim=24 \
        --set arch.args.video_params.num_layers=1 --set arch.args.text_params.pretrained=false \
        --set arch.args.text_params.model=$FIXTURES/golden/text --set trainer.init_val=false";
    let trained = scratch.json(&format!("train {config} --set trainer.epochs=1"));
    let log = "exps/MSRVTTjsfusion_4f_stformer_pt-im21k/metrics.jsonl";
    assert_eq!(column(&scratch.lines(log, "loss"), "/samples"), [16.0, 16.0, 1.0]);
    assert_eq!(trained["devices"].as_array().unwrap().len(), 4);
    assert_eq!(scratch.json(&format!("eval {config}"))["metrics"], trained["metrics"]);
}

/// Writes the tiny model in the original dialect, as `original.json`.
fn write_original_config(scratch: &Scratch) {
    let tiny = read_json(&fixture("tiny.json"));
    let config = serde_json::json!({
        "n_gpu": 3,
        "arch": {"args": tiny["arch"]["args"]},
        "data_loader": {"args": {"dataset_name": "synthetic", "batch_size": 8, "subsample": 0.016}},
        "optimizer": {"args": {"lr": 0.001}},
        "trainer": {"epochs": 1, "max_samples_per_epoch": 16, "monitor": "min val_loss_0"},
    });
    scratch.write("original.json", config.to_string());
}

#[test]
fn in_the_original_dialect_all_devices_share_one_batch_and_validation_has_a_loss() {
    let scratch = Scratch::new();
    write_original_config(&scratch);
    // Eight equal pairs give the sum of two cross-entropies at chance.
    let at_chance = |loss: f64| (loss - 2.0 * 8_f64.ln()).abs() < 1e-3;
    let no_dropout =
        "--set arch.args.text_params.dropout=0 --set arch.args.text_params.attention_dropout=0";
    for (run, projection) in [("projected", "minimal"), ("plain", "")] {
        let command = format!("original.json {no_dropout} --set arch.args.projection={projection}");
        scratch.json(&format!("train {command} --out {run}"));
        assert!(at_chance(column(&scratch.updates(run), "/loss")[0]));
        let validated = column(&scratch.validations(run), "/metrics/validation/loss");
        assert!(validated.len() == 2 && validated.into_iter().all(at_chance));
        // Every pair ties, so none is first, and the mean has no floor.
        let mean = "/metrics/t2v_metrics/geometric_mean_R1-R5-R10";
        assert_eq!(column(&scratch.validations(run), mean), [0.0; 2]);
        let export =
            String::from_utf8_lossy(&scratch.export(&format!("{run} --best"))).into_owned();
        assert_eq!(export.contains("vid_proj.0.weight"), run == "projected");
    }
    assert!(scratch.run("eval plain").stdout.contains("4.1589"));
    let parts = ["`data_loader.1.args.dataset_name` is missing"];
    scratch.fails("train original.json --set data_loader=[{},{}]", 2, &parts);
}

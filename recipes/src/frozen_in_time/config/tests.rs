use std::path::Path;

use baton_runtime::{GroupDevices, LossScaling, Schedule};
use baton_trainer::config::read_document;

use super::*;

const SMALLEST: &str = r#"{
  "arch": {},
  "data_loader": {"training": {"dataset_name": "synthetic", "batch_size": 2}},
  "optimizer": {"args": {"lr": 0.5}},
  "trainer": {"epochs": 1},
  "IPU_options": {"batches_per_step": 3, "training": {"gradientAccumulation": 5}}
}"#;

fn load(text: impl AsRef<[u8]>, overrides: &[&str]) -> Result<Job, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    crate::load_shipped(file.path(), overrides).map_err(|error| error.to_string())
}

#[test]
fn the_projects_own_configs_load() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("configs");
    let files: Vec<_> =
        std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!files.is_empty());
    for file in files {
        let document = read_document(&file).unwrap();
        let models = ["diffusion_auto_encoder", "transformer_ardm"];
        let models = models.into_iter().filter(|model| document.get(model).is_some());
        let mut choices: Vec<_> = models.map(|model| vec![format!("model={model}")]).collect();
        choices.resize(choices.len().max(1), Vec::new());
        for overrides in choices {
            let overrides = Vec::from_iter(overrides.iter().map(String::as_str));
            let idle = crate::load_shipped(&file, &overrides).unwrap().without_effect;
            // That one has all the published keys.
            assert!(idle.is_empty() || file.ends_with("gnmt.json"), "{file:?}: {idle:?}");
        }
    }
}

#[test]
fn a_config_reads_the_same_however_an_editor_saved_it() {
    let clean = load(SMALLEST, &[]).unwrap().document;
    let forms = [
        format!("\u{feff}{SMALLEST}"),
        SMALLEST.replace('\n', "\r\n"),
        SMALLEST.replace("0.5", ".5"),
        SMALLEST.replace('"', "'"),
        SMALLEST.replace("\"arch\"", "// the model\n/* all defaults */ \"arch\""),
        SMALLEST.replace("5}}\n", "5,},},\n"),
    ];
    for form in forms {
        assert_eq!(load(&form, &[]).unwrap().document, clean, "{form}");
    }
}

#[test]
fn a_file_that_is_no_config_says_why() {
    let cases = [
        (
            SMALLEST.replace("\"epochs\": 1", "\"epochs\": 1, \"epochs\": 2"),
            "`trainer.epochs` is given twice",
        ),
        (SMALLEST.replace("0.5", "0.5]"), "line 4"),
        (String::new(), "one JSON object"),
        ("{}".to_owned(), "none of `arch`"),
        ("[".repeat(10_000), "depth"),
        (SMALLEST.replace("0.5", &format!("{}{}", "[".repeat(20), "]".repeat(20))), "16 levels"),
        (SMALLEST.replace("epochs", &"e".repeat(300)), "256 bytes"),
        (SMALLEST.replace("\"synthetic\"", "\u{201c}synthetic\u{201d}"), "\u{201c}synthetic"),
        (SMALLEST.replace("synthetic", r"C:\data"), "escape"),
        (SMALLEST.replace("0.5", "NaN"), "`optimizer.args.lr` must be a number"),
        (SMALLEST.replace("0.5", "1e999"), "`optimizer.args.lr` must be a number"),
        (" ".repeat(2 << 20), "1 MiB"),
    ];
    for (text, expected) in cases {
        let error = load(&text, &[]).err().unwrap();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn another_encoding_is_named() {
    let named = format!("\u{feff}// caf\u{e9}\n{SMALLEST}");
    let units = || named.encode_utf16();
    let cases: [(Vec<u8>, _); 4] = [
        (units().flat_map(u16::to_le_bytes).collect(), "UTF-16"),
        (units().flat_map(u16::to_be_bytes).collect(), "UTF-16"),
        (SMALLEST.encode_utf16().flat_map(u16::to_le_bytes).collect(), "UTF-16"),
        (units().skip(1).map(|latin| latin as u8).collect(), "line 1 is in another encoding"),
    ];
    for (bytes, cause) in cases {
        let error = load(bytes, &[]).err().unwrap();
        assert!(error.contains(cause) && error.contains("as UTF-8"), "{error}");
    }
}

#[test]
fn all_faults_come_at_once_and_each_names_its_key() {
    let text = SMALLEST.replace("\"arch\": {}", "\"seed\": 1, \"seed\": 2, \"arch\": {}");
    let faults = [
        ("seed.x=1", "`seed` is 2, which has no keys"),
        ("trainer.epoch=1", "`trainer.epoch` is not a known key"),
        ("trainer.init_val=yes", "`trainer.init_val` must be true or false"),
        ("trainer.keep_last=0", "`trainer.keep_last` must be a whole number from 1"),
        ("trainer.max_failed_share=10", "`trainer.max_failed_share` must be a number above 0"),
        ("optimizer.args.eps=1e-60", "`optimizer.args.eps` has 1e-60"),
        ("data_loader.training.tsfm_params.norm_mean=[0,0,1e60]", "norm_mean` has 1e60"),
        (
            "loss.args.negatives=1",
            "negatives` must be \"micro_batch\", \"batch\", or a whole number from 2",
        ),
        ("trainer.save_dir=~other/runs", "`trainer.save_dir` is ~other/runs"),
        ("arch.args.load_checkpoint=$NOT_SET/x", "load_checkpoint` uses $NOT_SET"),
    ];
    let error = load(text, &faults.map(|(set, _)| set)).err().unwrap();
    assert!(error.contains("11 faults") && error.contains("`seed` is given twice"), "{error}");
    for (_, message) in faults {
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn paths_expand_the_home_folder_and_variables() {
    let save_dir = |path: &str| {
        let run = load(SMALLEST, &[&format!("trainer.save_dir={path}")]).unwrap().run_dir;
        run.parent().unwrap().to_owned()
    };
    let runs = std::env::home_dir().unwrap().join("runs");
    assert_eq!(
        ["~/runs", "$HOME/runs", "${HOME}/runs"].map(save_dir),
        [&runs; 3].map(Clone::clone)
    );
    assert_eq!(save_dir("a$$b/~c"), Path::new("a$b/~c"));
}

#[test]
fn overrides_set_json_or_text_and_remove_with_null() {
    let overrides = [
        "name=my run",
        "optimizer.args.loss_scaling=backoff",
        "pipeline.schedule=1F1B",
        "pipeline.pipelined_layers.vid_blocks=[0,0]",
        "IPU_options.pipelined_layers.vid_blocks.1=1",
        "pipeline.training.gradientAccumulation=null",
        "loss.args.temperature=null",
        "trainer.max_samples_per_epoch=1e5",
    ];
    let job = load(SMALLEST, &overrides).unwrap();
    assert_eq!(job.name, "my run");
    assert_eq!(
        FrozenInTimeConfig::of(&job).unwrap().optimizer.adamw.loss_scaling,
        LossScaling::Backoff
    );
    assert_eq!(job.pipeline.schedule, Schedule::OneForwardOneBackward);
    assert_eq!(
        job.pipeline.layers.clone().unwrap(),
        [("vid_blocks".to_owned(), GroupDevices::Each(vec![0, 1]))]
    );
    assert_eq!(job.pipeline.micro_batches, 1);
    assert_eq!(FrozenInTimeConfig::of(&job).unwrap().max_samples_per_epoch, 100_000);
    let fault = load(SMALLEST, &["trainer.epochs.first=1"]).err().unwrap();
    assert!(fault.contains("`trainer.epochs` is 1"));
}

#[test]
fn nested_keys_win_and_replication_multiplies_the_micro_batches() {
    let overrides = ["pipeline.inference.batches_per_step=7", "pipeline.replication_factor=2"];
    let pipeline = load(SMALLEST, &overrides).unwrap().pipeline;
    assert_eq!(pipeline.updates_per_call, 3);
    assert_eq!(pipeline.inference_micro_batches_per_call, 7);
    assert_eq!(pipeline.micro_batches, 10);
}

#[test]
fn the_original_dialect_has_its_own_meanings() {
    let original = r#"{
      "n_gpu": 4,
      "arch": {},
      "data_loader": {"args": {"dataset_name": "synthetic", "batch_size": 18, "split": "train"}},
      "optimizer": {"args": {"lr": 0.5}},
      "trainer": {"epochs": 1, "monitor": "max val_0_t2v_metrics_geometric_mean_R1-R5-R10"}
    }"#;
    let job = load(original, &[]).unwrap();
    let (settings, pipeline) = (FrozenInTimeConfig::of(&job).unwrap(), &job.pipeline);
    let trainer = job.trainer();
    let (optimizer, inference) = (&settings.optimizer.adamw, &settings.inference[0]);
    assert_eq!((optimizer.epsilon, optimizer.weight_decay), (1e-6, 0.0));
    assert_eq!((settings.model.text.epsilon, job.parsed.precision), (1e-12, tch::Kind::Float));
    assert_eq!(pipeline.device_count, Some(4));
    assert_eq!((pipeline.micro_batches, settings.training[0].batch_size), (3, 6));
    assert_eq!([inference.split, inference.transform.split], [baton_data::Split::Inference; 2]);
    let monitor = trainer.monitor.as_ref().unwrap();
    assert_eq!(monitor.to_string(), "max t2v_metrics@geometric_mean_R1-R5-R10");
    assert!(trainer.init_val);
    let windows = "data_loader.training.sliding_window_stride=12";
    assert!(load(SMALLEST, &[windows]).err().unwrap().contains("only inference has windows"));
}

#[test]
fn the_original_trainers_loaders_share_their_micro_batches_and_an_image_is_one_frame() {
    let two = r#"{
      "n_gpu": 4,
      "arch": {},
      "data_loader": [
        {"type": "TextVideoDataLoader", "args": {"dataset_name": "ConceptualCaptions3M",
          "data_dir": "cc", "reader": "cv2", "batch_size": 96, "split": "train"}},
        {"type": "TextVideoDataLoader", "args": {"dataset_name": "WebVid", "data_dir": "web",
          "cut": "2M", "batch_size": 18, "split": "train"}}
      ],
      "optimizer": {"args": {"lr": 0.5}},
      "trainer": {"epochs": 1, "monitor": "max val_1_v2t_metrics_R1"}
    }"#;
    let job = load(two, &[]).unwrap();
    let settings = FrozenInTimeConfig::of(&job).unwrap();
    let shapes = settings.loaders().map(|(_, loader)| [loader.batch_size, loader.frames]);
    assert_eq!(Vec::from_iter(shapes), [[32, 1], [6, 4], [24, 1], [6, 4]]);
    assert_eq!(
        (job.pipeline.micro_batches, &settings.validation_loss_pairs[..]),
        (3, &[96, 18][..])
    );
    assert_eq!(job.trainer().monitor.as_ref().unwrap().to_string(), "max v2t_metrics_1@R1");
    let fault = load(two, &["data_loader.1.args.tsfm_params.norm_std=[1,1,1]"]).err().unwrap();
    assert!(fault.contains("`norm_std` of `data_loader.0.args`"), "{fault}");
    load(two, &["data_loader.0.args.dataset_name=ImageDirectory", "data_loader.0.args.data_dir="])
        .unwrap();
}

#[test]
fn each_step_of_the_curriculum_starts_from_the_last() {
    let mut last_run = None;
    for frames in [1, 2, 4] {
        let job = crate::load_shipped(format!("webvid-{frames}f.json"), &[]).unwrap();
        let settings = FrozenInTimeConfig::of(&job).unwrap();
        assert_eq!((settings.training[0].frames, &settings.load_checkpoint), (frames, &last_run));
        last_run = Some(job.run_dir);
    }
}

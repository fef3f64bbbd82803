use baton_runtime::{BiasCorrection, LossScaling};
use baton_stages::gnmt::{self, AttentionType, Beam};
use baton_trainer::Job;
use tch::Kind;

use super::GnmtConfig;

/// Loads the shipped config with these changes.
fn load(changes: &[&str]) -> Result<Job, String> {
    crate::load_shipped("gnmt.json", changes).map_err(|error| error.to_string())
}

fn of(job: &Job) -> &GnmtConfig {
    job.model("GNMT").unwrap()
}

#[test]
fn the_shipped_config_is_the_published_model_and_run() {
    let job = load(&[]).unwrap();
    let GnmtConfig { model, training, validation, inference, optimizer, max_steps, .. } = of(&job);
    assert!((model.encoder.input_dropout - 0.2).abs() < 1e-12);
    let mut published = gnmt::Config::default();
    published.encoder.input_dropout = model.encoder.input_dropout;
    published.decoder.input_dropout = model.encoder.input_dropout;
    assert_eq!(*model, published);
    let shapes = gnmt::model(model).unwrap();
    let sizes = shapes.parameter_shapes().map(|(_, shape)| shape.iter().product::<i64>());
    assert_eq!(sizes.sum::<i64>(), 274_794_497);

    let modes = [training, validation.as_ref().unwrap(), inference];
    assert_eq!(modes.map(|mode| (mode.rows, mode.data.max_length)), [(32, 50), (16, 32), (1, 512)]);
    assert_eq!(modes[1].beam, Beam::GREEDY);
    assert_eq!(modes[2].beam, Beam { width: 10, length_penalty: 1.0 });
    assert_eq!((job.pipeline.micro_batches, *max_steps), (4, Some(340_000)));
    assert_eq!(optimizer.betas, (0.9, 0.999));
    assert_eq!((optimizer.epsilon, optimizer.weight_decay), (1e-8, 0.0));
    assert_eq!(optimizer.bias_correction, BiasCorrection::LearningRate);
    assert_eq!(optimizer.max_gradient_norm, Some(32768.0));
    let trainer = &job.trainer();
    assert_eq!(trainer.validate_every_updates, Some(1000));
    assert_eq!(trainer.save_every_updates, Some(2001));
    assert_eq!((trainer.print_every_updates, trainer.example_every_updates), (Some(48), Some(48)));
}

#[test]
fn exp_decay_gives_the_published_rates() {
    let published = of(&load(&[]).unwrap()).schedule.clone();
    for (step, rate) in [
        (0, 8e-4),
        (186_999, 8e-4),
        (187_000, 4e-4),
        (204_000, 2e-4),
        (323_000, 1.5625e-6),
        (339_999, 1.5625e-6),
        (340_000, 7.8125e-7),
        (356_999, 7.8125e-7),
        (357_000, 5e-7),
    ] {
        assert_eq!(published.rate(step, 1, 1), rate, "step {step}");
    }
    let defaults = r#"lr_policy_params={"learning_rate": 1, "decay_rate": 0.25}"#;
    let smooth = of(&load(&[defaults]).unwrap()).schedule.clone();
    assert_eq!([0, 170_000, 340_000].map(|step| smooth.rate(step, 1, 1)), [1.0, 0.5, 0.25]);
    let length_is_safe =
        |changes| load(changes).unwrap().parsed.keys_safe_to_change.contains(&"max_steps".into());
    let without_period = [defaults];
    assert!(length_is_safe(&[]) && !length_is_safe(&without_period));
    assert_eq!(of(&load(&["lr_policy=fixed_lr"]).unwrap()).schedule.rate(300_000, 1, 1), 8e-4);
}

#[test]
fn loss_scaling_acts_only_in_half_precision() {
    let mixed = load(&["dtype=mixed", "loss_scaling=backoff"]).unwrap();
    assert_eq!(mixed.parsed.precision, Kind::Half);
    assert_eq!(of(&mixed).optimizer.loss_scaling, LossScaling::Backoff);
    let full = load(&["loss_scaling=Backoff"]).unwrap();
    assert_eq!(full.parsed.precision, Kind::Float);
    assert_eq!(of(&full).optimizer.loss_scaling, LossScaling::Static(1.0));
    assert!(full.without_effect.contains(&"loss_scaling".to_owned()));
}

#[test]
fn the_model_comes_from_the_top_level_and_a_repeated_key_that_differs_is_named() {
    let repeated = "infer_params.decoder_params.attention_type".to_owned();
    assert!(!load(&[]).unwrap().without_effect.contains(&repeated));
    let changes =
        ["decoder_params.attention_type=gnmt", "encoder_params.core_cell=tf.nn.rnn_cell.LSTMCell"];
    let job = load(&changes).unwrap();
    let model = &of(&job).model;
    assert_eq!((model.attention, model.encoder.forget_bias), (AttentionType::Gnmt, 1.0));
    assert!(job.without_effect.contains(&repeated));
}

#[test]
fn data_root_goes_before_relative_paths_alone() {
    let source = "train_params.data_layer_params.source_file";
    for (given, expected) in [
        ("a.en", "wmt/a.en"),
        ("/data/a.en", "/data/a.en"),
        ("s3://bucket/a.en", "s3://bucket/a.en"),
        ("$NOT_SET/a.en", "wmt/$NOT_SET/a.en"),
    ] {
        let job = load(&["data_root=wmt", &format!("{source}={given}")]).unwrap();
        assert_eq!(of(&job).training.data.files()[0], (source.to_owned(), expected.into()));
    }
}

#[test]
fn each_fault_names_its_key() {
    for (change, expected) in [
        ("base_params={}", "Move its keys to the top level"),
        ("max_steps=null", "`max_steps` is missing"),
        ("optimizer=Momentum", "`optimizer` must be one of \"Adam\""),
        ("num_gpus=0", "`num_gpus` must be a whole number from 1"),
        (
            "encoder_params.encoder_layers=1",
            "`encoder_params.encoder_layers` must be a whole number from 2",
        ),
        ("encoder_params.core_cell=tf.nn.rnn_cell.GRUCell", "\"LSTMCell\""),
        ("encoder_params.initializer_params.minval=0", "must be minus `maxval`"),
        ("decoder_params.attention_type=luong", "one of \"gnmt\", \"gnmt_v2\""),
        ("decoder_params.GO_SYMBOL=1", "`decoder_params.GO_SYMBOL` must be 2"),
        ("decoder_params.decoder_dp_input_keep_prob=0", "above 0 and at most 1"),
        ("loss_params.do_mask=false", "`loss_params.do_mask` must be true"),
        ("train_params.data_layer_params.src_vocab_file=null", "src_vocab_file` is missing"),
        ("train_params.data_layer_params.delimiter=", "text that is not empty"),
        ("eval_params.data_layer_params.target_file=", "target_file` is missing"),
        ("infer_params.decoder_params.beam_size=4", "The nearest is `beam_width`"),
    ] {
        let fault = load(&[change]).err().unwrap_or_default();
        assert!(fault.contains(expected) && !fault.contains("faults"), "{change}: {fault}");
    }
}

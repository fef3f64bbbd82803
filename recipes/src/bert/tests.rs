use baton_runtime::{BiasCorrection, LossScaling, Optimizer};
use tch::Kind;

use super::*;

fn large(changes: &[&str]) -> Result<Job> {
    crate::load_shipped("bert-large.json", changes)
}

fn phases(job: &Job) -> &[PhaseConfig] {
    &job.model::<BertConfig>(NAME).unwrap().phases
}

#[track_caller]
fn assert_rates(changes: &[&str], phase: usize, expected: &[(u64, f64)]) {
    let schedule = phases(&large(changes).unwrap())[phase].schedule.clone();
    for &(step, rate) in expected {
        let found = schedule.rate(step, 1, 1);
        assert!((found - rate).abs() <= 1e-9 * rate, "{step}: {found}");
    }
}

#[test]
fn the_schedules_give_the_published_rates() {
    let warm_up = [(0, 0.0), (1, 3.2e-8), (6250, 2e-4), (12500, 4e-4)];
    assert_rates(&[], 0, &warm_up);
    assert_rates(&[], 0, &[(13020, 3.96e-4), (125_000, 4.547274067e-5), (152_511, 2.671946406e-5)]);
    assert_rates(&[], 1, &[(75, 5e-6), (150, 1e-5), (300, 9e-6), (7500, 5.726416897e-8)]);
    let squared =
        ["mixed_seq_training.512.lr_schedule=ee", "mixed_seq_training.512.lr_offset=1e-6"];
    assert_rates(&squared, 1, &[(0, 1e-6), (75, 3.5e-6), (300, 1e-5)]);
    let polynomial = ["mixed_seq_training.128.lr_schedule=EP"];
    assert_rates(&polynomial, 0, &[(3125, 5e-5), (12500, 3.24e-4), (62500, 1e-4), (125_000, 0.0)]);
    assert_rates(&["mixed_seq_training.128.warmup_proportion=0"], 0, &[(0, 4e-4), (100_000, 4e-4)]);
}

#[test]
fn the_companions_values_hold_until_a_block_names_an_optimizer() {
    let lamb = r#"mixed_seq_training.512.deepspeed={"train_batch_size": 64, "gradient_accumulation_steps": 8,
      "fp16": {"enabled": true, "loss_scale": 128}, "optimizer": {"type": "lamb", "params": {"max_coeff": 0.3}}}"#;
    let job = large(&[lamb, "deepspeed.train_batch_size=8"]).unwrap();
    let [first, second] = [0, 1].map(|phase| &phases(&job)[phase].engine);
    assert_eq!(
        (job.parsed.precision, first.batch, first.rows, second.batch, second.rows),
        (Kind::Half, 8, 8, 64, 8)
    );
    let numbers =
        |Optimizer { bias_correction, trust_ratio, max_gradient_norm, loss_scaling, .. }| {
            (bias_correction, trust_ratio, max_gradient_norm, loss_scaling)
        };
    assert_eq!(
        numbers(first.optimizer.clone()),
        (BiasCorrection::Off, None, Some(1.0), LossScaling::Dynamic)
    );
    let expected =
        (BiasCorrection::LearningRate, Some(0.01..=0.3), None, LossScaling::Static(128.0));
    assert_eq!(numbers(second.optimizer.clone()), expected);
    assert_eq!((first.uncompressed, second.uncompressed), (Some("OneBitAdam"), None));
    assert_eq!(phases(&large(&[]).unwrap())[1].engine.batch, 4096);
}

#[test]
fn faults_name_their_keys() {
    let cases = [
        (
            "bert_model_config.max_position_embeddings=256",
            "`mixed_seq_training.512` must be named by",
        ),
        ("bert_model_config.num_attention_heads=7", "`bert_model_config.hidden_size` is 1024"),
        ("data.mixed_seq_datasets.128=null", "`data.mixed_seq_datasets.128` names no corpus"),
        (
            "mixed_seq_training.128.decay_step=null",
            "`mixed_seq_training.128.decay_step` is missing",
        ),
        ("mixed_seq_training={}", "has no phase"),
        ("mixed_seq_training.512.deepspeed.bf16.enabled=true", "different precisions"),
        ("deepspeed.optimizer.type=SGD", "`deepspeed.optimizer.type` must be one of"),
        ("deepspeed.train_batch_size=1000000", "limit of 16384 micro-batches"),
        ("use_pretrain=true", "`bert_model_file` is missing"),
    ];
    for (change, expected) in cases {
        let error = large(&[change]).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

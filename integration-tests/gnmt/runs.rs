//! Tests training through the binary. The small config has dropout, clipping and a decaying rate.

use serde_json::{Value, json};

use super::{SCATTERED, with_data};
use crate::memory::check_devices;
use crate::support::{Scratch, column, repository};

/// Returns the weights, and the log without its speeds.
fn result(scratch: &Scratch, run: &str) -> (Vec<u8>, Vec<Value>) {
    (scratch.export(run), scratch.log(run))
}

#[test]
fn every_split_and_a_resume_give_the_same_bits() {
    let scratch = with_data();
    let train = |run: &str, split: &str| {
        check_devices(&scratch.json(&format!("train small.json --threads 1 --out {run} {split}")));
        result(&scratch, run)
    };
    let first = train("first", "--devices 1");
    assert!(column(&scratch.updates("first"), "/grad_norm")[0] > 0.2, "nothing was clipped");
    let splits: [&str; 4] = [
        "--devices 2 --schedule 1f1b --set pipeline.batches_per_step=1",
        &format!("--devices 4 --schedule zero-bubble {SCATTERED}"),
        &format!("--devices 2 --schedule gpipe --set pipeline.recompute=always {SCATTERED}"),
        &format!("--processes 2 --devices 1 {SCATTERED}"),
    ];
    for (index, split) in splits.into_iter().enumerate() {
        assert!(train(&index.to_string(), split) == first, "{split} gives other bits");
    }
    train("resumed", "--max-updates 3 --devices 2");
    // A run reads its own vocabularies.
    scratch.write("data/vocab.en", "e\nd\nc\nb\na\n");
    train("resumed", &format!("--resume --max-updates 6 {SCATTERED}"));
    assert!(train("resumed", "--resume --devices 1") == first, "a resume gives other bits");
}

#[test]
fn the_step_keys_set_the_rates_the_validations_the_saves_and_the_lines() {
    let scratch = with_data();
    let keys = "--set save_checkpoint_steps=3 --set print_loss_steps=5 --set print_samples_steps=4 --set trainer.keep_last=9";
    let log = scratch.succeeds(&format!("train small.json {keys}")).stderr;
    assert!(log.contains("Training has 42 pairs, and leaves out 7 over `max_length` (8)"), "{log}");
    assert!(log.contains("Validation has 12 pairs, and leaves out 2 over"), "{log}");
    let lines = ["Update 5/10", "Update 10/10", "samples/s,", "guesses:"];
    assert_eq!(lines.map(|line| log.matches(line).count()), [1, 1, 2, 2], "{log}");

    let updates = scratch.updates("run");
    assert_eq!(column(&updates, "/samples"), [12, 12, 12, 6, 12, 12, 12, 6, 12, 12].map(f64::from));
    let rates = [0.04, 0.04, 0.04, 0.04, 0.04, 0.02, 0.02, 0.02, 0.01, 0.01];
    assert_eq!(column(&updates, "/lr"), rates);
    let validations = scratch.validations("run");
    assert_eq!(column(&validations, "/update"), [4.0, 8.0, 10.0]);
    assert_eq!(std::fs::read_dir(scratch.path("run/checkpoints")).unwrap().count(), 4);

    let scored = scratch.json("eval run --devices 2");
    assert_eq!((&scored["items"], &scored["metrics"]), (&12.into(), &validations[2]["metrics"]));
}

#[test]
fn the_loss_is_per_token_of_the_update_however_that_is_cut() {
    let scratch = with_data();
    let exact = "--set max_steps=3 --set eval_params=null --set encoder_params.encoder_dp_input_keep_prob=1 \
                 --set decoder_params.decoder_dp_input_keep_prob=1 --set decoder_params.decoder_dp_output_keep_prob=1";
    let cuts = ["--set num_gpus=1 --set batch_size_per_gpu=12", "--replicas 2 --devices 2"];
    let [whole, shared] = [0, 1].map(|run| {
        scratch.json(&format!("train small.json {exact} {} --out {run}", cuts[run]));
        column(&scratch.updates(&run.to_string()), "/loss")
    });
    assert_eq!((whole.len(), shared.len()), (3, 3));
    assert!(whole.iter().zip(&shared).all(|(a, b)| (a - b).abs() < 1e-4), "{whole:?} {shared:?}");
}

#[test]
fn updates_that_overflow_count_neither_as_steps_nor_for_the_rate() {
    let scratch = with_data();
    let mixed = "--set dtype=mixed --set loss_scaling=Backoff --set pipeline.force_precision=true";
    scratch.json(&format!("train small.json {mixed} --set max_steps=6 --set eval_steps=100"));
    let updates = scratch.updates("run");
    assert_eq!(updates[0]["loss_scale"], json!(16_777_216.0));
    assert_eq!(updates[0]["skipped"], true);
    let applied: Vec<_> = updates.into_iter().filter(|line| line["skipped"] == false).collect();
    assert_eq!(column(&applied, "/lr"), [0.04, 0.04, 0.04, 0.04, 0.04, 0.02]);
}

#[test]
fn files_as_windows_saves_them_give_the_same_run() {
    let scratch = with_data();
    for (set, language) in
        ["train", "test", "vocab"].into_iter().flat_map(|set| [(set, "en"), (set, "de")])
    {
        let text = scratch.text(&format!("data/{set}.{language}")).replace('\n', "\r\n");
        let ending = if language == "de" { "\r\n" } else { "" };
        scratch.write(&format!("saved/{set}.{language}"), format!("\u{feff}{text}{ending}"));
    }
    let [clean, saved] = ["data", "saved"].map(|root| {
        let run = format!("of-{root}");
        scratch.json(&format!(
            "train small.json --set max_steps=4 --set data_root={root} --out {run}"
        ));
        (result(&scratch, &run), scratch.json(&format!("translate {run}"))["translations"].take())
    });
    assert!(clean == saved);
}

#[test]
fn the_shared_commands_work_without_data() {
    let scratch = with_data();
    let sizes = scratch.json("check small.json")["sizes"].take();
    assert_eq!(sizes["the size of the training set"], 42);
    assert_eq!(sizes["the size of the target vocabulary"], 9);
    scratch.link("tiny.json", &repository("configs/gnmt-tiny.json"));
    let small = "--set batch_size_per_gpu=4 --set eval_params.batch_size_per_gpu=4";
    scratch.json(&format!("tune tiny.json {small} --devices 2 --out tuned.json"));
    assert!(scratch.json("plan tuned.json")["update_seconds"].as_f64() > Some(0.0));
    let bench = scratch.json("bench tuned.json --updates 1");
    assert!(bench["samples_per_second"].as_f64() > Some(0.0));
    scratch.link("gnmt.json", &repository("configs/gnmt.json"));
    let budget = scratch.json("budget gnmt.json --throughput 100 --device-share 4");
    assert_eq!(budget["samples"], 340_000.0 * 128.0);
}

#[test]
fn decoding_keeps_to_its_predicted_memory_with_any_beam() {
    let scratch = Scratch::new();
    scratch.link("tiny.json", &repository("configs/gnmt-tiny.json"));
    let layers =
        r#"{"src_embed":0,"encoder":[0,1],"tgt_embed":1,"attention":2,"decoder":3,"projection":3}"#;
    let train = format!(
        "train tiny.json --max-updates 1 --devices 4 --set pipeline.pipelined_layers={layers} \
         --set pipeline.batches_per_step=8 --set batch_size_per_gpu=8 \
         --set eval_params.batch_size_per_gpu=32 --set eval_params.data_layer_params.pairs=256 \
         --set eval_params.data_layer_params.shortest=12"
    );
    // The encoder would run ahead of the decoder, if the budget let it.
    check_devices(&scratch.json(&format!("{train} --device-memory 1000KiB --out greedy")));
    // With the penalty, an untrained model's searches go on with a full beam.
    let wide = r#"--set eval_params.decoder_params={"beam_width":32,"length_penalty":1}"#;
    check_devices(&scratch.json(&format!("{train} {wide} --out wide")));
}

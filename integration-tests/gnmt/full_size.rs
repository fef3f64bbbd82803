//! Runs the shipped configs. The published model needs about 7 GiB of memory.

use std::collections::BTreeSet;

use baton_runtime::TensorFile;

use crate::memory::check_devices;
use crate::support::{Scratch, column, repository, sample};

#[test]
#[ignore = "full size"]
fn the_tiny_config_learns_to_reverse_strings() {
    let scratch = Scratch::new();
    scratch.link("tiny.json", &repository("configs/gnmt-tiny.json"));
    let summary = scratch.json("train tiny.json --out run");
    println!("{summary}");
    assert!(summary["metrics"]["translation"]["BLEU"].as_f64() >= Some(90.0));
    scratch.write("digits", "3 1 4 1 5 9 2 6\n\n2 7 1 8\n");
    assert_eq!(scratch.succeeds("translate run digits").stdout, "6 2 9 5 1 4 1 3\n\n8 1 7 2\n");
}

#[test]
#[ignore = "full size"]
fn the_published_model_trains_on_news_over_four_logical_devices() {
    let scratch = Scratch::new();
    scratch.link("gnmt.json", &repository("configs/gnmt.json"));
    let mut words = BTreeSet::new();
    for language in ["en", "de"] {
        let training = format!("wmt/train.tok.clean.bpe.32000.{language}");
        scratch.link(&training, &sample(&format!("text/ntrex.{language}")));
        let text = scratch.text(&training);
        words.extend(text.split_ascii_whitespace().map(str::to_owned));
        let first: String = text.split_inclusive('\n').take(4).collect();
        scratch.write(&format!("wmt/newstest2013.tok.bpe.32000.{language}"), first);
    }
    // Spare pieces bring it to the published size.
    let pieces = words.into_iter().chain((0..).map(|spare| format!("spare{spare}@@")));
    let vocabulary = pieces.take(32_764).map(|piece| piece + "\n").collect::<String>();
    scratch.write("wmt/vocab.bpe.32000", vocabulary);

    let (summary, bytes) = scratch.json_and_memory(
        "train gnmt.json --set data_root=wmt --set batch_size_per_gpu=2 --set pipeline.num_devices=4 --max-updates 3 --out run",
    );
    println!("{summary}\n{} MiB", bytes >> 20);
    check_devices(&summary);
    assert_eq!(summary["devices"].as_array().unwrap().len(), 4);
    let weights = scratch.path(summary["checkpoint"].as_str().unwrap()).join("weights.safetensors");
    let shapes = TensorFile::open(&weights).unwrap().shapes();
    let parameters = shapes.values().map(|shape| shape.iter().product::<i64>()).sum::<i64>();
    assert_eq!(parameters, 274_794_497);
    let updates = scratch.updates("run");
    println!("{updates:?}");
    assert_eq!(column(&updates, "/samples"), [8.0; 3]);
    for update in &updates {
        assert!(update["skipped"] == false && update["grad_norm"].as_f64() > Some(0.0));
    }
    assert!(summary["metrics"]["validation"]["loss"].as_f64().is_some_and(f64::is_finite));

    scratch.write("sentence", "Good morning\n");
    assert_eq!(scratch.succeeds("translate run sentence").stdout.lines().count(), 1);
}

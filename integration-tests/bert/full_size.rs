//! Holds the BERT runs that take minutes.

use std::collections::HashMap;
use std::fs;
use std::sync::Arc;

use baton_recipes::bert::corpus::{Corpus, Mix, Sampling, WordPieces, held_out};
use baton_stages::bert::Sequence;
use serde_json::json;

use super::{on_corpus, scratch};
use crate::support::{column, sample};

#[test]
#[ignore = "trains for a minute"]
fn the_tiny_config_learns_its_corpus() {
    let scratch = scratch();
    let summary = scratch.json("train bert.json --out run");
    let first = &scratch.validations("run")[0]["metrics"]["length_24"];
    let last = &summary["metrics"]["length_48"];
    println!("{first}\n{last}");
    assert!(last["loss"].as_f64().unwrap() < 0.3 * first["loss"].as_f64().unwrap());
}

#[test]
#[ignore = "needs BATON_SAMPLES, the Hugging Face hub and 10 GiB of memory"]
fn the_published_large_model_trains_in_both_phases_on_four_devices() {
    let scratch = scratch();
    scratch.link("large.json", &sample("configs/target/bert_large.json"));
    scratch.link("text", &sample("text"));
    let corpora = json!({"wiki": "text/ntrex.en", "books": "text/shakespeare.txt"});
    let batch = json!({"train_batch_size": 4, "train_micro_batch_size_per_gpu": 1});
    let settings = [
        format!("data.mixed_seq_datasets={}", json!({"128": corpora, "512": corpora})),
        format!("validation={}", json!({"path": "text/ntrex.en", "max_samples": 2})),
        format!("deepspeed={batch}"),
        "mixed_seq_training.128.total_training_steps=3".to_owned(),
        "mixed_seq_training.512.total_training_steps=2".to_owned(),
        "pipeline.num_devices=4".to_owned(),
        "trainer.save_period=9".to_owned(),
    ];
    let finished =
        scratch.run(&format!("train large.json --out run --set {}", settings.join(" --set ")));
    println!("{}{}", finished.stderr, finished.stdout);
    assert_eq!(finished.status, Some(0));
    assert!(finished.stderr.contains("336,234,306 parameters on 4 logical devices"));
    let updates = scratch.updates("run");
    assert!(updates.len() == 5 && updates.iter().all(|line| line["skipped"] == false));
    // Chance is ln 30,528 + ln 2.
    assert!((column(&updates, "/loss")[0] - 11.02).abs() < 1.0);
}

/// Returns the `count` commonest words. Each punctuation mark counts as a word.
fn commonest_words(text: &str, count: usize) -> Vec<String> {
    let set_apart = |letter: char| match letter.is_ascii_punctuation() {
        true => vec![' ', letter, ' '],
        false => vec![letter],
    };
    let spaced: String = text.to_lowercase().chars().flat_map(set_apart).collect();
    let mut counts: HashMap<&str, i64> = HashMap::new();
    spaced.split_whitespace().for_each(|word| *counts.entry(word).or_default() += 1);
    let mut words: Vec<_> = counts.into_iter().collect();
    words.sort_by_key(|&(word, count)| (-count, word));
    words.into_iter().take(count).map(|(word, _)| word.to_owned()).collect()
}

fn shown_as_mask(sequences: &[Sequence], mask: u32) -> Vec<usize> {
    let of_one = |one: &Sequence| {
        let hidden = one.masks.iter().filter(|&&(position, _)| one.ids[position] == mask);
        hidden.map(|&(_, id)| id as usize).collect::<Vec<_>>()
    };
    sequences.iter().flat_map(of_one).collect()
}

#[test]
#[ignore = "needs BATON_SAMPLES, and trains for two minutes"]
fn a_small_model_beats_the_unigram_loss_on_held_out_shakespeare() {
    let (scratch, text) = (scratch(), fs::read_to_string(sample("text/shakespeare.txt")).unwrap());
    let (training, rest) = text.split_at(text[..text.len() * 9 / 10].rfind("\n\n").unwrap());
    let special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"].map(String::from);
    scratch
        .write("vocab.txt", [&special[..], &commonest_words(training, 1995)].concat().join("\n"));
    scratch.write("train.txt", training);
    scratch.write("held-out.txt", rest);
    let settings = "--set bert_token_file=vocab.txt --set mixed_seq_training.48=null \
                    --set mixed_seq_training.24.total_training_steps=2500 --set mixed_seq_training.24.decay_step=1000 \
                    --set validation.path=held-out.txt --set validation.max_samples=8192";
    let summary =
        scratch.json(&format!("train bert.json {} {settings} --out run", on_corpus("train.txt")));

    // The unigram model counts the targets of training, and is scored on the model's positions.
    let pieces = Arc::new(WordPieces::open(scratch.path("vocab.txt").to_str().unwrap()).unwrap());
    let [training, rest] = ["train.txt", "held-out.txt"]
        .map(|name| Arc::new(Corpus::open(&scratch.path(name)).unwrap()));
    let (sampling, mut counts) = (Sampling::new(0, 24, 80), vec![1.0; pieces.size()]);
    for epoch in 0..3 {
        let mix = Mix::open(std::slice::from_ref(&training), &pieces, sampling, epoch, 32).unwrap();
        let mix = Arc::new(mix);
        for update in mix.updates(0, 0).map(Result::unwrap) {
            shown_as_mask(&update, pieces.mask()).into_iter().for_each(|id| counts[id] += 1.0);
        }
    }
    let targets = shown_as_mask(&held_out(&rest, &pieces, sampling, 8192).unwrap(), pieces.mask());
    let total: f64 = counts.iter().sum();
    let unigram =
        targets.iter().map(|&id| (total / counts[id]).ln()).sum::<f64>() / targets.len() as f64;
    let loss = summary["metrics"]["length_24"]["mask_loss"].as_f64().unwrap();
    println!("{loss:.3} against the unigram model's {unigram:.3}, on {} positions", targets.len());
    assert!(loss < unigram - 0.2);
}

#[test]
#[ignore = "writes and reads 2 GiB"]
fn memory_does_not_grow_with_the_corpus() {
    let scratch = scratch();
    let line = "the red fox lives by the wood , and rain falls on the marsh all day .\n";
    let document = line.repeat(20) + "\n";
    scratch.write("part.txt", document.repeat((32 << 20) / document.len()));
    let [small, large] = [2, 64].map(|parts| {
        (0..parts).for_each(|part| {
            scratch.link(&format!("{parts}/{part}.txt"), &scratch.path("part.txt"))
        });
        let corpus = on_corpus(&parts.to_string());
        let train = format!("train bert.json {corpus} --max-updates 1 --out run-{parts}");
        scratch.json_and_memory(&train).1
    });
    println!("{} MiB for 64 MiB of text, and {} MiB for 2 GiB", small >> 20, large >> 20);
    assert!(large < small + (64 << 20));
}

//! Checks GNMT against the published config, sacreBLEU and PyTorch.

use std::fs;

use baton_runtime::TensorFile;
use baton_stages::bleu::Bleu;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::Value;

use crate::support::{Scratch, assert_within, fixture, oracle, read_json, repository, sample};

#[test]
#[ignore = "needs BATON_SAMPLES"]
fn the_shipped_config_has_every_key_and_value_of_the_published_excerpt() {
    let shipped = read_json(&repository("configs/gnmt.json"));
    let excerpt = fs::read_to_string(sample("configs/target/en-de-gnmt-like-4GPUs.txt")).unwrap();
    let (mut blocks, mut compared) = (vec![&shipped], 0);
    for line in excerpt.lines().map(|line| line.trim().trim_end_matches(',')) {
        match line.strip_prefix('"').and_then(|line| line.split_once("\": ")) {
            Some((key, "{")) => blocks.push(&blocks[blocks.len() - 1][key]),
            Some((key, python)) => {
                let is_boolean = matches!(python, "True" | "False");
                let json = if is_boolean { python.to_lowercase() } else { python.to_owned() };
                let value = serde_json::from_str(&json).unwrap_or_else(|_| Value::from(python));
                assert_eq!(blocks[blocks.len() - 1][key], value, "{key}");
                compared += 1;
            }
            None if line == "}" => drop(blocks.pop()),
            None => {}
        }
    }
    assert_eq!(compared, 41);
}

#[test]
#[ignore = "needs BATON_SAMPLES and BATON_ORACLE_PYTHON"]
fn bleu_is_that_of_sacrebleu_on_perturbed_news() {
    let scratch = Scratch::new();
    scratch.link("references", &sample("text/ntrex.de"));
    let (references, mut random) = (scratch.text("references"), ChaCha8Rng::seed_from_u64(0));
    // These are the chances that a word is left out, said twice, or swapped with the one before.
    let copies = [
        ("same", [0.0; 3]),
        ("shorter", [0.2, 0.0, 0.05]),
        ("longer", [0.02, 0.2, 0.2]),
        ("poor", [0.6, 0.1, 0.5]),
    ];
    let ours = copies.map(|(name, [lost, doubled, swapped])| {
        let (mut bleu, mut copy) = (Bleu::default(), String::new());
        for reference in references.lines() {
            let mut words = Vec::new();
            for word in reference.split(' ') {
                let is_lost = random.random_bool(lost);
                let times = if is_lost { 0 } else { 1 + usize::from(random.random_bool(doubled)) };
                let place = words.len().saturating_sub(random.random_bool(swapped).into());
                words.splice(place..place, vec![word; times]);
            }
            bleu.add(&words.join(" "), reference);
            copy += &(words.join(" ") + "\n");
        }
        scratch.write(name, copy);
        bleu.score()
    });
    let files = ["references", "same", "shorter", "longer", "poor"].map(|name| scratch.path(name));
    let theirs: [f64; 4] =
        serde_json::from_str(&oracle("bleu.py", &files.each_ref().map(|file| file as _))).unwrap();
    println!("{ours:?}\n{theirs:?}");
    assert!(ours.iter().zip(theirs).all(|(ours, theirs)| (ours - theirs).abs() < 1e-9));
    assert!(ours.is_sorted_by(|a, b| a > b) && ours[3] > 0.0);
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn the_fixtures_are_what_their_generator_writes() {
    let scratch = Scratch::new();
    oracle("gnmt.py", &[&scratch.path("")]);
    let sentences = fs::read_to_string(fixture("gnmt/sentences.json")).unwrap();
    assert_eq!(scratch.text("sentences.json"), sentences);
    for file in ["weights.safetensors", "expected.safetensors"] {
        let [fresh, kept] = [scratch.path(file), fixture("gnmt").join(file)]
            .map(|path| TensorFile::open(&path).unwrap());
        assert_eq!(fresh.shapes(), kept.shapes());
        for name in kept.shapes().keys() {
            assert_within(1e-6, &fresh.read(name).unwrap(), &kept.read(name).unwrap(), name);
        }
    }
}

//! Tests BERT through the binary.

use std::fs;

use serde_json::json;

use super::{on_corpus, scratch};
use crate::support::{Scratch, column, fixture, sample};

/// Sets up twelve updates, with dropout, over a few epochs of `text`: the first phase ends by its
/// epochs, and the second by its steps.
fn short_run() -> (Scratch, String) {
    let scratch = scratch();
    scratch.write("text/a.txt", text(0..3));
    scratch.write("text/more/b.txt", text(3..4));
    let settings = [
        "mixed_seq_training.24.num_epochs=2",
        "mixed_seq_training.24.total_training_steps=20",
        "mixed_seq_training.48.total_training_steps=4",
        "bert_model_config.hidden_dropout_prob=0.1",
        "bert_model_config.attention_probs_dropout_prob=0.1",
        "deepspeed.train_batch_size=14",
        "deepspeed.train_micro_batch_size_per_gpu=4",
        "validation.max_samples=10",
    ];
    let settings = settings.map(|setting| format!("--set {setting}")).join(" ");
    (scratch, format!("train bert.json --threads 1 {settings} {}", on_corpus("text")))
}

fn text(documents: std::ops::Range<usize>) -> String {
    let document = |number: usize| {
        let animal = ["fox", "owl", "hare", "toad"][number];
        format!("The red {animal} lives by the wood.\nA {animal} sleeps all day.\n").repeat(2)
            + "\n"
    };
    documents.map(document).collect()
}

#[test]
fn each_phase_has_its_own_end_warm_up_and_validation() {
    let (scratch, train) = short_run();
    let summary = scratch.json(&format!("{train} --out run"));
    let updates = scratch.updates("run");
    let (first, second): (Vec<_>, Vec<_>) =
        updates.iter().cloned().partition(|line| line["phase"] == "length 24");
    assert_eq!([&first[first.len() - 1]["epoch"], &second[0]["epoch"]], [2, 3]);
    assert_eq!(second.len(), 4);
    assert!(first.len() < 20 && summary["updates"] == updates.len());
    assert_eq!(column(&first[..3], "/lr"), [0.0, 1.5e-3, 3e-3]);
    assert_eq!(column(&second[..3], "/lr"), [0.0, 2e-3 * 0.5625, 2e-3 * 0.25]);
    let groups = |line: &serde_json::Value| {
        line["metrics"].as_object().unwrap().keys().cloned().collect::<String>()
    };
    let validated: Vec<_> = scratch.validations("run").iter().map(groups).collect();
    assert_eq!(validated[..4], ["length_24", "length_24", "length_24", "length_48"]);

    // The run's folder is enough.
    fs::remove_dir_all(scratch.path("text")).unwrap();
    let scored = scratch.json("eval run --threads 1");
    assert_eq!(groups(&scored), "length_24length_48");
    assert_eq!(scored["metrics"]["length_48"], summary["metrics"]["length_48"]);
    for device in summary["devices"].as_array().unwrap() {
        let bytes = |key: &str| device[key].as_u64().unwrap();
        assert!(bytes("peak_bytes") <= bytes("predicted_bytes"), "{device}");
    }
    let exported = scratch.export("run");
    scratch.json(
        "train bert.json --set load_checkpoint=exported.safetensors --max-updates 0 --out next",
    );
    assert!(scratch.export("next") == exported);
}

#[test]
fn every_split_and_resume_gives_the_same_bits() {
    let (scratch, train) = short_run();
    let lamb = r#"{"train_batch_size": 10, "train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "Lamb"}}"#;
    scratch.write("lamb.json", lamb);
    let train = format!("{train} --deepspeed-config 48=lamb.json");
    let placed = |layers| {
        format!(r#"--set pipeline.pipelined_layers={{"embeddings":0,"layers":{layers},"heads":2}}"#)
    };
    let splits = [
        "--devices 1".to_owned(),
        format!("{} --devices 3 --schedule 1f1b", placed("[0,1,2]")),
        format!(
            "{} --devices 2 --schedule gpipe --set pipeline.recompute=always",
            placed("[2,0,1]")
        ),
        format!("{} --devices 1 --processes 3 --schedule zero-bubble", placed("[1,1,0]")),
    ];
    let result = |run: &str| (scratch.export(run), scratch.log(run));
    let updates =
        scratch.json(&format!("{train} {} --out 0", splits[0]))["updates"].as_u64().unwrap();
    for (index, split) in splits.iter().enumerate().skip(1) {
        scratch.json(&format!("{train} {split} --out {index}"));
        assert!(result(&index.to_string()) == result("0"), "{split}");
    }
    // The stops lie within an epoch, between the phases, within the second, and at the end.
    for (stop, split) in [1, updates - 4, updates - 3, 99].into_iter().zip(splits.iter().rev()) {
        let summary =
            scratch.json(&format!("{train} {split} --out resumed --resume --max-updates {stop}"));
        assert_eq!(summary["updates"], stop.min(updates));
        assert_eq!(summary["changes"], json!([]));
    }
    assert!(result("resumed") == result("0"));

    let [together, apart] = ["--devices 2", "--devices 1 --processes 2"].map(|machine| {
        scratch.json(&format!("{train} {machine} --replicas 2 --out replicas{}", machine.len()));
        result(&format!("replicas{}", machine.len()))
    });
    assert!(together == apart);
    let [one, two] = ["0", "replicas11"].map(|run| column(&scratch.updates(run), "/loss"));
    assert!(one.iter().zip(two).all(|(one, two)| (one - two).abs() < 1e-4 * one));
}

#[test]
fn phases_that_end_within_an_epoch_keep_their_best_and_are_found_again_by_name() {
    let scratch = scratch();
    let steps =
        [24, 48].map(|length| format!("--set mixed_seq_training.{length}.total_training_steps=3"));
    let train = format!(
        "train bert.json {} --set validation.max_samples=8 --set trainer.validate_every_updates=2",
        steps.join(" ")
    );
    scratch.json(&format!("{train} --out whole"));
    assert_eq!(column(&scratch.validations("whole"), "/update"), [0.0, 2.0, 3.0, 4.0, 6.0]);
    scratch.json(&format!("{train} --out parts --max-updates 5"));
    let without_its_phase =
        format!("{train} --out parts --resume --set mixed_seq_training.48=null");
    scratch.fails(&without_its_phase, 2, &["is at length 48"]);
    scratch.json(&format!("{train} --out parts --resume --set mixed_seq_training.24=null"));
    assert!(scratch.export("parts") == scratch.export("whole"));

    // Its last weights are saved before they are scored, as when a signal ends that validation.
    scratch.json(&format!("{train} --out late --set validation=null"));
    let mut config = scratch.document("late/config.json");
    (config["validation"], config["trainer"]["monitor"]) =
        (json!({"path": "synthetic", "max_samples": 8}), json!("min length_48@loss"));
    scratch.write("monitored.json", config.to_string());
    scratch.json("train monitored.json --out late --resume");
    assert!(scratch.export("late --best") == scratch.export("whole"));
}

#[test]
fn crlf_gives_the_same_result_as_lf() {
    let (scratch, train) = short_run();
    let words = "[PAD] [UNK] [CLS] [SEP] [MASK] the a red fox owl live ##s sleep all day ."
        .replace(' ', "\n");
    let [unix, windows] = [("", "\n"), ("\u{feff}", "\r\n")].map(|(mark, end)| {
        for (file, contents) in [("text/a.txt", &text(0..3)), ("vocab.txt", &words)] {
            scratch.write(file, format!("{mark}{}", contents.replace('\n', end)));
        }
        let run = end.len().to_string();
        scratch
            .json(&format!("{train} --set bert_token_file=vocab.txt --max-updates 3 --out {run}"));
        scratch.export(&run)
    });
    assert!(unix == windows);
}

#[test]
fn both_forms_of_the_published_shards_give_the_same_run() {
    let (scratch, train) = short_run();
    let [separated, offsets] = ["separated", "offsets"].map(|form| {
        scratch.link(&format!("{form}/shard_0"), &fixture(&format!("bert/shards/{form}")));
        let corpus = on_corpus(form);
        scratch.json(&format!("{train} {corpus} --set validation.path={form} --out run-{form}"));
        scratch.log(&format!("run-{form}"))
    });
    assert_eq!(separated, offsets);
    // 24 pairs give one whole update of 14 to an epoch.
    assert_eq!(column(&scratch.updates("run-offsets"), "/epoch"), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);

    scratch.write("vocab.txt", "[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\n");
    let check = format!("check bert.json {}", on_corpus("offsets"));
    assert_eq!(scratch.json(&check)["ok"], true);
    let parts = ["shard_0: pair 0", "\"red\""];
    scratch.fails(&format!("{check} --set bert_token_file=vocab.txt"), 2, &parts);
    let check = format!("check bert.json {}", on_corpus("broken"));
    let arrays = ["data", "instance_offsets", "is_next"];
    let read = |name| fs::read(fixture(&format!("bert/shards/separated/{name}.npy"))).unwrap();
    arrays.into_iter().for_each(|name| scratch.write(&format!("broken/{name}.npy"), read(name)));
    scratch.fails(&check, 2, &["broken: this shard has no tokens_split.npy"]);
    scratch.write("broken/tokens_split.npy", read("instance_offsets"));
    scratch.fails(&check, 2, &["25, 25 and 24"]);
    scratch.write("broken/tokens_split.npy", &read("tokens_split")[..150]);
    scratch.fails(&check, 2, &["tokens_split.npy: cannot read the array"]);
}

#[test]
fn bad_text_and_vocabularies_are_named() {
    let scratch = scratch();
    let train = format!("train bert.json {}", on_corpus("text"));
    scratch.fails(&train, 2, &["`data.mixed_seq_datasets.24.animals`: text does not exist"]);
    scratch.write("text/a.txt", "\n\nTitle\n");
    scratch.fails(&train, 2, &["24.animals`: text: the corpus is empty"]);
    scratch.write("text/b.txt", b"the red fox\nthe caf\xe9 owl\n");
    scratch.fails(&train, 2, &["b.txt, line 2", "UTF-8"]);
    let with_vocabulary = "train bert.json --set bert_token_file=vocab.txt";
    scratch.fails(with_vocabulary, 2, &["`bert_token_file`: vocab.txt: No such file"]);
    scratch.write("vocab.txt", "[UNK]\n[CLS]\n[SEP]\n");
    scratch.fails(with_vocabulary, 2, &["vocab.txt: it has no [MASK]"]);
    scratch.fails("eval bert.json --set validation=null", 2, &["`validation.path`: it is missing"]);
    assert!(!scratch.path("exps").exists());
}

#[test]
fn it_can_be_planned_tuned_timed_and_budgeted() {
    let scratch = scratch();
    assert!(scratch.json("plan bert.json --devices 2")["update_seconds"].as_f64() > Some(0.0));
    scratch.json("tune bert.json --devices 2 --out tuned.json");
    for mode in ["", "--inference --tokens 8..24"] {
        let bench = scratch.json(&format!("bench tuned.json --updates 1 {mode}"));
        assert!(bench["samples_per_second"].as_f64() > Some(0.0));
    }
    assert_eq!(scratch.json("bench tuned.json --loader --updates 2")["samples"], 64);
    assert_eq!(scratch.json("budget tuned.json")["samples"], 1300.0 * 32.0);
    scratch.fails("translate bert.json", 2, &["is for GNMT", "describes BERT"]);
}

#[test]
#[ignore = "needs BATON_SAMPLES"]
fn the_published_configs_load_unedited() {
    let scratch = scratch();
    scratch.link("large.json", &sample("configs/target/bert_large.json"));
    scratch.link("more", &sample("configs/siblings/bing_bert"));
    let lamb = "--deepspeed-config 128=more/deepspeed_bsz64k_lamb_config_seq128.json \
                --deepspeed-config 512=more/deepspeed_bsz32k_lamb_config_seq512.json";
    let cases = [
        ("large.json".to_owned(), 132_500.0 * 4096.0),
        ("more/bert_base.json --deepspeed-config more/deepspeed_bsz4k_onebitadam_config_seq128_nccl.json".to_owned(), 132_500.0 * 4096.0),
        (format!("more/bert_large_lamb.json {lamb}"), 7500.0 * (65536.0 + 32768.0)),
    ];
    for (config, samples) in cases {
        let budget = scratch.json(&format!("budget {config} --throughput 1 --devices 1"));
        assert_eq!(budget["samples"], samples);
    }
    let parts = ["5 faults", "bnorick_format/128/wiki_pretrain does not exist"];
    scratch.fails("train large.json", 2, &parts);
}

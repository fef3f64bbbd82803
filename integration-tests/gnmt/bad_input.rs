//! Each fault in the data or the command ends with status 2, and a message that names the cause.

use super::with_data;
use crate::support::repository;

const TRAINING: &str = "train_params.data_layer_params";

#[test]
fn faults_in_the_data_are_named_before_a_run_begins() {
    let scratch = with_data();
    scratch.write("data/longer", scratch.text("data/train.de") + "x y\n");
    scratch.write("data/empty", "");
    scratch.write("data/counts", "a 12\nb 7\n");
    scratch.write("data/latin-1", b"a\ncaf\xe9\n");
    scratch.write("data/long", "a b c d e a b\n".repeat(49));
    let cases: [(_, &[_]); 8] = [
        ("target_file=longer", &["same number of lines", "train.en has 49", "longer has 50"]),
        ("source_file=empty", &["empty: the corpus is empty"]),
        ("source_file=long", &["no pair to use", "49 over `max_length` (8"]),
        ("source_file=latin-1", &["latin-1, line 2", "UTF-8"]),
        ("source_file=.", &["not a regular file"]),
        ("src_vocab_file=absent", &["src_vocab_file`: data/absent does not exist", "--set"]),
        ("tgt_vocab_file=empty", &["tgt_vocab_file", "the vocabulary is empty"]),
        ("tgt_vocab_file=counts", &["counts, line 1", "a tab before any count"]),
    ];
    for (change, parts) in cases {
        scratch.fails(&format!("train small.json --set {TRAINING}.{change}"), 2, parts);
    }
    assert!(!scratch.path("run/config.json").exists());
    let parts = ["`eval_params`", "nothing to score"];
    scratch.fails("eval small.json --set eval_params=null", 2, &parts);
}

#[test]
fn the_published_config_asks_for_its_data_and_its_python_form_for_the_conversion() {
    let scratch = with_data();
    scratch.link("gnmt.json", &repository("configs/gnmt.json"));
    scratch.fails("train gnmt.json", 2, &["6 faults", "vocab.bpe.32000 does not exist"]);
    scratch.write("en-de.py", "base_model = Text2Text\n\nbase_params = {\n  \"num_gpus\": 4,\n}\n");
    scratch.fails("train en-de.py", 2, &["Python", "docs/gnmt.md"]);
}

#[test]
fn translate_replaces_nothing_that_it_needs_and_refuses_another_model() {
    let scratch = with_data();
    scratch.json("train small.json --max-updates 0");
    for out in ["data/test.en", "data/vocab.de", "run/text/source.vocab", "run/split.json"] {
        let before = scratch.text(out);
        scratch.fails(&format!("translate run --out {out}"), 2, &[out, "with --out"]);
        assert_eq!(scratch.text(out), before);
    }
    scratch.fails("translate run --out data", 2, &["data exists"]);
    scratch.fails("translate run absent.en", 2, &["absent.en"]);
    scratch.fails("translate run --beam-width 0", 2, &["1..=1024"]);
    scratch.fails("translate run --length-penalty nan", 2, &["a number from 0"]);
    scratch.fails("translate TINY", 2, &["this command is for GNMT"]);
    scratch.write("empty.json", "{}");
    scratch.fails("plan small.json --deepspeed-config empty.json", 2, &["is for BERT"]);
    let wider = "--set decoder_params.attention_layer_size=9";
    scratch.fails(&format!("translate run {wider}"), 2, &["do not fit", "`attention.bias` is [8]"]);
}

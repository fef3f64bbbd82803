//! Tests `baton translate`, and BLEU through `baton eval`.

use std::fs::{self, File};
use std::process::Command;

use super::{SCATTERED, with_data};
use crate::support::{BATON, Finished, Scratch};

/// Makes a folder with a run whose untrained model gives long outputs, and another for every source.
fn with_run() -> Scratch {
    let scratch = with_data();
    scratch.json("train small.json --max-updates 0 --set eval_steps=null");
    scratch
}

fn piped(scratch: &Scratch, input: &str, command: &str) -> Finished {
    scratch.write("piped", input);
    let mut program = scratch.prepared(Command::new(BATON), command);
    program.stdin(File::open(scratch.path("piped")).unwrap());
    Finished::from(program.output().unwrap()).succeeded(command)
}

#[test]
fn the_lines_depend_on_the_beam_and_on_no_split() {
    let scratch = with_run();
    let first = scratch.succeeds("translate small.json --devices 1").stdout;
    assert_eq!(first.lines().count(), 14);
    for split in [
        &format!("--devices 4 --set pipeline.batches_per_step=3 {SCATTERED}"),
        "--devices 2 --replicas 2",
        "--beam-width 3 --length-penalty 1 --set infer_params.decoder_params=null",
    ] {
        assert_eq!(scratch.succeeds(&format!("translate run {split}")).stdout, first, "{split}");
    }
    let in_two = format!("translate run - --processes 2 --devices 1 {SCATTERED}");
    assert_eq!(piped(&scratch, &scratch.text("data/test.en"), &in_two).stdout, first);
    assert_ne!(scratch.succeeds("translate run --beam-width 1").stdout, first);
    let words = |penalty| {
        let command = format!("translate run --beam-width 12 --length-penalty {penalty}");
        scratch.succeeds(&command).stdout.split_whitespace().count()
    };
    assert!(words(0) < words(5));
}

#[test]
fn a_run_alone_gives_one_line_for_each_blank_and_over_long_ones_too() {
    let scratch = with_run();
    fs::remove_dir_all(scratch.path("data")).unwrap();
    fs::rename(scratch.path("run"), scratch.path("moved")).unwrap();
    let (head, tail) = ("a b c d e a b c", "d unheard");
    let input = format!("\r\n{head}\r\n \r\n{head} {tail}\r\n{tail}\r\n\r\n");
    let greedy = "translate moved --beam-width 1 --set data_root=$NOT_SET";
    let Finished { stdout, stderr, .. } = piped(&scratch, &input, &format!("{greedy} -"));
    let lines: Vec<_> = stdout.lines().collect();
    assert!(!lines[1].is_empty() && !lines[4].is_empty() && lines[1] != lines[4], "{stdout}");
    assert_eq!(lines, ["", lines[1], "", &format!("{} {}", lines[1], lines[4]), lines[4], ""]);
    assert!(stderr.contains("1 line, from line 4"), "{stderr}");

    let summary = scratch.json(&format!("{greedy} piped --out piped.de"));
    assert_eq!((&summary["items"], &summary["split_lines"]), (&6.into(), &1.into()));
    assert_eq!(scratch.text("piped.de"), stdout);
    assert_eq!(piped(&scratch, "", &format!("{greedy} --set infer_params=null")).stdout, "");
    let parts = ["infer_params.data_layer_params.source_file", "- for standard input"];
    scratch.fails(greedy, 2, &parts);
}

#[test]
fn bleu_is_of_merged_pieces_against_the_references_as_written() {
    let scratch = with_run();
    let greedy = "translate run --beam-width 1 --set infer_params.batch_size_per_gpu=3";
    let own = scratch.succeeds(greedy).stdout;
    assert!(own.contains("w@@ "), "{own}");
    let merged = scratch.succeeds("translate run --beam-width 1 --merge-pieces").stdout;
    assert_eq!(merged, own.replace("@@ ", "").replace("@@", ""));
    let bleu = |references: String| {
        scratch.write("data/test.de", references);
        let scored = scratch.json("eval run --set eval_params.data_layer_params.max_length=30");
        scored["metrics"]["translation"]["BLEU"].as_f64().unwrap()
    };
    // The merged words are not in the vocabulary.
    assert_eq!(bleu(own.replace("@@ ", "")), 100.0);
    assert!(bleu(own.replace("w@@ ", "w ")) < 99.0);
}

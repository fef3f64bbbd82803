//! No command destroys work: not through its outputs, its folder, its rescue or a signal.

use std::fs;
use std::process::{Command, Stdio};

use crate::runs::{logged_lines, send, wait_until};
use crate::support::{BATON, Finished, Scratch};
use crate::trainer::checkpoints;

const ENDLESS: &str = "train TINY --out run --resume --set trainer.epochs=100000 --json";

fn drafts(scratch: &Scratch) -> usize {
    let names = fs::read_dir(scratch.path("")).unwrap().map(|entry| entry.unwrap().file_name());
    names.filter(|name| name.to_string_lossy().ends_with(".baton-partial")).count()
}

#[test]
fn every_output_replaces_only_its_own_kind_and_is_checked_before_any_work() {
    let scratch = Scratch::new();
    let saved = scratch.json("train TINY --max-updates 1 --out run")["checkpoint"].clone();
    let weights = format!("{}/weights.safetensors", saved.as_str().unwrap());
    scratch.write("train.csv", "path,caption\n");
    scratch.write("mine.json", "// My notes.\n{\"pipeline\": {\"pipelined_layers\": {}}}\n");
    let commands = [
        "train TINY --max-updates 1 --out other --resume --trace",
        "tune TINY --devices 1 --out",
        "plan TINY --html",
        "report run --out",
        "export run --out",
        "embed run --out",
    ];
    for (index, command) in commands.iter().enumerate() {
        let others = (0..index).map(|earlier| format!("output-{earlier}"));
        // The two pages are of one kind.
        let others = others.filter(|file| !(index == 3 && file == "output-2"));
        let mine = ["train.csv", "mine.json", "run/config.json", &weights].map(String::from);
        for file in mine.into_iter().chain(others) {
            let before = scratch.read(&file);
            scratch.fails(&format!("{command} {file}"), 2, &[&file]);
            assert!(scratch.read(&file) == before, "{command} {file}");
        }
        assert_eq!(scratch.path("other").exists(), index > 0);
        (0..2).for_each(|_| _ = scratch.json(&format!("{command} output-{index}")));
    }
    commands[..2].iter().for_each(|command| _ = scratch.json(&format!("{command} /dev/null")));
    let own_log = "train TINY --max-updates 1 --out new --trace new/metrics.jsonl";
    scratch.fails(own_log, 2, &["new/metrics.jsonl", "--trace"]);
}

#[test]
fn a_run_whose_folder_has_gone_stops_and_leaves_the_next_run_there_alone() {
    for removal in ["mv run moved", "rm -r run", "rm -r run/*"] {
        let scratch = Scratch::new();
        let often = "--set trainer.save_every_updates=1 --set trainer.keep_last=1";
        let mut first = scratch.spawn(&format!("{ENDLESS} {often}"));
        wait_until(&mut first, || logged_lines(&scratch) >= 6);
        send(&first, "STOP");
        let mut shell = Command::new("sh");
        shell.args(["-c", removal]).current_dir(scratch.path(""));
        assert!(shell.status().unwrap().success());
        scratch.json("train TINY --out run --max-updates 1");
        let state =
            || (checkpoints(&scratch, "run"), logged_lines(&scratch), scratch.export("run"));
        let before = state();
        send(&first, "CONT");
        wait_until(&mut first, || false);
        let Finished { status, stderr, .. } = first.wait_with_output().unwrap().into();
        assert_eq!(status, Some(1), "{stderr}");
        assert!(stderr.contains("was deleted, moved or taken over"), "{stderr}");
        assert!(state() == before, "{removal}: {:?}", checkpoints(&scratch, "run"));
    }
}

#[test]
fn a_run_that_diverges_keeps_its_last_good_checkpoint_and_resumes_from_it() {
    // With a save after each update, one comes while the diverged weights are still finite.
    for (every, stop) in [(1000, ""), (1, ""), (1000, "--max-updates 2")] {
        let train = format!(
            "train TINY --out run --resume --set trainer.keep_last=1 --set trainer.monitor=off \
             --set trainer.save_every_updates={every}"
        );
        diverge_and_resume(&train, stop);
    }
}

#[test]
fn one_update_that_nothing_has_scored_removes_no_checkpoint() {
    let scratch = Scratch::new();
    let train =
        "train TINY --out run --resume --set trainer.keep_last=1 --set data_loader.inference=null";
    for (updates, kept) in [(1, 1), (2, 2), (4, 1)] {
        scratch.json(&format!("{train} --max-updates {updates}"));
        assert_eq!(checkpoints(&scratch, "run").len(), kept);
    }
}

fn diverge_and_resume(train: &str, stop: &str) {
    let scratch = Scratch::new();
    let good = scratch.json(&format!("{train} --max-updates 1"))["checkpoint"].clone();
    let Finished { status, stderr, .. } =
        scratch.run(&format!("{train} {stop} --set optimizer.args.lr=1e30"));
    assert_eq!(status, Some(1), "{stderr}");
    let advice = format!("--resume goes on from {}", good.as_str().unwrap());
    assert!(stderr.contains(&advice), "{stderr}");
    assert!(stderr.contains(".diverged") && stderr.contains("not finite"), "{stderr}");
    scratch.json(&format!("{train} --max-updates 3"));
    scratch.json("train TINY --out unbroken --max-updates 3");
    assert!(scratch.export("run") == scratch.export("unbroken"));
}

#[test]
fn sighup_stops_a_run_with_a_checkpoint_unless_it_is_under_nohup() {
    for (program, status, signal) in [("env", 129, "SIGHUP"), ("nohup", 143, "SIGTERM")] {
        let (scratch, mut starter) = (Scratch::new(), Command::new(program));
        starter.args((program == "env").then_some("--default-signal=HUP")).arg(BATON);
        let mut starter = scratch.prepared(starter, ENDLESS);
        let mut run = starter.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        wait_until(&mut run, || logged_lines(&scratch) >= 1);
        send(&run, "HUP");
        let lines = logged_lines(&scratch);
        wait_until(&mut run, || logged_lines(&scratch) >= lines + 20);
        if run.try_wait().unwrap().is_none() {
            send(&run, "TERM");
        }
        let end = Finished::from(run.wait_with_output().unwrap());
        assert_eq!(end.status, Some(status), "{}", end.stderr);
        let summary = end.json();
        assert_eq!(summary["signal"], signal);
        assert!(scratch.path(summary["checkpoint"].as_str().unwrap()).is_dir());
    }
}

#[test]
fn a_stopped_embed_leaves_no_draft_and_a_killed_one_none_after_the_next() {
    let scratch = Scratch::new();
    let slow = "embed TINY --out out.safetensors --set data_loader.inference.dataset_name=synthetic \
        --set data_loader.inference.data_dir=null --set data_loader.inference.manifest=null \
        --set data_loader.inference.subsample=1 --set arch.args.video_params.num_layers=400 \
        --set pipeline.pipelined_layers=null";
    for (signal, left) in [("TERM", 0), ("KILL", 2)] {
        let mut embed = scratch.spawn(slow);
        wait_until(&mut embed, || drafts(&scratch) == 2);
        send(&embed, signal);
        assert_eq!(embed.wait().unwrap().code(), None, "the signal should end it");
        assert_eq!(drafts(&scratch), left);
    }
    scratch.json("embed TINY --out out.safetensors");
    assert_eq!(drafts(&scratch), 0);
}

#[test]
fn a_damaged_checkpoint_is_refused_by_the_name_of_its_weights_too() {
    let scratch = Scratch::new();
    let saved = scratch.json("train TINY --max-updates 1 --out run")["checkpoint"].clone();
    let file = format!("{}/weights.safetensors", saved.as_str().unwrap());
    scratch.export(&file);
    let mut bytes = scratch.read(&file);
    *bytes.last_mut().unwrap() ^= 1;
    scratch.write(&file, bytes);
    for command in [
        format!("export {file} --out new.safetensors"),
        format!("eval TINY --checkpoint {file}"),
        format!("train TINY --out new --set arch.args.load_checkpoint={file}"),
    ] {
        scratch.fails(&command, 2, &["does not match its checksum"]);
    }
}

#[test]
fn a_run_whose_checkpoints_alone_are_moved_away_goes_on_saving_in_its_folder() {
    let scratch = Scratch::new();
    let mut run = scratch
        .spawn(&format!("{ENDLESS} --set trainer.save_period=100000 --set trainer.monitor=off"));
    wait_until(&mut run, || logged_lines(&scratch) >= 1);
    fs::rename(scratch.path("run/checkpoints"), scratch.path("old")).unwrap();
    send(&run, "TERM");
    assert_eq!(run.wait().unwrap().code(), Some(143));
    assert_eq!(checkpoints(&scratch, "run").len(), 1);
}

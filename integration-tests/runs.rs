//! No run is lost: to a kill, a signal, a damaged checkpoint, a full disk or failing data.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::LazyLock;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::support::{BATON, CLIPS, Finished, Scratch, clip_table, column, fixture, read_json};
use crate::trainer::checkpoints;

/// This trains for twenty updates in five epochs, with all the state that a checkpoint has to carry.
const TRAIN: &str = r#"train TINY --threads 1 --out run --resume --set trainer.epochs=5
    --set optimizer.args.loss_scaling=LogMax --set lr_scheduler={"type":"CosineAnnealingLR"}"#;
const ENDLESS: &str = "train TINY --out run --resume --set trainer.epochs=100000 --json";

/// Holds the best and the newest tensor files, and the log without its timings.
#[derive(PartialEq)]
struct Ending([[Vec<u8>; 2]; 2], Vec<Value>);

static UNBROKEN: LazyLock<Ending> = LazyLock::new(|| finish(&Scratch::new(), ""));

fn finish(scratch: &Scratch, options: &str) -> Ending {
    assert_eq!(scratch.json(&format!("{TRAIN} {options}"))["changes"], json!([]));
    let log = scratch.log("run");
    let newest = scratch.path("run/checkpoints").join(checkpoints(scratch, "run").pop().unwrap());
    let state = read_json(&newest.join("state.json"));
    let best = state["state"]["caller"]["best"]["checkpoint"].as_str().unwrap();
    let tensors = |folder: PathBuf| {
        ["weights", "optimizer"]
            .map(|file| fs::read(folder.join(format!("{file}.safetensors"))).unwrap())
    };
    Ending([newest.with_file_name(best), newest].map(tensors), log)
}

pub fn wait_until(child: &mut Child, mut happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !happened() && child.try_wait().unwrap().is_none() {
        if start.elapsed() > Duration::from_secs(60) {
            child.kill().unwrap();
            panic!("the run makes no progress");
        }
        sleep(Duration::from_micros(200));
    }
}

pub fn logged_lines(scratch: &Scratch) -> usize {
    fs::read(scratch.path("run/metrics.jsonl")).unwrap_or_default().lines().count()
}

fn is_saving(scratch: &Scratch) -> bool {
    let mut entries = fs::read_dir(scratch.path("run/checkpoints")).into_iter().flatten().flatten();
    entries.any(|entry| entry.path().extension().is_some_and(|ending| ending == "partial"))
}

pub fn send(child: &Child, signal: &str) {
    let kill = format!("kill -s {signal} {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

/// Returns the JSON of a run that a signal has stopped.
fn stopped(child: Child, status: i32) -> Value {
    let end = Finished::from(child.wait_with_output().unwrap());
    assert_eq!(end.status, Some(status), "{}", end.stderr);
    end.json()
}

#[test]
fn a_demo_that_is_stopped_still_indexes_and_sums_up() {
    let scratch = Scratch::new();
    let mut demo = scratch.spawn("demo --out run --json");
    wait_until(&mut demo, || logged_lines(&scratch) >= 2);
    send(&demo, "TERM");
    assert!(stopped(demo, 143)["search"].is_string() && scratch.path("run/index").is_dir());
}

fn flip_last_byte(scratch: &Scratch, checkpoint: &str, file: &str) {
    let name = format!("run/checkpoints/{checkpoint}/{file}");
    let mut bytes = scratch.read(&name);
    *bytes.last_mut().unwrap() ^= 1;
    scratch.write(&name, bytes);
}

/// Kills a run at a seeded moment and resumes it. It returns whether a save was under way.
fn kill_and_resume(seed: u64) -> bool {
    let (scratch, mut random) = (Scratch::new(), ChaCha8Rng::seed_from_u64(seed));
    let mut options = || {
        let [devices, every, keep] = [4, 3, 2].map(|most| random.random_range(1..=most));
        format!(
            "--devices {devices} --set trainer.save_every_updates={every} --set trainer.keep_last={keep}"
        )
    };
    let (first, second) = (options(), options());
    let mut child = scratch.spawn(&format!("{TRAIN} {first}"));
    let lines = random.random_range(1..18);
    wait_until(&mut child, || logged_lines(&scratch) >= lines);
    if seed.is_multiple_of(2) {
        wait_until(&mut child, || is_saving(&scratch));
    } else {
        sleep(Duration::from_micros(random.random_range(0..20_000)));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    let was_saving = is_saving(&scratch);
    // A kill seldom falls within a line by itself.
    let log = fs::File::options().append(true).open(scratch.path("run/metrics.jsonl"));
    log.unwrap().write_all(br#"{"update":9,"lo"#).unwrap();
    assert!(finish(&scratch, &second) == *UNBROKEN, "seed {seed} gives another result");
    assert!(!is_saving(&scratch), "seed {seed} leaves a partial checkpoint");
    was_saving
}

#[test]
fn killed_runs_resume_to_the_same_bits() {
    (0..3).for_each(|seed| _ = kill_and_resume(seed));
}

#[test]
fn signals_and_timed_saves_change_no_bit() {
    let scratch = Scratch::new();
    let endless = "--set trainer.epochs=100000 --set pipeline.training.batches_per_step=100";
    let saving = format!("{endless} --set trainer.save_every_minutes=1e-6");
    let mut updates = 0;
    // Schedulers repeat their signal.
    for (signals, status) in [(&["TERM"; 2][..], 143), (&["INT"], 130), (&["USR1"], 138)] {
        let lines = logged_lines(&scratch);
        let mut child = scratch.spawn(&format!("{TRAIN} {saving} --json"));
        wait_until(&mut child, || logged_lines(&scratch) > lines);
        signals.iter().for_each(|signal| send(&child, signal));
        let summary = stopped(child, status);
        updates = scratch.updates("run").len();
        assert_eq!(summary["signal"], format!("SIG{}", signals[0]));
        assert_eq!(summary["updates"], updates);
        assert!(checkpoints(&scratch, "run").last().unwrap().contains(&format!("{updates:08}")));
    }
    let end = format!("--max-updates {}", updates + 4);
    let unbroken = finish(&Scratch::new(), &format!("{endless} {end}"));
    assert!(finish(&scratch, &format!("{saving} {end}")) == unbroken);
}

#[test]
fn the_clock_and_the_count_each_end_a_call_to_save() {
    let one_call = "train TINY --max-updates 3 --set pipeline.training.batches_per_step=100";
    let scratch = Scratch::new();
    scratch.json(&format!("{one_call} --out clock --set trainer.save_every_minutes=1e-9"));
    assert_eq!(checkpoints(&scratch, "clock")[0], "update-00000001-epoch-0");
    scratch.json(&format!("{one_call} --out count --set trainer.save_every_updates=2"));
    let saved = checkpoints(&scratch, "count");
    assert_eq!(saved, ["update-00000002-epoch-0", "update-00000003-epoch-0"]);
}

fn make_pipe(scratch: &Scratch, name: &str) {
    assert!(Command::new("mkfifo").arg(scratch.path(name)).status().unwrap().success());
}

#[test]
fn a_signal_during_start_up_ends_the_run_with_nothing_changed() {
    let scratch = Scratch::new();
    scratch.json("train TINY --out run --max-updates 2");
    // Reading a named pipe holds the start for as long as the pipe is open.
    let state = "run/checkpoints/update-00000003-epoch-0/state.json";
    scratch.write(state, "");
    fs::remove_file(scratch.path(state)).unwrap();
    make_pipe(&scratch, state);
    let child = scratch.spawn(ENDLESS);
    let _held = fs::File::options().write(true).open(scratch.path(state)).unwrap();
    fs::remove_dir_all(scratch.path(state).parent().unwrap()).unwrap();
    send(&child, "TERM");
    let summary = stopped(child, 143);
    assert_eq!((&summary["updates"], &summary["signal"]), (&json!(2), &json!("SIGTERM")));
    assert_eq!(checkpoints(&scratch, "run"), ["update-00000002-epoch-0"]);
}

#[test]
fn a_signal_drops_a_validation_and_the_resume_does_it_again() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("many")).unwrap();
    let clip = CLIPS.join("test/a-red-ring-moves-up-0.mp4");
    (0..3000).for_each(|index| scratch.link(&format!("many/{index}.mp4"), &clip));
    let rows: String = (0..3000).map(|index| format!("{index}.mp4,a ring\n")).collect();
    scratch.write("many/test.csv", format!("path,caption\n{rows}"));
    let many = "--set data_loader.inference.data_dir=many --set data_loader.inference.subsample=1";
    let mut child = scratch.spawn(&format!("{ENDLESS} {many}"));
    wait_until(&mut child, || logged_lines(&scratch) >= 4);
    send(&child, "TERM");
    assert_eq!(stopped(child, 143)["metrics"], Value::Null);
    assert_eq!(checkpoints(&scratch, "run"), ["update-00000004-epoch-0"]);
    scratch.json("train TINY --out run --resume");
    assert_eq!(column(&scratch.validations("run"), "/update"), [4.0, 8.0]);
}

#[test]
fn a_second_sigint_does_not_wait_for_the_checkpoint() {
    let scratch = Scratch::new();
    let mut child = scratch
        .spawn(&format!("{ENDLESS} --set trainer.save_period=99999 --set trainer.monitor=off"));
    wait_until(&mut child, || logged_lines(&scratch) > 0);
    // Whichever update it stops at, its save waits for a reader of a named pipe.
    let partial =
        |update: u64, epoch| format!("run/checkpoints/update-{update:08}-epoch-{epoch}.partial");
    send(&child, "STOP");
    let done = logged_lines(&scratch) as u64;
    for update in done * 4 / 5..done + 40 {
        for epoch in [update.saturating_sub(1) / 4, update / 4] {
            let pipe = format!("{}/weights.safetensors", partial(update, epoch));
            if fs::create_dir(scratch.path(&partial(update, epoch))).is_ok() {
                make_pipe(&scratch, &pipe);
            }
        }
    }
    send(&child, "INT");
    send(&child, "CONT");
    let mut stderr = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(stderr.any(|line| line.unwrap().contains("Ctrl-C again")));
    send(&child, "INT");
    let end = Finished::from(child.wait_with_output().unwrap());
    assert_eq!((end.status, end.stdout.as_str()), (Some(130), ""));
}

#[test]
fn damaged_checkpoints_are_skipped_and_saved_again_unless_all_are() {
    let scratch = Scratch::new();
    let every = "--set trainer.save_every_updates=1";
    scratch.json(&format!("{TRAIN} {every} --max-updates 7"));
    flip_last_byte(&scratch, "update-00000007-epoch-1", "optimizer.safetensors");
    flip_last_byte(&scratch, "update-00000006-epoch-1", "state.json");
    let resumed = scratch.run(&format!("{TRAIN} {every} --max-updates 7"));
    for part in ["7-epoch-1/optimizer.safetensors: damaged", "6-epoch-1/state.json: damaged"] {
        resumed.assert_says(part);
    }
    let names = checkpoints(&scratch, "run");
    let newest_two = ["update-00000007-epoch-1", "update-00000007-epoch-1.damaged"];
    assert_eq!(names[names.len() - 2..], newest_two);
    assert!(finish(&scratch, "") == *UNBROKEN);

    let names = checkpoints(&scratch, "run");
    names.iter().for_each(|name| flip_last_byte(&scratch, name, "weights.safetensors"));
    for command in [TRAIN, "export run --out weights"] {
        scratch.fails(command, 2, &["no whole checkpoint", "00000020-epoch-5/weights"]);
    }
    assert_eq!(checkpoints(&scratch, "run"), names);
}

#[test]
fn a_checkpoint_that_may_be_whole_stops_a_resume_and_nothing_is_changed() {
    let scratch = Scratch::new();
    let train = "train TINY --out run --resume --set trainer.save_every_updates=1";
    scratch.json(&format!("{train} --max-updates 6"));
    let run = || (checkpoints(&scratch, "run"), scratch.lines("run/metrics.jsonl", "update"));
    let before = run();
    let (newest, best) = ("/update-00000006-epoch-1", "/update-00000004-epoch-1");
    scratch.write("newer.json", r#"{"format_version": 4}"#);
    // A loop of links fails as a denied permission does, but also for root.
    scratch.link("loop", &scratch.path("loop"));
    for (place, stand_in, why) in [
        (format!("{newest}/state.json"), "newer.json", "newer Baton"),
        (format!("{newest}/weights.safetensors"), "loop", "not skipped"),
        (format!("{best}/weights.safetensors"), "loop", "not skipped"),
        (newest.to_owned(), "unmounted", "leads nowhere"),
        (String::new(), "unmounted", "cannot list"),
    ] {
        let place = format!("run/checkpoints{place}");
        fs::rename(scratch.path(&place), scratch.path("aside")).unwrap();
        scratch.link(&place, &scratch.path(stand_in));
        scratch.fails(train, 2, &[&place, why]);
        if place.contains(best) {
            scratch.fails("eval run", 2, &[&place, why]);
        }
        fs::remove_file(scratch.path(&place)).unwrap();
        fs::rename(scratch.path("aside"), scratch.path(&place)).unwrap();
        assert_eq!(run(), before, "{place}");
    }
}

#[test]
fn a_project_with_checkpoints_of_its_own_is_not_taken_for_a_run() {
    for name in ["config.json", "metrics.jsonl", "skipped.jsonl", "text/tokenizer.json"] {
        let (scratch, file) = (Scratch::new(), format!("project/{name}"));
        scratch.write("project/checkpoints/model.pth", "weights");
        scratch.write(&file, "{\"mine\": 1}\n");
        scratch.fails("train TINY --out project --resume", 2, &[name, "overwrite"]);
        assert_eq!(scratch.lines(&file, "mine").len(), 1);
    }
}

#[test]
fn the_best_outlasts_keep_last_and_its_loss_is_told() {
    let scratch = Scratch::new();
    let train = "train TINY --out run --resume --set trainer.keep_last=1 --set trainer.save_every_updates=1";
    scratch.json(&format!("{train} --max-updates 7"));
    let best_and_last = ["update-00000004-epoch-1", "update-00000007-epoch-1"];
    assert_eq!(checkpoints(&scratch, "run"), best_and_last);

    flip_last_byte(&scratch, "update-00000004-epoch-1", "weights.safetensors");
    scratch.fails("export run --best --out weights", 2, &["best checkpoint is lost", "checksum"]);
    let resumed = scratch.run(train);
    resumed.assert_says("the best checkpoint is lost");
    let damaged_and_last = ["update-00000004-epoch-1.damaged", "update-00000008-epoch-2"];
    assert_eq!(checkpoints(&scratch, "run"), damaged_and_last);
    assert!(scratch.export("run --best") == scratch.export("run"));
}

#[test]
fn a_resume_reports_the_changes_that_alter_the_run_and_needs_no_text_model() {
    let scratch = Scratch::new();
    scratch.link("text", &fixture("golden/text"));
    scratch.link("moved/train", &CLIPS.join("train"));
    let rows = clip_table("train.csv");
    scratch.write("moved/train.csv", &rows);
    let train = "train TINY --out run --resume --set arch.args.text_params.model=./text";
    scratch.json(&format!("{train} --max-updates 1"));
    fs::remove_file(scratch.path("text")).unwrap();

    let harmless = "--set pipeline.pipelined_layers=null --schedule gpipe --set pipeline.recompute=always \
        --set data_loader.training.num_workers=2 --set data_loader.training.data_dir=moved --set seed=0 \
        --set trainer.epochs=3 --set trainer.keep_last=1 --set data_loader.training.batch_size=4.0";
    assert_eq!(scratch.json(&format!("{train} --max-updates 2 {harmless}"))["changes"], json!([]));

    scratch.write("moved/train.csv", rows.lines().take(51).collect::<Vec<_>>().join("\n"));
    let altering = "--set optimizer.args.lr=0.5 --set pipeline.replication_factor=2";
    let resumed = scratch.run(&format!("{train} --max-updates 3 {harmless} {altering} --json"));
    let changes = [
        "gradientAccumulation x replication_factor",
        "optimizer.args.lr",
        "the size of the training set",
        "the contents of the training set",
    ];
    assert_eq!(resumed.json()["changes"], json!(changes));
    resumed.assert_says("optimizer.args.lr was 0.001, and is 0.5");

    scratch.json(&format!("{TRAIN} --max-updates 4"));
    let longer = scratch.json(&format!("{TRAIN} --max-updates 4 --set trainer.epochs=6"));
    assert_eq!(longer["changes"], json!(["trainer.epochs"]), "the schedule spans the run");
}

#[test]
fn a_save_that_cannot_be_written_ends_the_run_and_harms_nothing() {
    let scratch = Scratch::new();
    scratch.json(&format!("{TRAIN} --max-updates 2"));
    // The limit leaves room for the logs and the weights, but not for the optimizer's state.
    let mut limited = Command::new("bash");
    limited.args(["-c", r#"trap '' XFSZ; ulimit -f 300; exec "$@""#, "bash", BATON]);
    let end = scratch.run_with(limited, &format!("{TRAIN} --set trainer.save_every_updates=1"));
    assert_eq!(end.status, Some(1), "{}", end.stderr);
    end.assert_says("error: cannot save a checkpoint");
    assert_eq!(checkpoints(&scratch, "run"), ["update-00000002-epoch-0"]);
    assert!(finish(&scratch, "") == *UNBROKEN);
}

#[test]
fn lax_loading_stops_with_a_checkpoint_when_too_many_files_fail() {
    let scratch = Scratch::new();
    scratch.link("clips/train", &CLIPS.join("train"));
    let gone: String = (0..200).map(|index| format!("gone-{index}.mp4,a ball\n")).collect();
    scratch.write("clips/train.csv", clip_table("train.csv") + &gone);
    let train = "train TINY --out run --resume --set data_loader.training.data_dir=clips \
        --set data_loader.training.video_params.loading=lax";
    scratch.fails(train, 2, &["trainer.max_failed_share", "clips/gone-", "--resume"]);
    let updates = scratch.updates("run").len();
    assert!((2..8).contains(&updates));
    assert!(checkpoints(&scratch, "run").last().unwrap().contains(&format!("{updates:08}")));
    assert_eq!(scratch.json(&format!("{train} --set trainer.max_failed_share=1"))["updates"], 8);
}

mod full_size {
    use super::*;

    #[test]
    #[ignore = "full size"]
    fn fifty_killed_runs_resume_to_the_same_bits() {
        let during_a_save = (100..150).filter(|&seed| kill_and_resume(seed)).count();
        println!("{during_a_save} of 50 runs were killed during a save");
        assert!(during_a_save >= 15);
    }

    /// Mounts a tmpfs as the run's folder, for as long as this lasts.
    struct Disk<'a>(&'a Scratch);

    impl Disk<'_> {
        fn mount(&self, options: &str) {
            let mut mount = Command::new("mount");
            mount.args(["-t", "tmpfs", "-o", options, "tmpfs"]).arg(self.0.path("run"));
            let end = Finished::from(mount.output().unwrap());
            assert_eq!(end.status, Some(0), "this check needs the right to mount: {}", end.stderr);
        }
    }

    impl Drop for Disk<'_> {
        fn drop(&mut self) {
            let _ = Command::new("umount").arg(self.0.path("run")).output();
        }
    }

    #[test]
    #[ignore = "full size; needs the right to mount a tmpfs"]
    fn a_full_or_read_only_disk_is_named_and_leaves_the_checkpoints_whole() {
        let scratch = Scratch::new();
        fs::create_dir(scratch.path("run")).unwrap();
        let disk = Disk(&scratch);
        disk.mount("size=1600k");
        scratch.fails(TRAIN, 1, &["cannot save a checkpoint", "No space left", "--resume"]);
        let whole = ["update-00000004-epoch-1", "update-00000008-epoch-2"];
        assert_eq!(checkpoints(&scratch, "run"), whole);
        disk.mount("remount,ro");
        scratch.fails(TRAIN, 2, &["cannot write", "Read-only"]);
        scratch.export("run");
        disk.mount("remount,rw,size=16m");
        assert!(finish(&scratch, "") == *UNBROKEN);
    }
}

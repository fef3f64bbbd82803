//! Tests runs over several processes and replicas. All of them talk over loopback, or between network
//! namespaces that the test makes.

use std::fs;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::nothing_misread::write_table;
use crate::runs::{logged_lines, send, wait_until};
use crate::support::{BATON, CLIPS, Finished, Scratch, assert_within, clip_table, column, fixture};

/// This trains for twenty updates with dropout and clipping, of which every fourth is short.
pub const TRAIN: &str = "train TINY --threads 1 --set trainer.epochs=5";
const TWO_STAGES: &str = "--set pipeline.pipelined_layers=null --set pipeline.num_devices=2";
const LAX: &str = "--set data_loader.training.video_params.loading=lax \
     --set data_loader.inference.video_params.loading=lax --set data_loader.inference.subsample=1 \
     --set data_loader.inference.batch_size=2 --set data_loader.training.data_dir=clips \
     --set data_loader.inference.data_dir=clips --set trainer.epochs=2";

/// Holds the weights, and the log without its timings.
type Ending = (Vec<u8>, Vec<Value>);

pub static ALONE: LazyLock<Ending> = LazyLock::new(|| trained(&Scratch::new(), "run", ""));

pub fn ending(scratch: &Scratch, run: &str) -> Ending {
    (scratch.export(run), scratch.log(run))
}

fn trained(scratch: &Scratch, run: &str, options: &str) -> Ending {
    let summary = scratch.json(&format!("{TRAIN} --out {run} {options}"));
    let devices = summary["devices"].as_array().unwrap();
    assert!(column(devices, "/peak_bytes").iter().all(|&peak| peak > 0.0), "{summary}");
    ending(scratch, run)
}

/// Starts ranks as a launcher does.
pub struct Launcher {
    size: usize,
    host: &'static str,
    port: u16,
    variables: [&'static str; 2],
}

impl Launcher {
    pub fn new(size: usize) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        Self { size, host: "127.0.0.1", port, variables: ["RANK", "WORLD_SIZE"] }
    }

    pub fn start(&self, scratch: &Scratch, rank: usize, command: &str) -> Child {
        self.start_as(Command::new(BATON), scratch, rank, command)
    }

    pub fn start_as(
        &self,
        program: Command,
        scratch: &Scratch,
        rank: usize,
        command: &str,
    ) -> Child {
        let mut program = scratch.prepared(program, command);
        program.envs(self.variables.into_iter().zip([rank, self.size].map(|n| n.to_string())));
        program.env("MASTER_ADDR", self.host).env("MASTER_PORT", self.port.to_string());
        program.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    pub fn start_all(&self, scratch: &Scratch, command: &str) -> Vec<Child> {
        (0..self.size).map(|rank| self.start(scratch, rank, command)).collect()
    }
}

/// Waits for the ranks, which must all end within 30 seconds, with this status and these words.
#[track_caller]
pub fn all_end(ranks: impl IntoIterator<Item = Child>, status: i32, words: &str) -> Vec<Finished> {
    let deadline = Instant::now() + Duration::from_secs(30);
    let end = |mut rank: Child| {
        while rank.try_wait().unwrap().is_none() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        rank.kill().unwrap();
        Finished::from(rank.wait_with_output().unwrap())
    };
    let ends: Vec<_> = ranks.into_iter().map(end).collect();
    let all: Vec<_> = ends.iter().map(|end| (end.status, &end.stderr)).collect();
    assert!(all.iter().all(|end| end.0 == Some(status) && end.1.contains(words)), "{all:#?}");
    ends
}

/// Copies the clips' tables, and those of their videos that `keep` chooses by their number in a table.
fn copy_clips(scratch: &Scratch, keep: impl Fn(usize) -> bool) {
    for table in ["train.csv", "test.csv"] {
        let text = clip_table(table);
        scratch.write(&format!("clips/{table}"), &text);
        for (_, row) in text.lines().skip(1).enumerate().filter(|&(number, _)| keep(number)) {
            let path = row.split(',').next().unwrap();
            scratch.link(&format!("clips/{path}"), &CLIPS.join(path));
        }
    }
}

#[test]
fn two_and_four_processes_give_the_bits_of_one_with_both_kinds_of_negatives() {
    let scratch = Scratch::new();
    assert!(trained(&scratch, "two", "--processes 2 --devices 2") == *ALONE);
    assert!(trained(&scratch, "four", "--processes 4") == *ALONE);
    let [one, two, four] = [1, 2, 4].map(|processes| {
        let options = format!("--processes {processes} --set loss.args.negatives=micro_batch");
        trained(&scratch, &processes.to_string(), &options)
    });
    assert!(one == two && one == four && one != *ALONE);
}

#[test]
fn two_replicas_agree_with_one_to_rounding_and_give_the_same_bits_across_processes() {
    for negatives in ["batch", "micro_batch"] {
        let scratch = Scratch::new();
        let run = |name: &str, options: &str| {
            let saves =
                "--max-updates 6 --set trainer.save_every_updates=1 --set trainer.keep_last=9";
            let loss = format!("--set loss.args.negatives={negatives}");
            trained(&scratch, name, &format!("{TWO_STAGES} {saves} {loss} {options}"))
        };
        let (_, two) = (run("one", ""), run("two", "--replicas 2 --devices 4"));
        assert!(run("four", "--replicas 2 --processes 4") == two);

        let [one, two] = ["one", "two"].map(|run| column(&scratch.updates(run), "/loss"));
        assert_eq!(two.len(), 6);
        let agree = one.iter().zip(&two).all(|(one, two)| (one - two).abs() <= 1e-5 * one);
        assert!(agree, "{one:?} {two:?}");
        // After one update, the first moment is a tenth of the gradient.
        let [one, two] = ["one", "two"].map(|run| {
            let file = format!("{run}/checkpoints/update-00000001-epoch-0/optimizer.safetensors");
            scratch.tensors(&file)
        });
        assert_eq!(one.shapes(), two.shapes());
        for name in one.shapes().keys().filter(|name| name.starts_with("exp_avg/")) {
            let [one, two] = [&one, &two].map(|file| 10.0 * file.read(name).unwrap());
            assert_within(1e-5, &two, &one, name);
        }
    }
}

#[test]
fn under_lax_a_rank_without_the_clips_decodes_none_and_captions_stay_paired() {
    let (scratch, without_videos) = (Scratch::new(), Scratch::new());
    // Two in a row leave a whole micro-batch of validation empty.
    copy_clips(&scratch, |number| number % 16 > 1);
    copy_clips(&without_videos, |_| false);
    let alone = trained(&scratch, "alone", LAX);
    assert!(!scratch.lines("alone/skipped.jsonl", "path").is_empty());

    let layers = r#"--set pipeline.num_devices=2 --set pipeline.pipelined_layers={"txt_embeddings":0,"txt_transformer":0,"txt_proj":0,"vid_patch_embed":1,"vid_blocks":1,"vid_proj":1}"#;
    fs::create_dir(scratch.path("two")).unwrap();
    without_videos.link("two", &scratch.path("two"));
    let (launcher, command) = (Launcher::new(2), format!("{TRAIN} {LAX} {layers} --out two"));
    let ranks =
        [launcher.start(&without_videos, 0, &command), launcher.start(&scratch, 1, &command)];
    all_end(ranks, 0, "");
    assert!(ending(&scratch, "two") == alone);
    let skipped = |run| scratch.lines(&format!("{run}/skipped.jsonl"), "path");
    assert_eq!(skipped("two"), skipped("alone"));

    // This rank has the few files that it looks for, so it helps, and then misses one.
    let with_some = Scratch::new();
    copy_clips(&with_some, |number| number % 16 > 1 && number % 5 == 0);
    fs::create_dir(scratch.path("some")).unwrap();
    with_some.link("some", &scratch.path("some"));
    let (launcher, command) = (Launcher::new(2), format!("{TRAIN} {LAX} {layers} --out some"));
    let ranks = [launcher.start(&with_some, 0, &command), launcher.start(&scratch, 1, &command)];
    all_end(ranks, 2, "and rank 0 cannot. Give all ranks the same files");

    let replicas = format!("{LAX} {TWO_STAGES} --replicas 2");
    let near = trained(&scratch, "near", &replicas);
    assert!(near == trained(&scratch, "far", &format!("{replicas} --processes 4")));
}

#[test]
fn eval_embed_and_bench_span_processes_and_replicas() {
    let scratch = Scratch::new();
    copy_clips(&scratch, |number| number % 16 > 1);
    scratch.json("train TINY --max-updates 1 --out run");
    for windows in ["", "--set data_loader.inference.sliding_window_stride=1"] {
        let [alone, spread] = ["", "--processes 4 --replicas 2"].map(|layout| {
            let options = format!("TINY --checkpoint run {LAX} {windows} {layout} --set pipeline.inference.batches_per_step=3");
            let embedded = scratch.json(&format!("embed {options} --out rows.safetensors"));
            let files = ["rows.safetensors", "rows.safetensors.items.jsonl"].map(|file| scratch.read(file));
            (embedded, files, windows.is_empty().then(|| scratch.json(&format!("eval {options}"))))
        });
        assert!(alone == spread, "{windows}");
    }
    let bench = scratch.json("bench TINY --processes 2 --replicas 2 --updates 1");
    assert!(bench["samples_per_second"].as_f64() > Some(0.0));
}

#[test]
fn a_killed_or_stalled_rank_is_named_and_the_run_resumes_to_the_same_bits() {
    let scratch = Scratch::new();
    let command = format!("{TRAIN} --out run --resume --set trainer.save_every_updates=2");
    for (victim, signal, words, timeout) in [
        (0, "KILL", "rank 0 is lost", 600),
        (2, "KILL", "rank 2 is lost", 600),
        (1, "STOP", "rank 1 has stalled", 6),
    ] {
        // Few lines pass before the signal, so that updates are left for the last run.
        let lines = logged_lines(&scratch) + 2;
        let command = format!("{command} --set pipeline.timeout_seconds={timeout}");
        let mut ranks = Launcher::new(3).start_all(&scratch, &command);
        wait_until(&mut ranks[0], || logged_lines(&scratch) >= lines);
        let mut victim = ranks.remove(victim);
        send(&victim, signal);
        all_end(ranks, 1, words);
        victim.kill().and_then(|()| victim.wait()).unwrap();
    }
    let slurm =
        Launcher { variables: ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"], ..Launcher::new(2) };
    let ends = all_end(slurm.start_all(&scratch, &command), 0, "");
    assert!(ends[0].stderr.contains("in 2 processes") && ends[1].stdout.is_empty());
    assert!(ending(&scratch, "run") == *ALONE);
}

#[test]
fn a_signal_to_any_rank_stops_all_after_one_update_with_a_whole_checkpoint() {
    let scratch = Scratch::new();
    let endless = format!("{TRAIN} --out run --json --set trainer.epochs=100000");
    let mut ranks = Launcher::new(2).start_all(&scratch, &endless);
    wait_until(&mut ranks[0], || logged_lines(&scratch) >= 1);
    send(&ranks[1], "USR1");
    let summary = all_end(ranks, 138, "")[0].json();
    let checkpoint = scratch.path(summary["checkpoint"].as_str().unwrap());
    baton_runtime::Checkpoint::open(&checkpoint).unwrap().verify().unwrap();
    assert_eq!(summary["updates"], scratch.updates("run").len());
    assert_eq!(summary["signal"], "SIGUSR1");
}

#[test]
fn ranks_that_are_absent_or_differ_or_do_not_share_the_folder_refuse_to_start() {
    let (scratch, elsewhere) = (Scratch::new(), Scratch::new());
    let command = format!("{TRAIN} --out run");
    let impatient = format!("{command} --set pipeline.timeout_seconds=1");
    all_end([Launcher::new(2).start(&scratch, 0, &impatient)], 1, "rank 1 never arrived");
    all_end([Launcher::new(2).start(&scratch, 1, &impatient)], 1, "rank 0 cannot be reached");
    for (second, more, words) in [
        (
            &scratch,
            "--set optimizer.args.lr=0.5",
            "`optimizer.args.lr` is 0.001 on rank 0, and 0.5 on rank 1",
        ),
        (&scratch, "--max-updates 3", "`--max-updates` is not set on rank 0"),
        (&elsewhere, "", "in a bucket that all ranks share"),
    ] {
        let launcher = Launcher::new(2);
        let first = launcher.start(&scratch, 0, &command);
        all_end([first, launcher.start(second, 1, &format!("{command} {more}"))], 2, words);
    }
    let parts = ["2 replicas cannot share 3 devices"];
    scratch.fails("train TINY --processes 3 --replicas 2", 2, &parts);
    scratch.fails("train TINY --processes 5", 2, &["rank 4 would have no layer"]);
}

#[test]
fn ranks_whose_tables_or_tokenizers_differ_only_in_their_contents_refuse_to_start() {
    let command = format!(
        "{TRAIN} --out run --set data_loader.training.data_dir=. --set arch.args.text_params.model=text"
    );
    for (differing, words) in [
        ("train.csv", "the contents of the training set"),
        ("tokenizer.json", "the contents of text/tokenizer.json"),
        ("config.json", "the contents of text/config.json"),
    ] {
        let (launcher, folders) = (Launcher::new(2), [Scratch::new(), Scratch::new()]);
        let ranks = folders.iter().enumerate().map(|(rank, scratch)| {
            let differs = |file| rank == 1 && file == differing;
            write_table(scratch, "train", |rows| rows.rotate_left(differs("train.csv").into()));
            for (file, old, new) in
                [("tokenizer.json", "[UNK]", "[LOST]"), ("config.json", "{", r#"{"more": 1,"#)]
            {
                let text = fs::read_to_string(fixture("golden/text").join(file)).unwrap();
                let text = if differs(file) { text.replace(old, new) } else { text };
                scratch.write(&format!("text/{file}"), text);
            }
            launcher.start(scratch, rank, &command)
        });
        all_end(Vec::from_iter(ranks), 2, words);
    }
}

#[test]
fn a_file_that_one_rank_cannot_read_stops_all_with_one_error_and_a_checkpoint() {
    let scratch = Scratch::new();
    copy_clips(&scratch, |number| number != 30);
    let table = clip_table("train.csv");
    let path = table.lines().nth(31).unwrap().split(',').next().unwrap();
    scratch.write(&format!("clips/{path}"), "no video");
    let loader =
        "--set data_loader.training.data_dir=clips --set data_loader.training.shuffle=false";
    scratch.fails(&format!("{TRAIN} {loader} --processes 4 --out run"), 2, &["rank 1", path]);
    assert!(scratch.path("run/checkpoints/update-00000002-epoch-0").is_dir());
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn torchrun_restarts_a_killed_run_which_ends_with_the_same_bits() {
    let scratch = Scratch::new();
    // Each rank notes its process id, and becomes `baton`.
    scratch.write("rank.sh", format!("echo $$ > pid-$RANK; exec '{BATON}' \"$@\""));
    let mut torchrun = Command::new(std::env::var_os("BATON_ORACLE_PYTHON").unwrap());
    torchrun.args(["-m", "torch.distributed.run"]);
    let command = format!(
        "--nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --master-port {} --no-python \
         sh rank.sh {TRAIN} --out run --resume --set trainer.save_every_updates=2",
        Launcher::new(2).port
    );
    let mut torchrun = scratch.prepared(torchrun, &command);
    let mut torchrun = torchrun.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until(&mut torchrun, || logged_lines(&scratch) >= 6);
    let killed =
        scratch.prepared(Command::new("sh"), "-c").arg("kill -s KILL $(cat pid-1)").status();
    assert!(killed.unwrap().success());
    let end = all_end([torchrun], 0, "rank 1 is lost").remove(0);
    end.assert_says("Resuming from");
    assert!(ending(&scratch, "run") == *ALONE);
}

/// Holds two network namespaces that a veth pair joins, and nothing else.
struct Namespaces([String; 2]);

impl Namespaces {
    fn new() -> Self {
        let names = Self([0, 1].map(|side| format!("baton-{}-{side}", std::process::id())));
        let ip = |arguments: String| {
            let status = Command::new("ip").args(arguments.split(' ')).status();
            assert!(status.expect("it needs iproute2").success(), "ip {arguments}: it needs root");
        };
        let [first, second] = &names.0;
        names.0.iter().for_each(|name| ip(format!("netns add {name}")));
        ip(format!("link add wire netns {first} type veth peer name wire netns {second}"));
        for (name, number) in names.0.iter().zip(1..) {
            ip(format!("-n {name} address add 10.77.0.{number}/24 dev wire"));
            ["lo", "wire"].iter().for_each(|link| ip(format!("-n {name} link set {link} up")));
        }
        names
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        for name in &self.0 {
            let _ = Command::new("ip").args(["netns", "delete", name]).status();
        }
    }
}

#[test]
#[ignore = "needs root"]
fn full_size_ranks_in_two_network_namespaces_give_the_same_bits() {
    let (scratch, namespaces) = (Scratch::new(), Namespaces::new());
    let launcher = Launcher { host: "10.77.0.1", ..Launcher::new(2) };
    let start = |rank: usize| {
        let mut program = Command::new("ip");
        program.args(["netns", "exec", &namespaces.0[rank], BATON]);
        launcher.start_as(program, &scratch, rank, &format!("{TRAIN} --out run"))
    };
    all_end([0, 1].map(start), 0, "");
    assert!(ending(&scratch, "run") == *ALONE);
}

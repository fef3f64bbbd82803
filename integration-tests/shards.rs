//! Tests runs in which each rank writes and reads its own shards.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Child, Command};

use baton_runtime::TensorFile;
use serde_json::{Value, json};
use tch::Tensor;

use crate::ranks::{ALONE, Launcher, TRAIN, all_end, ending};
use crate::runs::{logged_lines, send, wait_until};
use crate::support::{BATON, Finished, Scratch, fixture, read_json, repository};
use crate::trainer::checkpoints;

/// Returns the bytes of a checkpoint's `weights` or `optimizer` as a lone process writes them. Shards
/// are joined as docs/formats.md says, without Baton's reader of them.
pub fn tensor_bytes(checkpoint: &Path, set: &str) -> Vec<u8> {
    if !checkpoint.join("shards.json").exists() {
        return fs::read(checkpoint.join(format!("{set}.safetensors"))).unwrap();
    }
    let index = read_json(&checkpoint.join("shards.json"));
    let join = |(name, place): (&String, &Value)| {
        let read = |run: &Value| {
            let [rank, ranks] = [&run[0], &index["ranks"]].map(|number| number.as_u64().unwrap());
            let file = checkpoint.join(format!("{set}-{rank:05}-of-{ranks:05}.safetensors"));
            let mut tensors = Tensor::read_safetensors(file).unwrap().into_iter();
            tensors.find(|(stored, _)| stored == name).unwrap().1.view([run[1].as_i64().unwrap()])
        };
        let runs = Vec::from_iter(place["runs"].as_array().unwrap().iter().map(read));
        let shape: Vec<i64> = serde_json::from_value(place["shape"].clone()).unwrap();
        (name.clone(), Tensor::cat(&runs, 0).view(&shape[..]))
    };
    let whole = tempfile::NamedTempFile::new().unwrap();
    let tensors = index[set].as_object().unwrap().iter().map(join).collect();
    TensorFile::write(whole.path(), &tensors).unwrap();
    fs::read(whole.path()).unwrap()
}

/// Trains, and returns the folder of the last checkpoint.
fn saved_by(scratch: &Scratch, options: &str) -> String {
    scratch.json(&format!("{TRAIN} {options}"))["checkpoint"].as_str().unwrap().to_owned()
}

fn format_of(scratch: &Scratch, checkpoint: &str) -> Value {
    scratch.document(&format!("{checkpoint}/state.json"))["format_version"].clone()
}

#[test]
fn ranks_save_shards_unless_told_not_to_and_every_command_reads_them() {
    let scratch = Scratch::new();
    let layout = "--max-updates 5 --replicas 2 --set pipeline.pipelined_layers=null \
                  --set pipeline.num_devices=2";
    let [alone, sharded, whole] = [
        "--out alone --devices 4",
        "--out sharded --processes 4",
        "--out whole --processes 2 --set trainer.sharded_checkpoints=false",
    ]
    .map(|options| saved_by(&scratch, &format!("{layout} {options}")));
    assert_eq!([&alone, &sharded, &whole].map(|it| format_of(&scratch, it)), [2, 3, 2]);
    for set in ["weights", "optimizer"] {
        let [alone, sharded, whole] =
            [&alone, &sharded, &whole].map(|folder| tensor_bytes(&scratch.path(folder), set));
        assert!(sharded == alone && whole == alone, "{set}");
    }

    let (index, exported) = (format!("{sharded}/shards.json"), scratch.export("alone"));
    for source in ["sharded", &sharded, &index, &format!("{sharded}/weights.safetensors")] {
        assert!(scratch.export(source) == exported, "{source}");
    }
    assert!(scratch.export("sharded --best") == scratch.export("alone --best"));
    let expected = scratch.json(&format!("eval TINY --checkpoint {alone}"));
    for processes in [1, 3] {
        let scored =
            scratch.json(&format!("eval TINY --checkpoint {sharded} --processes {processes}"));
        assert_eq!(
            (&scored["metrics"], &scored["checkpoint"]),
            (&expected["metrics"], &json!(index))
        );
    }
    let first = format!("--set arch.args.load_checkpoint={sharded} --max-updates 0");
    saved_by(&scratch, &format!("{first} --processes 2 --out next"));
    assert!(scratch.export("next") == exported);

    let shard = format!("{sharded}/weights-00001-of-00004.safetensors");
    scratch.write("lone.safetensors", scratch.read(&shard));
    for file in [&shard, "lone.safetensors"] {
        scratch.fails(&format!("export {file} --out part"), 2, &["one rank's shard", "its folder"]);
    }
    fs::rename(scratch.path(&sharded), scratch.path("copy")).unwrap();
    scratch.fails("export alone --out copy/more", 2, &["among a run's checkpoints"]);
}

/// Kills a run of four ranks while it saves that `update`, and tells whether that was in time. It kills
/// one `victim` once that has begun to write, or else all ranks once so many `files` are begun.
fn kill_in_a_save(scratch: &Scratch, update: usize, victim: Option<usize>, files: usize) -> bool {
    let command = format!("{TRAIN} --out run --set trainer.save_every_updates=1");
    let mut ranks = Launcher::new(4).start_all(scratch, &command);
    let whole = scratch.path(&format!("run/checkpoints/update-{update:08}-epoch-{}", update / 4));
    let partial = whole.with_extension("partial");
    let has_begun = || match victim {
        Some(rank) => partial.join(format!("weights-{rank:05}-of-00004.safetensors")).exists(),
        None => fs::read_dir(&partial).is_ok_and(|entries| entries.count() >= files),
    };
    let mut was_seen = false;
    wait_until(&mut ranks[0], || {
        was_seen = has_begun();
        was_seen || whole.exists()
    });
    let mut killed: Vec<Child> = match victim {
        Some(rank) => vec![ranks.remove(rank)],
        None => std::mem::take(&mut ranks),
    };
    killed.iter_mut().for_each(|rank| rank.kill().unwrap());
    all_end(ranks, 1, &format!("rank {} is lost", victim.unwrap_or_default()));
    killed.iter_mut().for_each(|rank| _ = rank.wait().unwrap());
    was_seen && !whole.exists()
}

fn kill_and_resume(number: usize) {
    // Every fourth update ends an epoch, and its checkpoint has either of two names.
    let update = (2..20).filter(|update| update % 4 > 0).cycle().nth(3 * number).unwrap();
    let (victim, files) = ((number % 2 == 1).then_some(number / 2 % 4), 1 + number / 2 % 8);
    let attempt = |_| Some(Scratch::new()).filter(|it| kill_in_a_save(it, update, victim, files));
    let scratch = (0..20).find_map(attempt).expect("no kill came before its save had ended");
    println!("update {update}, victim {victim:?}: {:?}", checkpoints(&scratch, "run"));
    for processes in 1..=3 {
        let run = format!("on-{processes}");
        let copied = scratch.run_with(Command::new("cp"), &format!("-r run {run}"));
        copied.succeeded("cp");
        let resumed =
            scratch.succeeds(&format!("{TRAIN} --out {run} --resume --processes {processes}"));
        resumed.assert_says(&format!("Resuming from {run}/checkpoints/update-{:08}", update - 1));
        assert!(!resumed.stderr.contains("warning"), "{}", resumed.stderr);
        assert!(ending(&scratch, &run) == *ALONE, "run {number} on {processes} ranks");
        assert!(checkpoints(&scratch, &run).iter().all(|name| !name.ends_with(".partial")));
    }
}

#[test]
fn runs_killed_during_a_sharded_save_resume_to_the_same_bits_on_one_two_and_three_ranks() {
    [5, 8].into_iter().for_each(kill_and_resume);
}

#[test]
#[ignore = "full size"]
fn full_size_twenty_runs_killed_during_a_sharded_save_resume_to_the_same_bits() {
    (0..20).for_each(kill_and_resume);
}

#[test]
fn a_full_disk_on_one_rank_gives_all_the_same_error_and_no_half_checkpoint() {
    let scratch = Scratch::new();
    let command = format!("{TRAIN} --out run --resume --set trainer.save_every_updates=2");
    let mut ranks = Launcher::new(3).start_all(&scratch, &command);
    wait_until(&mut ranks[0], || logged_lines(&scratch) >= 3);
    send(&ranks[0], "STOP");
    // Every later save of rank 1 goes to a device that is always full.
    let done = scratch.updates("run").len();
    for (update, epoch) in (done + 3..=20).flat_map(|it| [(it, (it - 1) / 4), (it, it / 4)]) {
        let partial = format!("run/checkpoints/update-{update:08}-epoch-{epoch}.partial");
        if !scratch.path(&partial).exists() {
            scratch.link(
                &format!("{partial}/optimizer-00001-of-00003.safetensors"),
                "/dev/full".as_ref(),
            );
        }
    }
    send(&ranks[0], "CONT");
    let ends = all_end(ranks, 1, "No space left");
    let errors = Vec::from_iter(ends.iter().map(|end| end.stderr.split_once("error: ").unwrap().1));
    assert!(errors.iter().all(|error| *error == errors[0]), "{errors:#?}");
    for words in ["cannot save a checkpoint", "rank 1 cannot write optimizer-00001", "--resume"] {
        assert!(errors[0].contains(words), "{}", errors[0]);
    }
    for name in checkpoints(&scratch, "run").iter().filter(|name| !name.ends_with(".partial")) {
        let folder = scratch.path("run/checkpoints").join(name);
        baton_runtime::Checkpoint::open(&folder).unwrap().verify().unwrap();
    }
    scratch.succeeds(&format!("{command} --processes 2")).assert_says("Resuming from");
    assert!(ending(&scratch, "run") == *ALONE);
}

#[test]
fn a_damaged_shard_is_found_by_its_rank_and_one_that_a_rank_does_not_see_is_not_damaged() {
    let (scratch, elsewhere) = (Scratch::new(), Scratch::new());
    let options = "--out run --resume --set trainer.save_every_updates=1";
    let newest = saved_by(&scratch, &format!("{options} --processes 2 --max-updates 6"));
    let (before, launcher) = (checkpoints(&scratch, "run"), Launcher::new(2));
    let start = |(rank, folder)| launcher.start(folder, rank, &format!("{TRAIN} {options}"));
    all_end([(0, &scratch), (1, &elsewhere)].map(start), 2, "in a bucket that all ranks share");
    assert_eq!(checkpoints(&scratch, "run"), before);

    let shard = format!("{newest}/optimizer-00001-of-00002.safetensors");
    let mut bytes = scratch.read(&shard);
    *bytes.last_mut().unwrap() ^= 1;
    scratch.write(&shard, bytes);
    let resumed = scratch.succeeds(&format!("{TRAIN} {options} --processes 2"));
    resumed.assert_says(&format!("{shard}: damaged"));
    assert!(scratch.path(&format!("{newest}.damaged")).is_dir());
    assert!(ending(&scratch, "run") == *ALONE);
}

#[test]
fn ranks_that_diverge_set_their_shards_aside() {
    for every in [1, 1000] {
        let scratch = Scratch::new();
        let options =
            format!("--out run --resume --processes 2 --set trainer.save_every_updates={every}");
        let good = saved_by(&scratch, &format!("{options} --max-updates 1"));
        let failed = scratch.run(&format!("{TRAIN} {options} --set optimizer.args.lr=1e30"));
        assert_eq!(failed.status, Some(1), "{}", failed.stderr);
        failed.assert_says(&format!("--resume goes on from {good}"));
        let aside = checkpoints(&scratch, "run").pop().unwrap();
        assert!(aside.ends_with(".diverged"), "{aside}");
        let aside = scratch.path("run/checkpoints").join(aside);
        baton_runtime::Checkpoint::open(&aside).unwrap().verify().unwrap();
    }
}

/// Writes the tensors of `file` into `folder` as Hugging Face's libraries shard them, in three files.
fn write_hub_shards(scratch: &Scratch, file: &TensorFile, folder: &str) {
    let (mut shards, mut weight_map) = (BTreeMap::<_, BTreeMap<_, _>>::new(), BTreeMap::new());
    for (number, name) in file.shapes().into_keys().enumerate() {
        let shard = format!("model-{:05}-of-00003.safetensors", number % 3 + 1);
        shards.entry(shard.clone()).or_default().insert(name.clone(), file.read(&name).unwrap());
        weight_map.insert(name, shard);
    }
    let index = json!({"metadata": {"total_size": 0}, "weight_map": weight_map});
    scratch.write(&format!("{folder}/model.safetensors.index.json"), index.to_string());
    for (shard, tensors) in shards {
        TensorFile::write(&scratch.path(&format!("{folder}/{shard}")), &tensors).unwrap();
    }
}

#[test]
fn hugging_faces_shards_load_from_a_folder_the_hubs_cache_or_their_index() {
    let scratch = Scratch::new();
    scratch.link("bert.json", &repository("configs/bert-tiny.json"));
    let train = "train bert.json --set bert_model_config.layer_norm=post --set validation=null \
                 --max-updates";
    scratch.json(&format!("{train} 2 --out source"));
    let expected = scratch.export("source");
    let (cached, index) = ("hub/models--lab--tiny", "model/model.safetensors.index.json");
    scratch.write(&format!("{cached}/refs/main"), "abc");
    for folder in ["model", &format!("{cached}/snapshots/abc")] {
        write_hub_shards(&scratch, &scratch.tensors("exported.safetensors"), folder);
    }
    let pretrained = "--set use_pretrain=true --set bert_model_file";
    let sources = [
        format!("{pretrained}=model --processes 2"),
        format!("{pretrained}=lab/tiny"),
        format!("--set load_checkpoint={index}"),
    ];
    for (run, source) in sources.iter().enumerate() {
        let mut program = Command::new(BATON);
        program.env("HF_HUB_CACHE", scratch.path("hub")).env("HF_HUB_OFFLINE", "1");
        scratch.run_with(program, &format!("{train} 0 {source} --out {run}")).succeeded(source);
        assert!(scratch.export(&run.to_string()) == expected, "{source}");
    }
    assert!(scratch.export(index) == expected);

    let (whole, last) = (scratch.text(index), "model-00003-of-00003.safetensors");
    let command = format!("{train} 0 {pretrained}=model --out refused");
    for (text, words) in [
        (whole.replace(last, "model-00004-of-00003.safetensors"), "has no model-00004"),
        (whole.replace(last, "model-00001-of-00003.safetensors"), "which lacks that"),
        (whole.replace(last, "../exported.safetensors"), "not a file beside it"),
        ("[".to_owned(), "not an index of weights"),
    ] {
        scratch.write(index, text);
        scratch.fails(&command, 2, &["bert_model_file", words]);
    }
}

#[test]
fn a_first_weight_that_one_rank_cannot_read_stops_all() {
    let scratch = Scratch::new();
    // The same length keeps the header valid, and the dtype is one that Baton does not read.
    let mut bytes = fs::read(fixture("golden/weights.safetensors")).unwrap();
    let name = bytes.windows(18).position(|it| it == b"\"vid_proj.0.weight").unwrap();
    let dtype = name + bytes[name..].windows(3).position(|it| it == b"F32").unwrap();
    bytes[dtype] = b'U';
    scratch.write("weights", bytes);
    let command =
        format!("{TRAIN} --out run --set arch.args.load_checkpoint=weights --processes 4");
    scratch.fails(&command, 2, &["rank 3: weights: `vid_proj.0.weight` is U32"]);
}

/// Returns the options for a BERT of this size in the tiny config.
pub fn bert_of(width: usize, layers: usize) -> String {
    let sizes = [
        ("hidden_size", width),
        ("intermediate_size", 4 * width),
        ("num_attention_heads", width / 64),
        ("num_hidden_layers", layers),
    ];
    let sizes = sizes.map(|(key, size)| format!("--set bert_model_config.{key}={size}")).join(" ");
    format!("{sizes} --set validation.max_samples=32")
}

#[test]
#[ignore = "full size"]
fn full_size_no_rank_of_four_holds_more_than_its_share_and_an_export_holds_little() {
    let scratch = Scratch::new();
    scratch.link("bert.json", &repository("configs/bert-tiny.json"));
    let train = format!(
        "train bert.json {} --threads 1 --set trainer.save_every_updates=2",
        bert_of(512, 16)
    );
    let assert_small = |options: &str| {
        let launcher = Launcher::new(4);
        let start = |rank: usize| {
            let mut time = Command::new("/usr/bin/time");
            time.args(["--format=%M", &format!("--output=kibibytes-{rank}"), BATON]);
            launcher.start_as(time, &scratch, rank, &format!("{train} {options}"))
        };
        let end = |rank: Child| Finished::from(rank.wait_with_output().unwrap());
        let [leader, ..] = [0, 1, 2, 3].map(start).map(|rank| end(rank).succeeded(options));
        assert!(!leader.stderr.contains("Training waits"), "{}", leader.stderr);
        let peak =
            |rank| scratch.text(&format!("kibibytes-{rank}")).trim().parse::<u64>().unwrap() >> 10;
        let peaks = [0, 1, 2, 3].map(peak);
        println!("{options}: {peaks:?} MiB");
        assert!(peaks.iter().all(|&peak| peak < 650), "{peaks:?}");
        leader
    };
    assert_small("--out run --max-updates 5");
    assert_small("--out run --max-updates 11 --resume").assert_says("Resuming from");

    saved_by(&scratch, "--out tiny --max-updates 0");
    let (_, idle) = scratch.json_and_memory("export tiny --out tiny.safetensors");
    let (_, peak) = scratch.json_and_memory("export run --out first.safetensors");
    let size = scratch.path("first.safetensors").metadata().unwrap().len();
    println!("an export of {} MiB: {} MiB, and a tiny one {}", size >> 20, peak >> 20, idle >> 20);
    assert!(size >> 20 >= 193 && peak < idle + size / 4);
    assert_small("--out next --max-updates 5 --set load_checkpoint=first.safetensors");
}

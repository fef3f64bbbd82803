//! A run in a bucket is the run that a folder would hold, however it was stopped.

use std::fs;

use serde_json::json;

use super::cloud::Cloud;
use super::{DATA, assert_same_run};
use crate::runs::send;
use crate::support::{CLIPS, Scratch, clip_table};
use crate::trainer::checkpoints;

const OBJECTS: usize = 1_080;
/// This trains for six updates over all the objects. The optimizer's file has 13 MB, which makes two
/// parts.
const LARGE: &str = "train TINY --threads 1 --resume --set trainer.epochs=1 --set trainer.verbosity=2
    --set trainer.max_samples_per_epoch=null --set data_loader.training.manifest=many.csv
    --set data_loader.training.batch_size=60 --set data_loader.training.num_workers=4
    --set arch.args.projection_dim=32768 --set trainer.save_every_updates=1 --set trainer.keep_last=2";
/// This trains for twelve updates in three epochs.
const SMALL: &str =
    "train TINY --threads 1 --resume --set trainer.epochs=3 --set trainer.keep_last=1";

/// Makes a folder with the tiny config's clips, and `many.csv`, which lists more copies than a
/// listing's page holds.
fn many_clips() -> Scratch {
    let (data, table) = (Scratch::new(), clip_table("train.csv"));
    let rows = table.lines().skip(1).map(|row| row.split_once(',').unwrap());
    let mut manifest = "path,caption\n".to_owned();
    for (number, (path, caption)) in rows.cycle().take(OBJECTS).enumerate() {
        let name = format!("many/caf\u{e9} {number}+100%.mp4");
        data.write(&name, fs::read(CLIPS.join(path)).unwrap());
        manifest += &format!("{name},{caption}\n");
    }
    data.write("many.csv", manifest);
    data
}

fn killed_during_an_upload(provider: &'static str) {
    let (cloud, data, unbroken) = (Cloud::start(provider), many_clips(), Scratch::new());
    unbroken.link("data", &data.path(""));
    unbroken.json(&format!("{LARGE} --out run --set data_loader.training.data_dir=data"));
    cloud.upload(&CLIPS, "clips");
    cloud.upload(&data.path(""), "clips");
    cloud.ask(json!(["fail_every", 101]));

    let (train, first) = (format!("{LARGE} {DATA} --out BUCKET/runs/a"), Scratch::new());
    let mut child = cloud.held_at(cloud.command(&first, &train), "PUT .*partNumber=2", 2);
    child.kill().unwrap();
    assert_eq!(cloud.wait(child).status, None);
    let left = cloud.download("runs/a");
    let has_state =
        |name: &String| left.path(&format!("run/checkpoints/{name}/state.json")).exists();
    assert_eq!(Vec::from_iter(checkpoints(&left, "run").iter().map(has_state)), [true, false]);
    assert_eq!(cloud.ask(json!(["unfinished_uploads"])), 1);

    let end = cloud.run(cloud.command(&Scratch::new(), &train)).succeeded(&train);
    let resumed = cloud.named("Resuming from BUCKET/runs/a/checkpoints/update-00000001");
    assert!(end.stderr.contains(&resumed) && !end.stderr.contains("warning"), "{}", end.stderr);
    assert_same_run(&cloud.download("runs/a"), &unbroken);
    assert_eq!(cloud.ask(json!(["count_distinct", "GET /lab/clips/many/"])), OBJECTS);
    assert_ne!(cloud.ask(json!(["count_distinct", "continuation-token"])), 0);
}

#[test]
#[ignore = "needs moto"]
fn a_run_on_s3_that_is_killed_during_an_upload_resumes_elsewhere_to_the_same_bits() {
    killed_during_an_upload("s3");
}

#[test]
#[ignore = "needs moto"]
fn so_does_one_through_googles_api() {
    killed_during_an_upload("gcp");
}

#[test]
#[ignore = "needs moto"]
fn ranks_signals_and_the_other_commands_work_with_a_bucket() {
    let (cloud, local) = (Cloud::start("s3"), Scratch::new());
    local.json(&format!("{SMALL} --out run"));
    cloud.upload(&CLIPS, "clips");
    let train = format!("{SMALL} {DATA} --set trainer.save_dir=BUCKET/runs --processes 2");
    let first = Scratch::new();
    let child = cloud.held_at(cloud.command(&first, &train), "PUT .*/state.json", 1);
    send(&child, "TERM");
    cloud.ask(json!(["release"]));
    let end = cloud.wait(child);
    assert_eq!(end.status, Some(143), "{}", end.stderr);
    // The run has its own tokenizer.
    let summary = cloud.json_elsewhere(&format!("{train} --set arch.args.text_params.model=/gone"));
    assert_eq!(summary["run_dir"], "s3://lab/runs/tiny");
    assert_eq!(summary["changes"], json!([]));
    assert_same_run(&cloud.download("runs/tiny"), &local);

    let (scratch, run) = (Scratch::new(), "BUCKET/runs/tiny");
    let scored = cloud.json(&scratch, &format!("eval {run}"));
    assert_eq!(scored["metrics"], local.json("eval run")["metrics"]);
    assert!(scored["checkpoint"].as_str().unwrap().starts_with("s3://lab/runs/tiny/checkpoints/"));
    cloud.json(&scratch, &format!("export {run} --best --out BUCKET/out/best.safetensors"));
    let exported = cloud.download("out").read("run/best.safetensors");
    assert!(exported == local.export("run --best"));
    for (out, cause) in
        [("checkpoints/a", "among a run's checkpoints"), ("config.json", "a run's own files")]
    {
        let end = cloud.run(cloud.command(&scratch, &format!("export {run} --out {run}/{out}")));
        cloud.assert_failed(&end, 2, &[cause]);
    }

    cloud.json(&scratch, &format!("embed TINY --checkpoint {run} --out BUCKET/out/e.safetensors"));
    local.json("embed TINY --checkpoint run --out e.safetensors");
    let embedded = cloud.download("out").read("run/e.safetensors");
    assert!(embedded == local.read("e.safetensors"));

    let tune = "train TINY --out tuned --max-updates 1 --set arch.args.load_checkpoint";
    let tuned = cloud.json(&scratch, &format!("{tune}=BUCKET/out/best.safetensors"));
    assert_eq!(tuned["loss"], local.json(&format!("{tune}=run"))["loss"]);
    let end = cloud.run(cloud.command(&scratch, &format!("train TINY --out {run}")));
    cloud.assert_failed(&end, 2, &["BUCKET/runs/tiny already holds a run"]);
}

#[test]
#[ignore = "needs moto"]
fn ranks_killed_before_one_shard_is_up_leave_no_checkpoint_and_resume_on_other_ranks() {
    let (cloud, local, first) = (Cloud::start("s3"), Scratch::new(), Scratch::new());
    local.json(&format!("{SMALL} --out run"));
    let train = format!("{SMALL} --out BUCKET/run --processes");
    let command = cloud.command(&first, &format!("{train} 3"));
    let mut child = cloud.held_at(command, "PUT .*/optimizer-00002-of-00003", 2);
    child.kill().unwrap();
    cloud.ask(json!(["release"]));
    assert_eq!(cloud.wait(child).status, None);
    let left = cloud.download("run");
    let has_state =
        |name: &String| left.path(&format!("run/checkpoints/{name}/state.json")).exists();
    assert_eq!(Vec::from_iter(checkpoints(&left, "run").iter().map(has_state)), [true, false]);

    let end = cloud.run(cloud.command(&Scratch::new(), &format!("{train} 2"))).succeeded(&train);
    ["Resuming from", "Removed the unfinished"].iter().for_each(|words| end.assert_says(words));
    assert_same_run(&cloud.download("run"), &local);
}

#[test]
#[ignore = "needs moto"]
fn a_second_writer_takes_over_and_a_damaged_checkpoint_is_set_aside() {
    let (cloud, local, first) = (Cloud::start("s3"), Scratch::new(), Scratch::new());
    let train = format!("{SMALL} --set trainer.keep_last=3");
    local.json(&format!("{train} --out run"));
    let train = format!("{train} --out BUCKET/run");
    let displaced = cloud.held_at(cloud.command(&first, &train), "PUT .*/metrics.jsonl", 2);
    cloud.json_elsewhere(&format!("{train} --max-updates 8"));
    cloud.ask(json!(["release"]));
    cloud.assert_failed(&cloud.wait(displaced), 1, &["another process has taken over the run"]);

    let damaged = "checkpoints/update-00000008-epoch-2";
    cloud.ask(json!(["put", format!("run/{damaged}/optimizer.safetensors"), ""]));
    cloud.json_elsewhere(&train);
    let copy = cloud.download("run");
    let aside = copy.path(&format!("run/{damaged}.damaged"));
    assert_eq!(fs::read_dir(&aside).unwrap().count(), 3);
    fs::remove_dir_all(aside).unwrap();
    assert_same_run(&copy, &local);
}

//! Checks runs, latent files and an index that the release wrote, against what it made of them itself.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, SystemTime};

use baton_recipes::diffusion::data::Latents;
use serde_json::Value;
use tch::Tensor;

use crate::support::{Scratch, assert_close, fixture};

/// Lists each run's folder, and the arguments that trained it.
const RUNS: [(&str, &str); 5] = [
    ("frozen", "frozen.json"),
    ("bert", "bert.json"),
    ("gnmt", "gnmt.json"),
    ("auto-encoder", "diffusion.json --model diffusion_auto_encoder"),
    ("transformer", "diffusion.json --model transformer_ardm"),
];

/// Copies the folder as the release left it, with the files' times that the index knows.
fn copy_of_the_release() -> Scratch {
    let (scratch, time) = (Scratch::new(), Duration::from_secs(1_700_000_000));
    for folder in ["released/inputs", "released/written"].map(fixture) {
        let entries = walkdir::WalkDir::new(&folder).into_iter().map(Result::unwrap);
        for file in entries.filter(|entry| entry.file_type().is_file()) {
            let name = file.path().strip_prefix(&folder).unwrap().to_str().unwrap();
            scratch.write(name, fs::read(file.path()).unwrap());
            let copy = File::options().write(true).open(scratch.path(name)).unwrap();
            copy.set_modified(SystemTime::UNIX_EPOCH + time).unwrap();
        }
    }
    scratch
}

/// Parses each line of a file in `answers`.
fn answers(file: &str) -> Vec<Value> {
    let text = fs::read_to_string(fixture("released/answers").join(file)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Asserts that everything in `then` is in `now`. It compares numbers up to rounding and paths by
/// their last part, and ignores speeds.
#[track_caller]
fn assert_agrees(now: &Value, then: &Value, place: &str) {
    match then {
        Value::Object(keys) => {
            for (key, then) in keys.iter().filter(|(key, _)| *key != "samples_per_second") {
                assert_agrees(&now[key], then, &format!("{place}.{key}"));
            }
        }
        Value::Array(list) => {
            assert_eq!(now.as_array().map(Vec::len), Some(list.len()), "{place}");
            for (index, then) in list.iter().enumerate() {
                assert_agrees(&now[index], then, &format!("{place}.{index}"));
            }
        }
        Value::Number(_) => {
            let [now, then] = [now, then].map(|value| Tensor::from(value.as_f64().expect(place)));
            assert_close(&now, &then, place);
        }
        Value::String(_) => {
            let [now, then] = [now, then].map(|value| Path::new(value.as_str().expect(place)));
            assert_eq!(now.file_name(), then.file_name(), "{place}");
        }
        _ => assert_eq!(now, then, "{place}"),
    }
}

#[test]
fn each_run_scores_and_exports_as_it_did_and_has_a_report() {
    for (run, _) in RUNS {
        let scratch = copy_of_the_release();
        let then = &answers(&format!("{run}-eval.json"))[0];
        assert_agrees(&scratch.json(&format!("eval {run}")), then, run);
        let weights = scratch.read(then["checkpoint"].as_str().unwrap());
        assert!(scratch.export(run) == weights, "{run} exports other bytes");
        let report = scratch.json(&format!("report {run} --out {run}.html"));
        assert_eq!(report["updates"][0], 3, "{run}");
    }
}

#[test]
fn each_run_resumes_to_the_losses_that_the_release_reached() {
    let scratch = copy_of_the_release();
    for (run, arguments) in RUNS {
        let summary = scratch.json(&format!("train {arguments} --out {run} --resume"));
        assert_eq!(summary["updates"], 6, "{run}");
        assert_eq!(summary["changes"].as_array().map(Vec::len), Some(0), "{run}");
        let log = scratch.lines(&format!("{run}/metrics.jsonl"), "update");
        assert_agrees(&log.into(), &answers(&format!("{run}-resumed.jsonl")).into(), run);
    }
}

#[test]
fn each_run_resumes_on_two_three_and_four_ranks_as_it_does_alone() {
    for (run, arguments) in RUNS {
        let endings = [1, 2, 3, 4].map(|ranks| {
            let scratch = copy_of_the_release();
            let (stages, replicas) = if ranks == 4 { (2, 2) } else { (ranks, 1) };
            let summary = scratch.json(&format!(
                "train {arguments} --out {run} --resume --processes {ranks} --replicas {replicas} \
                 --set pipeline.pipelined_layers=null --set pipeline.num_devices={stages}"
            ));
            assert_eq!(summary["updates"], 6, "{run}");
            let log = scratch.lines(&format!("{run}/metrics.jsonl"), "update");
            assert_agrees(&log.into(), &answers(&format!("{run}-resumed.jsonl")).into(), run);
            scratch.export(run)
        });
        // Replicas change the rounding, and nothing else does.
        assert!(endings[1] == endings[0] && endings[2] == endings[0], "{run}");
    }
}

#[test]
fn the_latent_files_hold_what_their_auto_encoder_gives() {
    let scratch = copy_of_the_release();
    assert_eq!(scratch.json("embed auto-encoder --videos clips.csv --out again")["items"], 4);
    for clip in 0..4 {
        let [now, then] = ["again", "latents"].map(|folder| {
            Latents::read(&scratch.path(&format!("{folder}/{clip:08}-{clip}.safetensors"))).unwrap()
        });
        assert_eq!((&now.prompt, &now.shape), (&then.prompt, &then.shape));
        assert_close(&Tensor::from_slice(&now.values), &Tensor::from_slice(&then.values), "values");
    }
}

#[test]
fn the_index_is_searched_as_it_was_and_takes_a_changed_file() {
    let scratch = copy_of_the_release();
    let assert_same_search = || {
        let found = scratch.json("search index a red ball rolls");
        assert_agrees(&found, &answers("search.json")[0], "search");
    };
    assert_same_search();
    scratch.write("clips/2.mp4", scratch.read("clips/2.mp4"));
    let summary = scratch.json("index clips --checkpoint frozen --out index");
    assert_eq!(["embedded", "unchanged", "removed"].map(|key| &summary[key]), [1, 3, 0]);
    assert_same_search();
}

#[test]
fn an_index_without_checksums_is_still_refused_for_what_no_index_can_hold() {
    let scratch = copy_of_the_release();
    let description = scratch.text("index/index.json");
    scratch
        .write("index/index.json", description.replace("\"layers\": ", "\"layers\": 99999999999"));
    scratch.fails("search index a red ball rolls", 2, &["index.json is damaged", "`text.layers`"]);
    scratch.json("index clips --checkpoint frozen --out index");
    let found = scratch.json("search index a red ball rolls");
    assert_agrees(&found, &answers("search.json")[0], "search");
}

mod full_size {
    use std::process::Command;

    use super::*;
    use crate::support::BATON;

    #[test]
    #[ignore = "needs BATON_NEWEST, a build for the newest torch"]
    fn each_run_moves_back_and_forth_between_the_builds_for_two_versions_of_torch() {
        let newest = std::env::var("BATON_NEWEST").expect("BATON_NEWEST is not set");
        let (scratch, builds) = (copy_of_the_release(), [BATON, &newest]);
        let json = |build: &str, command: &str| {
            let command = format!("{command} --json");
            scratch.run_with(Command::new(build), &command).succeeded(&command).json()
        };
        let [old, new] = builds.map(|build| json(build, "doctor")["checks"][0]["found"].clone());
        assert!(old != new, "both builds load libtorch {old}");
        for (run, arguments) in RUNS {
            for (updates, build) in (4..=6).zip(builds.iter().cycle()) {
                let train = format!("train {arguments} --out {run} --resume");
                assert_eq!(
                    json(build, &format!("{train} --max-updates {updates}"))["updates"],
                    updates
                );
                let [old, new] = builds.map(|build| {
                    json(build, &format!("export {run} --out {run}.safetensors"));
                    scratch.read(&format!("{run}.safetensors"))
                });
                assert!(old == new, "{run} exports other bytes after {updates} updates");
            }
            let mut then = answers(&format!("{run}-resumed.jsonl"));
            then.retain(|line| line.get("loss").is_some());
            assert_agrees(&scratch.updates(run).into(), &then.into(), run);
        }
    }
}

//! Tests cases that could give a wrong result, or a message about the wrong cause.

use std::fs;

use serde_json::{Value, json};

use crate::support::{CLIPS, Finished, Scratch, clip_table, column, fixture, read_json};

const OWN_TABLES: &str = "TINY --set data_loader.training.data_dir=. \
    --set data_loader.inference.data_dir=. --set data_loader.inference.subsample=1";

/// Writes a table of the clips, with the rows that `change` leaves.
pub fn write_table(scratch: &Scratch, set: &str, change: impl FnOnce(&mut Vec<&str>)) {
    if !scratch.path(set).exists() {
        scratch.link(set, &CLIPS.join(set));
    }
    let table = clip_table(&format!("{set}.csv"));
    let mut rows = Vec::from_iter(table.lines().skip(1));
    change(&mut rows);
    scratch.write(&format!("{set}.csv"), format!("path,caption\n{}", rows.join("\n")));
}

/// Returns the JSON and the standard error of a command that must succeed.
fn told(scratch: &Scratch, command: &str) -> (Value, String) {
    let end = scratch.succeeds(&format!("{command} --json"));
    (end.json(), end.stderr)
}

#[test]
fn a_resume_tells_of_a_sorted_table_and_not_of_one_that_is_only_saved_in_another_way() {
    let scratch = Scratch::new();
    ["train", "test"].iter().for_each(|set| write_table(&scratch, set, |rows| rows.truncate(30)));
    let changes = |updates: u8| {
        let command = format!("train {OWN_TABLES} --out run --resume --max-updates {updates}");
        scratch.json(&command)["changes"].clone()
    };
    changes(1);
    let table = scratch.text("train.csv");
    scratch.write("train.csv", table.replace(',', ";").replace('\n', "\r\n"));
    assert_eq!(changes(2), json!([]));
    write_table(&scratch, "train", |rows| {
        rows.truncate(30);
        rows.reverse();
    });
    assert_eq!(changes(3), json!(["the contents of the training set"]));
}

#[test]
fn the_best_score_of_another_validation_set_neither_counts_nor_stops_the_run() {
    let scratch = Scratch::new();
    write_table(&scratch, "train", |rows| rows.truncate(12));
    // All of four clips are among the best five.
    write_table(&scratch, "test", |rows| rows.truncate(4));
    let train = format!("train {OWN_TABLES} --out run --resume --set trainer.early_stop=0");
    let best = |summary: &Value| {
        let state = scratch.path(summary["checkpoint"].as_str().unwrap()).join("state.json");
        read_json(&state)["state"]["caller"]["best"]["score"].as_f64().unwrap()
    };
    let first = scratch.json(&train);
    assert_eq!(best(&first), 100.0);
    // The run has ended, so this one only scores. The next trains on.
    for (rows, more) in [(30, ""), (60, "--set trainer.epochs=3")] {
        write_table(&scratch, "test", |all| all.truncate(rows));
        let (summary, said) = told(&scratch, &format!("{train} {more}"));
        assert!(said.contains("the best score no longer counts"), "{said}");
        let recall = summary["metrics"]["t2v_metrics"]["R5"].as_f64().unwrap();
        assert!(best(&summary) < 100.0 && best(&summary) >= recall);
        assert_eq!(summary["updates"] == first["updates"], more.is_empty());
        scratch.json("export run --best --out best.safetensors");
    }
}

#[test]
fn clips_with_absolute_paths_may_move() {
    let scratch = Scratch::new();
    write_table(&scratch, "train", |_| ());
    write_table(&scratch, "test", |_| ());
    let table = scratch.text("test.csv");
    for (folder, updates) in [("here", 1), ("there", 2)] {
        scratch.link(folder, &CLIPS.join("test"));
        let absolute = format!("\n{}/", scratch.path(folder).display());
        scratch.write("test.csv", table.replace("\ntest/", &absolute));
        assert!(scratch.text("test.csv").contains(folder));
        let train = format!("train {OWN_TABLES} --out run --resume --max-updates {updates}");
        assert_eq!(scratch.json(&train)["changes"], json!([]));
    }
}

#[test]
fn extending_a_finished_run_tells_how_the_learning_rate_jumps() {
    let scratch = Scratch::new();
    let train = "train TINY --out run --resume --set lr_scheduler.type=get_linear_schedule_with_warmup \
        --set lr_scheduler.args.num_warmup_steps=0";
    scratch.json(&format!("{train} --max-updates 3"));
    let (_, said) = told(&scratch, train);
    assert!(!said.contains("learning rate"), "{said}");
    let (_, said) = told(&scratch, &format!("{train} --set trainer.epochs=4"));
    assert!(said.contains("was 1.25e-4 at the last update, and goes on at 5.00e-4"), "{said}");
}

#[test]
fn the_original_loader_may_be_a_list_of_one_and_have_all_of_its_keys() {
    let scratch = Scratch::new();
    let tiny = read_json(&fixture("tiny.json"));
    let mut loader =
        json!({"type": "TextVideoDataLoader", "args": tiny["data_loader"]["training"]});
    let trained = |run: &str, loader: &Value| {
        let config = json!({
            "arch": {"args": tiny["arch"]["args"]},
            "data_loader": loader,
            "optimizer": tiny["optimizer"],
            "trainer": {"epochs": 1, "max_samples_per_epoch": 8},
        });
        scratch.write("config.json", config.to_string());
        scratch.json(&format!("train config.json --out {run}"));
        scratch.export(run)
    };
    let plain = trained("plain", &loader);
    loader["args"]["prefetch_factor"] = 2.into();
    loader["args"]["val_batch_size"] = 3.into();
    loader["args"]["tsfm_params"] = json!({"color_jitter": [0, 0, 0]});
    assert!(trained("listed", &json!([loader])) == plain);
    scratch.link("test", &CLIPS.join("test"));
    assert_eq!(scratch.json("index test --checkpoint listed --out index")["items"], 72);
    loader["args"]["tsfm_params"] = json!({"color_jitter": [0.4, 0.4, 0.1]});
    assert!(trained("jittered", &json!([loader])) != plain);

    // Equal pairs give the sum of two cross-entropies at chance, which tells the batch's size.
    let synthetic =
        r#"{"dataset_name":"synthetic","batch_size":8,"val_batch_size":4,"subsample":0.016}"#;
    scratch.json(&format!("train config.json --out sized --set data_loader.0.args={synthetic}"));
    let losses = column(&scratch.validations("sized"), "/metrics/validation/loss");
    assert!((losses[0] - 2.0 * 4_f64.ln()).abs() < 1e-3, "{losses:?}");
}

#[test]
fn a_text_model_with_only_a_word_list_trains_and_its_run_needs_it_no_more() {
    let scratch = Scratch::new();
    scratch.link("text/config.json", &fixture("golden/text/config.json"));
    scratch.write("text/vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nred\n");
    let train = "train TINY --out run --resume --set arch.args.text_params.model=text";
    scratch.json(&format!("{train} --max-updates 1"));
    fs::remove_dir_all(scratch.path("text")).unwrap();
    assert_eq!(scratch.json(&format!("{train} --max-updates 2"))["changes"], json!([]));
}

#[test]
fn a_key_is_only_offered_if_it_is_near() {
    let scratch = Scratch::new();
    for (key, hint) in
        [("ema", None), ("epoch", Some("`epochs`")), ("Keep_Lats", Some("`keep_last`"))]
    {
        let said = scratch.run(&format!("plan TINY --set trainer.{key}=1")).stderr;
        assert!(said.contains("is not a known key"), "{said}");
        assert_eq!(said.split_once("The nearest is ").map(|(_, key)| key.trim()), hint);
    }
}

#[test]
fn too_many_devices_are_refused_and_a_name_reaches_the_terminal_as_text() {
    let scratch = Scratch::new();
    let many = "train TINY --devices 3000 --set pipeline.pipelined_layers=null --set pipeline.num_devices=null";
    scratch.fails(many, 2, &["--devices is 3000", "at most 1024"]);
    let Finished { status, stdout, stderr } =
        scratch.run("train TINY --max-updates 1 --set name=a\x1b[2Jb");
    assert!(status == Some(0) && stdout.contains("[2Jb"), "{stdout}{stderr}");
    assert!(!(stdout + &stderr).contains('\x1b'));
}

#[test]
fn init_takes_a_json_list_and_names_the_folder_that_has_the_clips() {
    let scratch = Scratch::new();
    scratch.json("train TINY --max-updates 1 --out base");
    let clips = fs::read_dir(CLIPS.join("test")).unwrap().take(6);
    let rows = clips.enumerate().map(|(number, clip)| {
        scratch.write(&format!("media/{number}.mp4"), fs::read(clip.unwrap().path()).unwrap());
        json!({"path": format!("../media/{number}.mp4"), "caption": "a red square"})
    });
    scratch.write("tables/clips.json", Value::from_iter(rows).to_string());
    scratch.write("tables/notes.json", " {}");
    scratch.write("tables/sizes.json", "[1, 2]");
    let Finished { stdout, stderr, .. } = scratch.run("init tables --from base");
    let media = scratch.path("media").canonicalize().unwrap();
    assert!(stdout.contains(&format!(" index {} ", media.display())), "{stdout}{stderr}");
}

//! Tests the report's page, and the event files for TensorBoard.

use std::fmt::Write;
use std::fs;

use serde_json::{Value, json};

use crate::support::{BATON, CLIPS, Scratch, column, oracle};

const MARKUP: &str = "</p><script>alert(1)</script><img src=x> &amp; \"so\"";

/// Trains `<b>run`, whose held-out captions and file names are all markup.
fn train_on_markup(scratch: &Scratch) {
    let mut clips: Vec<_> =
        fs::read_dir(CLIPS.join("test")).unwrap().map(|it| it.unwrap().path()).collect();
    clips.sort();
    let mut table = String::new();
    for (number, clip) in clips.iter().take(6).enumerate() {
        let path = format!("\"><u>{number}.mp4");
        scratch.link(&format!("clips/{path}"), clip);
        let row = json!({"path": path, "caption": format!("{number}{MARKUP}")});
        writeln!(table, "{row}").unwrap();
    }
    scratch.write("clips/test.jsonl", table);
    let set = ["data_dir=clips", "manifest=test.jsonl", "subsample=1"]
        .map(|it| format!("--set data_loader.inference.{it}"));
    scratch.json(&format!("train TINY --devices 2 --out <b>run {}", set.join(" ")));
}

/// Writes 100,000 updates to `long/metrics.jsonl`, with a validation after every tenth.
fn write_long_log(scratch: &Scratch) {
    let mut log = String::new();
    for update in 1..=100_000 {
        let (loss, lr) = (9.0 / f64::from(update).sqrt() + f64::from(update % 7) / 50.0, 1e-4);
        let line = json!({"update": update, "loss": loss, "lr": lr, "samples": 8, "samples_per_second": 50 + update % 9});
        writeln!(log, "{line}").unwrap();
        if update % 10 == 0 {
            let line = json!({"update": update, "metrics": {"t2v_metrics": {"R1": update / 1000}}});
            writeln!(log, "{line}").unwrap();
        }
    }
    scratch.write("long/metrics.jsonl", log);
}

#[test]
fn a_run_keeps_its_measured_timeline_and_its_matches() {
    let scratch = Scratch::new();
    train_on_markup(&scratch);
    let split = scratch.document("<b>run/split.json");
    assert_eq!(split["measured_update"], 3);
    let peaks = column(split["devices"].as_array().unwrap(), "/peak_bytes");
    assert!(peaks.iter().all(|&peak| peak > 0.0));
    let layer = json!({"name": "txt_transformer[1]", "device": 1, "inputs": [1]});
    assert_eq!(split["layers"][2], layer);

    let matches = scratch.document("<b>run/matches.json");
    let own_rank = |query: &Value| {
        let own =
            query["clips"].as_array().unwrap().iter().find(|clip| clip["is_own"] == true).unwrap();
        let number = &query["caption"].as_str().unwrap()[..1];
        assert!(own["path"].as_str().unwrap().ends_with(&format!("{number}.mp4")));
        own["rank"].as_f64().unwrap()
    };
    let mean_rank = matches["queries"].as_array().unwrap().iter().map(own_rank).sum::<f64>() / 6.0;
    let scored = column(&scratch.validations("<b>run"), "/metrics/t2v_metrics/MeanR");
    assert!((mean_rank - scored.last().unwrap()).abs() < 1e-9);

    assert_eq!(scratch.json("report <b>run")["out"], "<b>run/report.html");
    let page = scratch.text("<b>run/report.html");
    assert!(["<script", "<u>", "<b>run", "src=x>"].iter().all(|markup| !page.contains(markup)));
    assert!(page.contains("data:image/png") && page.contains("&lt;script&gt;"));

    fs::remove_dir_all(scratch.path("clips")).unwrap();
    assert!(scratch.run("report <b>run").stderr.contains("there is no picture of 6 clips"));
}

#[test]
fn the_timeline_has_the_devices_of_all_ranks() {
    let scratch = Scratch::new();
    scratch.json("train TINY --processes 2 --max-updates 2 --out run");
    let split = scratch.document("run/split.json");
    let rows = split["timetable"]["rows"].as_array().unwrap();
    assert_eq!(column(rows, "/device"), [0.0, 1.0]);
    assert!(rows.iter().all(|row| row["slices"].as_str().unwrap().contains('B')));
}

#[test]
fn a_long_log_that_is_still_being_written_gives_a_small_page() {
    let scratch = Scratch::new();
    write_long_log(&scratch);
    let log = scratch.text("long/metrics.jsonl");
    scratch.write("long/metrics.jsonl", log + r#"{"update":100001,"lo"#);
    let written = scratch.json("report long");
    assert_eq!(written["updates"], json!([100_000]));
    assert!(written["bytes"].as_u64().unwrap() < 200_000);
}

#[test]
fn what_is_no_run_or_no_report_is_named_and_left_alone() {
    let scratch = Scratch::new();
    scratch.write("notes.html", "mine");
    scratch.fails("report absent", 2, &["absent is no run"]);
    scratch.fails("report notes.html", 2, &["notes.html is no run"]);
    scratch.write("run/metrics.jsonl", "{\"update\":1,\"loss\":null}\r\n\r\n");
    scratch.fails("report run --out notes.html", 2, &["notes.html exists"]);
    scratch.fails("plan TINY --html notes.html", 2, &["notes.html exists"]);
    assert_eq!(scratch.text("notes.html"), "mine");
    assert_eq!(scratch.json("report run run")["updates"], json!([1, 1]));
    scratch.write("run/split.json", r#"{"format_version": 2}"#);
    scratch.run("report run").assert_says("leaves out run/split.json: it is not of format 1");
    let extremes = "{\"update\":1,\"loss\":1.7e308}\n{\"update\":2,\"loss\":-1.7e308}\n";
    scratch.write("run/metrics.jsonl", extremes);
    assert_eq!(scratch.json("report run")["updates"], json!([2]));
    scratch.write("other/metrics.jsonl", "{\"update\":1}\nloss,lr\n");
    scratch.fails("report other", 2, &["metrics.jsonl, line 2"]);
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON and chromium"]
fn chromium_shows_all_parts_wide_and_narrow_and_fetches_nothing() {
    let scratch = Scratch::new();
    train_on_markup(&scratch);
    write_long_log(&scratch);
    scratch.json("report <b>run long --out runs.html");
    scratch.json("plan TINY --devices 4 --set name=<b>plan --html plan.html");
    let [runs, plan] = ["runs.html", "plan.html"].map(|page| {
        let shown: Value =
            serde_json::from_str(&oracle("browser.py", &[&scratch.path(page)])).unwrap();
        assert_eq!((&shown["requests"], &shown["errors"]), (&json!([]), &json!([])));
        for view in [&shown["wide"], &shown["narrow"]] {
            assert_eq!(view["overflow"], 0);
            let drawings = view["drawings"].as_array().unwrap();
            assert!(drawings.iter().all(|height| height.as_f64() > Some(5.0)));
            let tags = view["tags"].as_array().unwrap();
            assert!(!tags.iter().any(|tag| tag == "script" || tag == "u"));
        }
        shown["narrow"].clone()
    });
    let has = |view: &Value, part: &str, text: &str| {
        view[part].as_array().unwrap().contains(&json!(text))
    };
    for chart in ["Learning rate", "Samples a second", "t2v_metrics R1", "v2t_metrics R10"] {
        assert!(has(&runs, "charts", chart), "{chart}");
    }
    assert_eq!(runs["lines"][0], 2);
    assert_eq!(runs["captions"][0], format!("0{MARKUP}"));
    let pictures = runs["pictures"].as_array().unwrap();
    assert!(pictures.len() >= 18 && pictures.iter().all(|width| width == 128));
    assert!(runs["elements"].as_u64().unwrap() < 5000);
    assert!(has(&runs, "timeline", "device 1") && has(&plan, "timeline", "device 3"));
    assert!(has(&runs, "layers", "vid_blocks[2]") && plan["layers"] == runs["layers"]);
    assert_eq!(plan["title"], "Plan of <b>plan");
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn tensorboard_reads_what_the_log_says_also_after_a_resume_has_gone_back() {
    let scratch = Scratch::new();
    let train = "train TINY --out run --resume";
    scratch.json(&format!("{train} --max-updates 7"));
    fs::remove_dir_all(scratch.path("run/checkpoints/update-00000007-epoch-1")).unwrap();
    scratch.json(&format!("{train} --set optimizer.args.lr=0"));
    let curves: Value =
        serde_json::from_str(&oracle("events.py", &[&scratch.path("run")])).unwrap();
    for (tag, key, pointer) in [
        ("train/loss", "loss", "/loss"),
        ("train/lr", "loss", "/lr"),
        ("t2v_metrics/MeanR", "metrics", "/metrics/t2v_metrics/MeanR"),
    ] {
        let lines = scratch.lines("run/metrics.jsonl", key);
        let point =
            |(line, figure): (&Value, f64)| json!([line["update"], f64::from(figure as f32)]);
        let logged = Value::from_iter(lines.iter().zip(column(&lines, pointer)).map(point));
        assert_eq!(curves[tag], logged, "{tag}");
    }
}

#[test]
fn with_wandb_on_the_command_that_uploads_the_events_is_printed() {
    let scratch = Scratch::new();
    let train = "train TINY --max-updates 0 --out $run --resume";
    assert_eq!(scratch.json(train)["wandb_sync"], Value::Null);
    let printed =
        scratch.run(&format!("{train} --set trainer.wandb=true --set trainer.project_name=it's"));
    assert!(printed.stdout.contains(r"wandb sync --sync-tensorboard --project 'it'\''s' '$run'"));
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn live_logging_reaches_the_official_client_offline_or_says_what_is_missing() {
    let (scratch, train) = (Scratch::new(), "train TINY --max-updates 2 --set trainer.wandb=live");
    let run = |python: &std::ffi::OsStr| {
        let mut program = std::process::Command::new(BATON);
        let folders = ["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"];
        program.envs(folders.map(|name| (name, scratch.path("")))).env("BATON_PYTHON", python);
        program.envs([("WANDB_MODE", "offline"), ("WANDB_ERROR_REPORTING", "false")]);
        scratch.run_with(program, &format!("{train} --out run"))
    };
    run("no-such-python".as_ref()).assert_says("pip install wandb");
    run(&std::env::var_os("BATON_ORACLE_PYTHON").unwrap()).succeeded(train);
    let record = fs::read_dir(scratch.path("wandb/latest-run")).unwrap();
    let mut files = record.map(|entry| entry.unwrap().path());
    let record = files.find(|file| file.extension().is_some_and(|it| it == "wandb")).unwrap();
    let record = String::from_utf8_lossy(&fs::read(record).unwrap()).into_owned();
    for loss in column(&scratch.updates("run"), "/loss") {
        assert!(record.contains("train/loss") && record.contains(&loss.to_string()));
    }
}

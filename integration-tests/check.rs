//! Tests `baton check`.

use std::fs;

use serde_json::json;

use crate::support::{CLIPS, Scratch, clip_table};

const OWN_SETS: &str = "check TINY --set data_loader.training.data_dir=clips \
    --set data_loader.inference.data_dir=clips --set data_loader.inference.subsample=1";

#[test]
fn sound_data_passes() {
    let report = Scratch::new().json("check TINY");
    let rows = clip_table("train.csv").lines().count() - 1;
    assert_eq!(report["ok"], true);
    assert_eq!(report["training"], json!({"items": rows, "bad_files": [], "dropped_rows": []}));
    assert_eq!(report["inference"]["items"], rows / 4);
}

#[test]
fn every_fault_of_both_sets_is_named_with_its_reason() {
    let scratch = Scratch::new();
    let table = clip_table("train.csv");
    let first = table.lines().nth(1).unwrap().split(',').next().unwrap();
    let clip = fs::read(CLIPS.join(first)).unwrap();
    // Zeros replace the last frames, which inference would not draw.
    let mut damaged = clip.clone();
    let end = clip.windows(4).position(|name| name == b"moov").unwrap() - 4;
    damaged[end - 60..end].fill(0);
    for (name, contents) in [
        ("good.mp4", &clip[..]),
        ("damaged.mp4", &damaged),
        ("cut.mp4", &clip[..clip.len() - 9]),
        ("empty.mp4", b""),
        ("page.mp4", b"<html>Not found</html>"),
        ("train.csv", b"path,caption\ndamaged.mp4,a\ngood.mp4,a\nx,\nabsent.mp4,a\ncut.mp4,a\n"),
        ("test.csv", b"path,caption\npage.mp4,a\ngood.mp4,a\ncut.mp4,a\nempty.mp4,a\n"),
    ] {
        scratch.write(&format!("clips/{name}"), contents);
    }

    let (text, json) =
        (scratch.run(OWN_SETS), scratch.run(&format!("{OWN_SETS} --workers 7 --json")));
    assert_eq!((text.status, json.status), (Some(2), Some(2)), "{}", text.stderr);
    assert!(text.stderr.contains("found 7 faults"), "{}\n{}", text.stdout, text.stderr);
    let report = json.json();
    assert_eq!(report["ok"], false);
    for (set, expected) in [
        (
            "training",
            [("damaged", "damaged near"), ("absent", "no such file"), ("cut", "cut short")],
        ),
        ("inference", [("page", "not a video"), ("cut", "cut short"), ("empty", "is empty")]),
    ] {
        let files = report[set]["bad_files"].as_array().unwrap();
        assert_eq!(files.len(), expected.len(), "{report}");
        for (file, (name, cause)) in files.iter().zip(expected) {
            let (path, reason) = (format!("clips/{name}.mp4"), file["reason"].as_str().unwrap());
            assert!(file["path"] == path && reason.contains(cause), "{file}");
            assert!(text.stdout.contains(&format!("{path}: {reason}\n")), "{}", text.stdout);
        }
    }
    let row = json!({"table": "clips/train.csv", "line": 4, "reason": "`caption` is empty"});
    assert_eq!(report["training"]["dropped_rows"], json!([row]));
    assert!(text.stdout.starts_with("clips/train.csv, line 4: `caption` is empty\n"));
}

#[test]
fn a_files_name_cannot_forge_a_line() {
    let scratch = Scratch::new();
    scratch.link("clips/train", &CLIPS.join("train"));
    let table = clip_table("train.csv");
    let rows: String = table.split_inclusive('\n').take(3).collect();
    for name in ["clips/train.csv", "clips/test.csv"] {
        scratch.write(name, format!("{rows}\"a\nforged\r\x1b[2K.mp4\",a ball\n"));
    }
    let train = OWN_SETS.replace("check", "train") + " --max-updates 1";
    let lax = format!("{train} --out lax --set data_loader.training.video_params.loading=lax");
    for command in [OWN_SETS, &train, &lax] {
        let end = scratch.run(command);
        let shown = end.stdout + &end.stderr;
        assert!(shown.contains("forged\\r"), "{shown}");
        assert!(!shown.contains("\nforged") && !shown.contains(['\r', '\x1b']), "{shown:?}");
    }
}

#[test]
fn absent_weights_are_found_before_a_run() {
    let command = "check TINY --set arch.args.text_params.pretrained=true";
    Scratch::new().fails(command, 2, &["text_params.pretrained", "has no model.safetensors"]);
}

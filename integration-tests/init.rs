//! Goes from a folder of clips and a table to a search, with no config edited.

use std::collections::BTreeSet;

use serde_json::json;

use crate::support::{CLIPS, Scratch, clip_table, sample};

/// Puts 72 clips and no table in `$clips`, and a run of the tiny model in `base`. It returns the
/// table's rows.
fn lay_out(scratch: &Scratch) -> Vec<String> {
    scratch.json("train TINY --max-updates 1 --out base");
    scratch.link("$clips/test", &CLIPS.join("test"));
    clip_table("test.csv").lines().skip(1).map(String::from).collect()
}

fn paths(scratch: &Scratch, table: &str) -> BTreeSet<String> {
    scratch.lines(table, "path").iter().map(|line| line["path"].to_string()).collect()
}

#[test]
fn init_train_index_and_search_follow_one_another() {
    let scratch = Scratch::new();
    let rows = lay_out(&scratch).join("\r\n").replace(',', ";");
    let table = format!("\u{feff}Summer\r\n\r\nPath;Caption\r\n{rows}\r\ngone.mp4;it is gone");
    scratch.write("$clips/My.CSV", table);
    let written =
        scratch.json("init $clips --from base --out new/mine.json --set trainer.epochs=2");
    let counts = ["training_items", "held_out_items", "updates"].map(|key| &written[key]);
    assert_eq!(counts, [58, 14, 2]);
    assert!(written["expected_seconds"].as_f64() > Some(0.0));
    let held_out = paths(&scratch, "new/mine.held-out.jsonl");
    assert!(paths(&scratch, "new/mine.train.jsonl").is_disjoint(&held_out));

    // It starts from the checkpoint's weights, and prepares frames as that did.
    let config = scratch.document("new/mine.json");
    assert_eq!(config["data_loader"]["inference"]["tsfm_params"], json!({"center_crop": 24}));
    scratch.json("train new/mine.json --max-updates 0 --resume");
    assert!(scratch.export("exps/mine") == scratch.export("base"));

    assert_eq!(scratch.json("train new/mine.json --resume")["updates"], 2);
    assert_eq!(scratch.json("index $clips --checkpoint exps/mine --out index")["items"], 72);
    assert_eq!(scratch.json("search index a red square")["results"].as_array().unwrap().len(), 5);
    scratch.fails("init $clips --from base --out new/mine.json", 2, &["exists"]);
    let parts = ["go on with the run in exps/mine"];
    scratch.fails("init $clips --from base --out mine.json", 2, &parts);
}

#[test]
fn a_folders_own_split_is_kept_and_the_micro_batch_shrinks_until_it_fits() {
    let scratch = Scratch::new();
    let rows = lay_out(&scratch);
    for (name, rows) in
        [("Train.csv", &rows[..8]), ("val.csv", &rows[8..11]), ("test.csv", &rows[11..])]
    {
        scratch.write(&format!("$clips/{name}"), format!("path,caption\n{}", rows.join("\n")));
    }
    let init = "init $clips --from base --devices 1";
    assert_eq!(scratch.json(&format!("{init} --out ample.json"))["held_out_items"], 3);
    assert!(!scratch.path("ample.train.jsonl").exists());

    let with_a_missing_clip = format!("path,caption\ngone.mp4,gone\n{}", rows[8..11].join("\n"));
    scratch.write("$clips/val.csv", with_a_missing_clip);
    scratch.json(&format!("{init} --out pruned.json"));
    assert_eq!(paths(&scratch, "pruned.held-out.jsonl").len(), 3);

    let refusal = scratch.run("plan ample.json --devices 1 --device-memory 1KiB");
    let enough = refusal.advised("--device-memory").strip_suffix("KiB").unwrap();
    let tight = format!("--device-memory {}KiB", enough.parse::<u64>().unwrap() - 8);
    scratch.json(&format!("{init} {tight} --out tight.json"));
    assert!(scratch.text("tight.json").contains("\"batch_size\": 2"));
    let trained = scratch.json(&format!("train tight.json --devices 1 {tight} --max-updates 1"));
    assert_eq!(trained["updates"], 1);
}

#[test]
fn data_that_cannot_train_is_named_and_nothing_is_written() {
    let scratch = Scratch::new();
    let (rows, init) = (lay_out(&scratch), "init $clips --from base");
    scratch.fails("init absent", 2, &["absent: No such file"]);
    scratch.fails(init, 2, &["has no .csv", "`path` and `caption`"]);
    scratch.write("$clips/a.csv", format!("path,caption\n{}", rows[..3].join("\n")));
    scratch.fails(init, 2, &["a.csv has 3 clips", "at least 4"]);
    scratch.write("$clips/b.tsv", "path\tcaption\n1.mp4\ta\n2.mp4\tb\n3.mp4\tc\n4.mp4\td\n");
    scratch.fails(init, 2, &["several tables (a.csv, b.tsv)"]);
    scratch.fails("init $clips/b.tsv", 2, &["4 files that cannot be found", "1.mp4"]);
    (1..=4).for_each(|number| scratch.write(&format!("$clips/{number}.mp4"), "no video"));
    scratch.fails("init $clips/b.tsv --from base", 2, &["none of the 2 clips", "can be read"]);
    assert!(!scratch.path("baton.json").exists() && !scratch.path("baton.train.jsonl").exists());
}

#[test]
#[ignore = "full size: needs BATON_SAMPLES and the Hugging Face hub"]
fn full_size_from_the_pretrained_towers_on_real_clips() {
    let scratch = Scratch::new();
    scratch.link("clips", &sample("clips"));
    let expected =
        scratch.json("init clips --published --set trainer.epochs=3")["expected_seconds"].clone();
    let start = std::time::Instant::now();
    scratch.json("train baton.json");
    println!("init expected {expected} s, and train took {:?}", start.elapsed());
    let losses = crate::support::column(&scratch.updates("exps/baton"), "/loss");
    assert!(losses[2] < losses[0], "{losses:?}");
    assert_eq!(scratch.json("index clips --checkpoint exps/baton --out index")["items"], 35);
    assert_eq!(scratch.json("search index a flower opens")["items"], 35);
}

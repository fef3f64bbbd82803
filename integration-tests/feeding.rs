//! Trains on data in the forms that people have it, from prepared shards, and from several loaders.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{CLIPS, Scratch, clip_table, column, fixture, read_json};

/// Returns the first few of the test clips in the order of their names, each with its caption.
fn clips(count: usize) -> Vec<(String, String)> {
    let table = clip_table("test.csv");
    let rows = table
        .lines()
        .skip(1)
        .map(|row| row.strip_prefix("test/").unwrap().split_once(',').unwrap());
    let mut clips =
        Vec::from_iter(rows.map(|(name, caption)| (name.to_owned(), caption.to_owned())));
    clips.sort();
    clips.truncate(count);
    clips
}

fn copy(scratch: &Scratch, clip: &str, to: &str) {
    scratch.write(to, fs::read(CLIPS.join("test").join(clip)).unwrap());
}

#[track_caller]
fn program(scratch: &Scratch, name: &str, arguments: &str) {
    scratch.run_with(Command::new(name), arguments).succeeded(arguments);
}

/// Lays out the same clips in each form, in a folder of that form's name.
fn lay_out(scratch: &Scratch, count: usize) {
    let (mut csv, mut metadata) = ("path,caption\n".to_owned(), "file_name,text\n".to_owned());
    let (mut images, mut annotations) = (Vec::new(), Vec::new());
    for (number, (clip, caption)) in clips(count).iter().enumerate() {
        let class = format!("classes/{}", caption.replace(' ', "_"));
        for folder in ["csv", "hub", "beside", "coco/val2017", &class] {
            copy(scratch, clip, &format!("{folder}/{number:02}.mp4"));
        }
        csv += &format!("{number:02}.mp4,{caption}\n");
        metadata += &format!("{number:02}.mp4,{caption}\n");
        match number % 2 {
            0 => scratch.write(&format!("beside/{number:02}.txt"), caption),
            _ => scratch.write(
                &format!("beside/{number:02}.json"),
                json!({"caption": caption}).to_string(),
            ),
        }
        images.push(json!({"id": 100 - number, "file_name": format!("{number:02}.mp4")}));
        annotations.insert(0, json!({"image_id": 100 - number, "caption": caption}));
    }
    scratch.write("csv/all.csv", csv);
    scratch.write("hub/metadata.csv", metadata);
    scratch.write(
        "coco/annotations/captions_val2017.json",
        json!({"images": images, "annotations": annotations}).to_string(),
    );
    fs::create_dir(scratch.path("shards")).unwrap();
    for shard in 0..count.div_ceil(10) {
        let others = (0..count.div_ceil(10))
            .filter(|&it| it != shard)
            .map(|it| format!("--exclude={it}?.*"));
        let others = Vec::from_iter(others).join(" ");
        program(
            scratch,
            "tar",
            &format!("--format=posix --sort=name {others} -cf shards/{shard}.tar beside"),
        );
    }
}

/// Writes the tiny config with this `data_loader` block.
fn config(scratch: &Scratch, name: &str, loaders: Value) {
    let mut document = read_json(&fixture("tiny.json"));
    document["data_loader"] = loaders;
    scratch.write(name, document.to_string());
}

fn loader(name: &str, folder: &str, more: Value) -> Value {
    let mut block = json!({"dataset_name": name, "data_dir": folder, "batch_size": 4, "tsfm_params": {"center_crop": 24}});
    more.as_object().unwrap().iter().for_each(|(key, value)| block[key] = value.clone());
    block
}

fn embeddings(scratch: &Scratch, loader: Value) -> Vec<u8> {
    config(scratch, "embed.json", json!({"training": loader, "inference": loader}));
    scratch.json("embed embed.json --checkpoint base --out rows.safetensors");
    scratch.read("rows.safetensors")
}

#[test]
fn each_form_gives_the_embeddings_of_a_plain_table_and_init_reads_it() {
    let scratch = Scratch::new();
    scratch.json("train TINY --max-updates 1 --out base");
    lay_out(&scratch, 12);
    let plain = embeddings(&scratch, loader("Manifest", "csv", json!({"manifest": "all.csv"})));
    for (name, folder, more) in [
        ("Manifest", "hub", json!({"manifest": "metadata.csv"})),
        ("Folder", "beside", json!({})),
        ("ClassFolders", "classes", json!({})),
        ("WebDataset", "shards", json!({"shards": "{0..1}.tar"})),
    ] {
        assert!(embeddings(&scratch, loader(name, folder, more)) == plain, "{name}");
    }
    let one_frame = |manifest| json!({"manifest": manifest, "video_params": {"num_frames": 1}});
    let coco = embeddings(
        &scratch,
        loader("COCO", "coco", one_frame("annotations/captions_val2017.json")),
    );
    assert!(coco == embeddings(&scratch, loader("Manifest", "csv", one_frame("all.csv"))));

    for (data, out) in
        [("hub", "a"), ("beside", "b"), ("classes", "c"), ("coco", "d"), ("shards", "e")]
    {
        let written = scratch.json(&format!("init {data} --from base --out {out}.json"));
        assert_eq!([&written["training_items"], &written["held_out_items"]], [10, 2], "{data}");
        assert!(written["loader_samples_per_second"].as_f64() > Some(0.0));
        let checked = scratch.json(&format!("check {out}.json"));
        assert_eq!(
            [&checked["training"]["items"], &checked["inference"]["items"]],
            [10, 2],
            "{data}"
        );
    }
    scratch.link("split/train", &scratch.path("hub"));
    scratch.link("split/Validation", &scratch.path("classes"));
    assert_eq!(scratch.json("init split --from base --out f.json")["held_out_items"], 12);
}

#[test]
fn segments_give_the_embeddings_of_their_clips_and_one_past_the_end_is_named() {
    let scratch = Scratch::new();
    scratch.json("train TINY --max-updates 1 --out base");
    lay_out(&scratch, 6);
    scratch.write("csv/list", (0..6).map(|clip| format!("file 0{clip}.mp4\n")).collect::<String>());
    scratch.write("long/joined.mkv", "");
    program(&scratch, "ffmpeg", "-v error -y -f concat -i csv/list -c copy long/joined.mkv");
    let row = |(at, (_, caption)): (usize, &(String, String))| {
        format!("joined.mkv,{caption},0:00:0{at},{}\n", at + 1)
    };
    let table = "video,text,start,end\n".to_owned()
        + &clips(6).iter().enumerate().map(row).collect::<String>();
    scratch.write("long/t.csv", &table);
    let plain = embeddings(&scratch, loader("Manifest", "csv", json!({"manifest": "all.csv"})));
    assert!(
        embeddings(
            &scratch,
            loader("Manifest", "long", json!({"manifest": "t.csv", "segments": true}))
        ) == plain
    );
    assert_eq!(
        column(&scratch.lines("rows.safetensors.items.jsonl", "start"), "/end"),
        [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
    );
    let whole = scratch
        .succeeds("eval embed.json --checkpoint base --set data_loader.inference.segments=null");
    whole.assert_says("has `start` and `end`, but each file is used whole");

    assert_eq!(scratch.json("init long --from base")["training_items"], 4);
    assert_eq!(scratch.document("baton.json")["data_loader"]["training"]["segments"], true);
    scratch.json("train baton.json --max-updates 1 --out cut");
    assert_eq!(scratch.succeeds("report cut").stderr, "");

    scratch.write("long/t.csv", table + "joined.mkv,late,5,9\n");
    let (eval, cause) = (
        "eval embed.json --checkpoint base",
        "the segment from 5 s to 9 s goes past the video's end",
    );
    scratch.fails(eval, 2, &["joined.mkv", cause, "lax"]);
    scratch
        .succeeds(&format!("{eval} --set data_loader.inference.video_params.loading=lax"))
        .assert_says(cause);
    assert!(scratch.run("check embed.json").stdout.contains(cause));
}

#[test]
fn shards_give_the_bits_of_their_files_under_any_ranks_and_a_resume() {
    let scratch = Scratch::new();
    lay_out(&scratch, 30);
    for (name, block) in [
        ("files.json", loader("Manifest", "csv", json!({"manifest": "all.csv", "hold_out": 4}))),
        ("shards.json", loader("WebDataset", "shards", json!({"hold_out": 4}))),
    ] {
        config(&scratch, name, json!({"training": block, "inference": block}));
    }
    scratch.json("train files.json --threads 1 --out files");
    scratch.json("train shards.json --threads 1 --out run --max-updates 2 --processes 3");
    scratch.json("train shards.json --threads 1 --out run --resume");
    assert!(scratch.export("run") == scratch.export("files"));
    assert_eq!(scratch.succeeds("report run").stderr, "");

    let whole = scratch.read("shards/2.tar");
    scratch.write("shards/2.tar", &whole[..whole.len() / 2]);
    fs::remove_file(scratch.path("beside/10.txt")).unwrap();
    program(&scratch, "tar", "-cf shards/1.tar beside/10.mp4 beside/11.json beside/11.mp4");
    scratch.fails(
        "train shards.json --out strict",
        2,
        &["1.tar: sample beside/10: it has no caption", "1 more"],
    );
    assert!(
        scratch
            .run("check shards.json")
            .stdout
            .contains("2.tar: the shard is cut short at sample beside/2")
    );
    let lax = ["training", "inference"]
        .map(|it| format!("--set data_loader.{it}.video_params.loading=lax"))
        .join(" ");
    scratch
        .succeeds(&format!("train shards.json --out lax --max-updates 1 {lax}"))
        .assert_says("left out data for 2 faults");
}

#[test]
fn prepare_writes_shards_and_a_config_that_trains_on_them() {
    let scratch = Scratch::new();
    let prepared = scratch.json("prepare TINY --out ready");
    let figures = |set: &str| {
        ["items", "shards", "source_frames", "frames"].map(|key| prepared[set][key].clone())
    };
    assert_eq!([figures("training"), figures("inference")], [[72, 5, 576, 576], [18, 2, 144, 144]]);
    let trained = scratch.json("train ready/config.json");
    assert_eq!(
        (&trained["run_dir"], &trained["updates"]),
        (&json!("exps/tiny-prepared"), &json!(8))
    );
    let waits = column(&scratch.updates("exps/tiny-prepared"), "/data_wait");
    assert!(
        waits.iter().chain(&trained["data_wait"].as_f64()).all(|it| (0.0..=1.0).contains(it))
            && waits[0] > 0.0
    );
    assert_eq!(scratch.succeeds("report exps/tiny-prepared").stderr, "");
    assert!(scratch.text("exps/tiny-prepared/report.html").contains("Waiting for data"));
    for ranks in [1, 2] {
        let bench = scratch
            .json(&format!("bench ready/config.json --loader --updates 7 --processes {ranks}"));
        assert!(
            bench["samples"] == 72 && bench["samples_per_second"].as_f64() > Some(0.0),
            "{bench}"
        );
    }

    let again = scratch.succeeds("prepare TINY --out ready");
    again.assert_says("An earlier start had prepared 72 items");
    assert!(
        again.stdout.contains("keep 8.0 of 8.0 frames a second")
            && again.stdout.contains("77% of their pixels")
    );
    scratch.fails(
        "prepare TINY --out ready --fps 1",
        2,
        &["a `fps` of 3.0, and this would have 1.0"],
    );
    scratch.fails("prepare TINY --out ready --set seed=5", 2, &["other data"]);
    scratch.fails("prepare TINY --out exps", 2, &["exps is not empty"]);
}

#[test]
fn the_original_trainers_loaders_of_images_and_videos_take_turns() {
    let scratch = Scratch::new();
    lay_out(&scratch, 12);
    program(&scratch, "ffmpeg", "-v error -i csv/00.mp4 csv/%d.jpg");
    // These are the CRC-32 of the URLs `a` to `d`.
    let files = [3904355907_u32, 1908338681, 112844655, 2564639436];
    for (table, folder) in
        [("Train_GCC-training", "training"), ("Validation_GCC-1.1.0-Validation", "validation")]
    {
        let rows = "caption,thumbnailUrl\na red square,a\na blue circle,b\na red circle,c\na blue square,d\n";
        scratch.write(&format!("cc/{table}-success-020321-VALIDIMG.csv"), rows);
        (1..).zip(files).for_each(|(at, name)| {
            scratch.write(&format!("cc/{folder}/{name}"), scratch.read(&format!("csv/{at}.jpg")))
        });
    }
    let entry = |args| json!({"type": "TextVideoDataLoader", "args": args});
    let images = loader("ConceptualCaptions3M", "cc", json!({"batch_size": 2, "split": "train"}));
    let videos = loader("Folder", "beside", json!({"batch_size": 3, "weight": 2, "hold_out": 2}));
    config(&scratch, "both.json", json!([entry(images), entry(videos)]));
    let train = "train both.json --threads 1 --set pipeline.training.gradientAccumulation=1 --set trainer.monitor=off";
    let trained = scratch.json(&format!("{train} --out whole"));
    assert_eq!(
        column(&scratch.updates("whole"), "/samples"),
        [3.0, 2.0, 3.0, 3.0, 2.0, 1.0].repeat(2)
    );
    let groups = [
        "t2v_metrics",
        "v2t_metrics",
        "validation",
        "t2v_metrics_1",
        "v2t_metrics_1",
        "validation_1",
    ];
    assert!(trained["metrics"].as_object().unwrap().keys().eq(groups));
    scratch.json(&format!("{train} --out broken --max-updates 3"));
    scratch.json(&format!("{train} --out broken --resume --processes 2"));
    assert!(scratch.export("broken") == scratch.export("whole"));

    let mut document = scratch.document("both.json");
    document["trainer"]["monitor"] = "min val_loss_1".into();
    scratch.write("both.json", document.to_string());
    scratch.json("prepare both.json --out ready");
    assert!(
        scratch.json("train ready/config.json --max-updates 2")["metrics"]
            .as_object()
            .unwrap()
            .keys()
            .eq(groups)
    );
    config(
        &scratch,
        "folder.json",
        entry(loader("ImageDirectory", "csv", json!({"split": "test"}))),
    );
    assert_eq!(
        scratch.json("embed folder.json --checkpoint whole --out rows.safetensors")["items"],
        8
    );
}

/// Prints the scores. R1 can rise by over 30 points in one epoch, and any change of rounding moves that
/// epoch. So the means over ten epochs and 32 seeds are compared. The bound of 2.5 points is a
/// lag of about a quarter of an epoch. Paired by seed, the gap has a standard error of 0.8, and the
/// measured gap is two of those below the bound, so chance may still fail it on a rare kind of CPU.
#[test]
#[ignore = "full size: trains the demo's model 64 times"]
fn full_size_the_demos_model_learns_as_fast_from_shards_as_from_files() {
    let scratch = Scratch::new();
    scratch.json("demo --max-updates 0 --out demo");
    scratch.json("prepare demo/config.json --out ready");
    let mean = |scores: &[f64]| scores.iter().sum::<f64>() / scores.len() as f64;
    let [files, shards] = ["demo", "ready"].map(|data| {
        let by_seed = Vec::from_iter((0..32).map(|seed| {
            let run = format!("{data}-{seed}");
            scratch.json(&format!("train {data}/config.json --set seed={seed} --max-updates 450 --devices 1 --out {run}"));
            let scores = column(&scratch.validations(&run), "/metrics/t2v_metrics/R1");
            println!("{run}: R1 by epoch {scores:.1?}");
            mean(&scores[1..=10])
        }));
        println!("{data}: a mean R1 of {:.1}, and by seed {by_seed:.1?}", mean(&by_seed));
        mean(&by_seed)
    });
    assert!(shards > files - 2.5, "the mean R1 is {files} from files, and {shards} from shards");
}

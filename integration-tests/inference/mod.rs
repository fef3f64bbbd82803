//! Tests `eval`, `embed`, `index` and `search`.

mod index;
mod pytorch;

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use baton_data::{Dataset, Loader, LoaderOptions, Source, Split, Tokenizer, Transform};
use baton_runtime::TensorFile;
use baton_stages::retrieval;
use serde_json::{Value, json};
use tch::{Kind, Tensor};

use crate::support::{
    BATON, CLIPS, Finished, Scratch, assert_close, fixture, read_json, repository, sample,
};

/// These arguments give the tiny model with the golden weights, on the clips that [`lay_out`] lists.
const GOLDEN: &str = "TINY --checkpoint golden/weights.safetensors \
    --set data_loader.inference.data_dir=. --set data_loader.inference.subsample=1";
const INDEX: &str = "index clips --checkpoint golden/weights.safetensors --config TINY --out index";

/// Copies clips to `clips/0.mp4` and so on, and lists them in `test.csv`, each with its own caption.
fn lay_out(scratch: &Scratch, count: usize) {
    if !scratch.path("golden").exists() {
        scratch.link("golden", &fixture("golden"));
    }
    let source = Source::Manifest { data_dir: CLIPS.clone(), manifest: "test.csv".into() };
    let (clips, mut table) = (Dataset::open(&source, Split::Inference).unwrap(), String::new());
    for item in 0..count {
        scratch.write(
            &format!("clips/{item}.mp4"),
            fs::read(clips.item(item).unwrap().location.unwrap().file).unwrap(),
        );
        table += &format!("clips/{item}.mp4,{}\n", caption(item));
    }
    scratch.write("test.csv", format!("path,caption\n{table}"));
}

/// Returns three words of the golden tokenizer.
fn caption(item: usize) -> String {
    let tokenizer = read_json(&fixture("golden/text/tokenizer.json"));
    let words = tokenizer["model"]["vocab"].as_object().unwrap().keys();
    let words: Vec<_> = words.filter(|word| word.chars().all(char::is_alphabetic)).collect();
    [item % 6, 6 + item / 6, item % 5].map(|word| words[word].as_str()).join(" ")
}

/// Returns the `text` and `video` that `baton embed` gives with these arguments.
fn embed(scratch: &Scratch, arguments: &str) -> [Tensor; 2] {
    scratch.json(&format!("embed {arguments} --out rows.safetensors"));
    let file = scratch.tensors("rows.safetensors");
    ["text", "video"].map(|name| file.read(name).unwrap())
}

fn listed_paths(scratch: &Scratch) -> Vec<Value> {
    let lines = scratch.lines("rows.safetensors.items.jsonl", "path");
    lines.iter().map(|line| line["path"].clone()).collect()
}

/// Loads each clip's inference frames, `[windows, frames, 3, side, side]`, with its captions.
fn load(
    source: &Source,
    tokenizer: Option<Tokenizer>,
    options: LoaderOptions,
) -> Vec<(Tensor, Vec<Vec<u32>>)> {
    let dataset = Dataset::open(source, Split::Inference).unwrap();
    let (items, side) = (dataset.len(), options.transform.input_res as i64);
    let shape = [-1, options.num_frames as i64, 3, side, side];
    let transform = options.transform.clone();
    let samples = Loader::new(dataset, tokenizer, options).stream(0, 0..items, 1);
    let samples = samples.map(|loaded| loaded.unwrap().sample.unwrap());
    let windows = |frames| Tensor::from_slice(&transform.normalised(frames)).view(shape);
    samples.map(|sample| (windows(sample.frames), sample.captions)).collect()
}

fn tiny_options(frames: usize) -> LoaderOptions {
    let mut transform = Transform::new(Split::Inference, 24);
    transform.center_crop = 24;
    LoaderOptions::new(Split::Inference, frames, transform)
}

fn split(batch_size: usize, per_call: usize, devices: usize) -> String {
    format!(
        "--set data_loader.inference.batch_size={batch_size} \
         --set pipeline.inference.batches_per_step={per_call} --devices {devices}"
    )
}

#[test]
fn every_item_comes_out_once_and_in_order() {
    let scratch = Scratch::new();
    lay_out(&scratch, 33);
    let alone = embed(&scratch, &format!("{GOLDEN} {}", split(1, 1, 1)));
    for rows in &alone {
        let lengths = rows.square().sum_dim_intlist(1, false, None);
        assert_close(&lengths, &Tensor::ones(33, tch::kind::FLOAT_CPU), "lengths");
        // The rows must differ, or they could change places unnoticed.
        assert!(rows.pdist(2.0).min().double_value(&[]) > 1e-3);
    }
    for (items, splits) in
        [(33, [(4, 3, 2), (11, 3, 4)]), (7, [(2, 2, 3), (8, 1, 1)]), (1, [(1, 8, 4), (5, 2, 2)])]
    {
        lay_out(&scratch, items);
        for (batch_size, per_call, devices) in splits {
            let split = split(batch_size, per_call, devices);
            for (got, expected) in embed(&scratch, &format!("{GOLDEN} {split}")).iter().zip(&alone)
            {
                assert_close(got, &expected.narrow(0, 0, items as i64), &split);
            }
            let paths = (0..items).map(|item| format!("./clips/{item}.mp4"));
            assert_eq!(listed_paths(&scratch), Vec::from_iter(paths));
        }
    }
    lay_out(&scratch, 3);
    scratch.write("clips/1.mp4", "no video");
    scratch.fails(&format!("eval {GOLDEN}"), 2, &["clips/1.mp4", "lax"]);
    let [_, video] =
        embed(&scratch, &format!("{GOLDEN} --set data_loader.inference.video_params.loading=lax"));
    assert_close(&video, &alone[1].slice(0, 0, 3, 2), "the readable clips");
    assert_eq!(listed_paths(&scratch), ["./clips/0.mp4", "./clips/2.mp4"]);
}

#[test]
fn windows_are_averaged_before_their_length_is_set() {
    let scratch = Scratch::new();
    lay_out(&scratch, 3);
    let source = Source::Manifest { data_dir: scratch.path(""), manifest: "test.csv".into() };
    let mut options = tiny_options(1);
    options.window_stride = std::num::NonZeroUsize::new(1);
    let mut sizes = baton_stages::frozen_in_time::Config::default();
    let video = &mut sizes.video;
    (video.image_size, video.patch_size, video.width, video.heads, video.layers) =
        (24, 8, 24, 3, 3);
    sizes.projection_dim = 12;
    let mut pipeline = {
        use baton_runtime::{Options, Pipeline, Placement, Split};
        use baton_stages::frozen_in_time::{Tower, tower, weights};
        let model = tower(&sizes, Tower::Video).unwrap();
        assert!(model.parameter_shapes().all(|(name, _)| name.starts_with("vid")));
        let file = TensorFile::open(&fixture("golden/weights.safetensors")).unwrap();
        let weights = weights::checkpoint(&model, &file, weights::Inflation::Zeros).unwrap();
        let split = Split::new(Placement::balanced(&model, 1).unwrap(), vec![tch::Device::Cpu]);
        let mut pipeline = Pipeline::new(model, split, &Options::default()).unwrap();
        weights.iter().for_each(|(name, weight)| pipeline.set_weight(name, weight).unwrap());
        pipeline
    };
    let mean = |(windows, _): (Tensor, _)| {
        assert_eq!(windows.size()[0], 4);
        let batch = baton_stages::frozen_in_time::batch(&[vec![0]], windows).unwrap();
        let output = pipeline.forward(baton_stages::frozen_in_time::EMBED, &[batch]).unwrap();
        output[0].field("video").unwrap().mean_dim(0, true, None)
    };
    let means: Vec<_> = load(&source, None, options).into_iter().map(mean).collect();
    let [plain_text, _] = embed(&scratch, GOLDEN);
    let windows = "--set data_loader.inference.sliding_window_stride=1 --set data_loader.inference.video_params.num_frames=1";
    for split in [split(1, 3, 2), split(5, 1, 1)] {
        let [text, video] = embed(&scratch, &format!("{GOLDEN} {windows} {split}"));
        assert_close(&video, &unit_rows(&Tensor::cat(&means, 0)), &split);
        assert_close(&text, &plain_text, &split);
    }
}

#[test]
fn eval_ranks_every_caption_of_a_video() {
    let scratch = Scratch::new();
    lay_out(&scratch, 9);
    let [text, video] = embed(&scratch, GOLDEN);
    let rows = (0..9)
        .map(|item| format!("clips/{}.mp4,{}\n", [0, 0, 0, 1, 2, 2, 3, 3, 3][item], caption(item)));
    scratch.write("test.csv", format!("path,caption\n{}", String::from_iter(rows)));
    let expected =
        retrieval::score(&text, &video.narrow(0, 0, 4), &[3, 1, 2, 3], retrieval::Ties::Averaged)
            .unwrap();
    let scored = scratch.json(&format!("eval {GOLDEN} {}", split(3, 1, 2)));
    assert_eq!(scored["items"], 4);
    assert_eq!(scored["metrics"]["t2v_metrics"], Value::from_iter(expected.text_to_video.iter()));
    assert_eq!(scored["metrics"]["v2t_metrics"], Value::from_iter(expected.video_to_text.iter()));
}

#[test]
fn a_run_is_scored_and_indexed_from_its_folder_alone() {
    let scratch = Scratch::new();
    lay_out(&scratch, 2);
    let untrained = scratch.run("eval TINY");
    assert!(untrained.stdout.contains("untrained"));
    untrained.assert_says("exps/tiny has no checkpoint");
    let trained = scratch.json("train TINY --max-updates 2");
    let file = scratch.path("exps/tiny/config.json");
    let config = fs::read_to_string(&file).unwrap();
    fs::write(&file, config.replacen("$CLIPS", "$GONE", 1).replace("$FIXTURES", "$GONE")).unwrap();
    let checkpoint = trained["checkpoint"].as_str().unwrap();
    for arguments in
        ["TINY", "exps/tiny", "exps/tiny/config.json", &format!("TINY --checkpoint {checkpoint}")]
    {
        let scored = scratch.json(&format!("eval {arguments}"));
        assert_eq!(scored["metrics"], trained["metrics"], "{arguments}");
        assert_eq!(scored["checkpoint"], format!("{checkpoint}/weights.safetensors"));
    }
    let mut inside = scratch.prepared(Command::new(BATON), "eval config.json --json");
    let inside = Finished::from(inside.current_dir(scratch.path("exps/tiny")).output().unwrap());
    assert_eq!(inside.json()["metrics"], trained["metrics"]);
    assert_eq!(scratch.json("index clips --checkpoint exps/tiny --out index")["embedded"], 2);
    scratch.export("exps/tiny");
    for same in [checkpoint, "exported.safetensors --config TINY"] {
        let indexed = scratch.json(&format!("index clips --checkpoint {same} --out index"));
        assert_eq!(indexed["unchanged"], 2);
    }
    scratch.fails(INDEX, 2, &["another model", checkpoint, "--out"]);
    let before = scratch.json("search index a dog");
    fs::remove_dir_all(scratch.path("exps")).unwrap();
    assert_eq!(scratch.json("search index a dog"), before);
}

#[test]
fn windows_are_not_held_at_the_size_of_their_clip() {
    let scratch = Scratch::new();
    lay_out(&scratch, 1);
    let encode = "-v error -y -f lavfi -i color=s=1280x720 -frames:v 150 -preset ultrafast";
    let made =
        Command::new("ffmpeg").args(encode.split(' ')).arg(scratch.path("clips/0.mp4")).status();
    assert!(made.expect("this test needs the ffmpeg program").success());
    let memory = |stride: u32| {
        let stride = format!("--set data_loader.inference.sliding_window_stride={stride}");
        scratch.json_and_memory(&format!("embed {GOLDEN} {stride} --out rows")).1
    };
    // The strides give thirty windows of four frames, and one window.
    let (growth, native) = (memory(1).saturating_sub(memory(100)), 116 * 1280 * 720 * 3);
    println!("{} MiB more, for frames of {} MiB", growth >> 20, native >> 20);
    assert!(growth < native / 4);
}

#[test]
fn export_and_embed_replace_only_their_own_files() {
    let scratch = Scratch::new();
    lay_out(&scratch, 1);
    let trained = scratch.json("train TINY --max-updates 1 --out run");
    let saved = format!("{}/weights.safetensors", trained["checkpoint"].as_str().unwrap());
    scratch.write("model.pth", fs::read(fixture("golden/graphcore_style.pth")).unwrap());
    scratch.write("theirs", fs::read(fixture("golden/weights.safetensors")).unwrap());
    scratch.write("mine.items.jsonl", r#"{"path":"a.mp4","caption":"a dog"}"#);
    scratch.write("moments", scratch.read(&saved.replace("weights", "optimizer")));
    for out in ["rows.v1", "rows.v2", "rows.v1"] {
        let embedded = scratch.json(&format!("embed {GOLDEN} --out {out}"));
        assert_eq!(embedded["list"], format!("{out}.items.jsonl"));
    }
    assert!(scratch.export("model.pth") != scratch.export("run"));

    let kept = ["model.pth", "theirs", "mine.items.jsonl", "rows.v1", "test.csv", &saved];
    let contents = || kept.map(|name| scratch.read(name));
    let before = contents();
    for (command, why) in [
        ("export model.pth --out ./model.pth", "being exported"),
        ("export exported.safetensors --out exported.safetensors", "being exported"),
        (&format!("export model.pth --out {saved}"), "among a run's checkpoints"),
        ("export run --out run/checkpoints/new/weights", "among a run's checkpoints"),
        ("export run --out model.pth", "no earlier export"),
        ("export run --out moments", "no earlier export"),
        ("export run --out theirs", "no earlier export"),
        ("export run --out rows.v1", "no earlier export"),
        ("export run --out test.csv", "no earlier export"),
        (&format!("embed {GOLDEN} --out mine"), "mine.items.jsonl exists"),
    ] {
        scratch.fails(command, 2, &[why, "--out"]);
    }
    assert!(contents() == before);
}

#[test]
fn a_key_given_twice_is_shown_with_the_other_faults() {
    let scratch = Scratch::new();
    lay_out(&scratch, 1);
    let tiny = fs::read_to_string(fixture("tiny.json")).unwrap();
    scratch.write("twice.json", tiny.replacen('{', r#"{"n": 1, "n": 2, "sede": 3,"#, 1));
    for command in ["eval TINY", "embed TINY --out rows", INDEX] {
        scratch.fails(&command.replace("TINY", "twice.json"), 2, &["`n` is given twice", "sede"]);
    }
}

#[test]
fn both_trainers_checkpoints_give_the_embeddings_of_their_weights() {
    let scratch = Scratch::new();
    lay_out(&scratch, 5);
    let with = |file| embed(&scratch, &GOLDEN.replace("weights.safetensors", file));
    let expected = with("weights.safetensors");
    assert_eq!(with("original_style.pth.tar"), expected);
    for (half, full) in with("graphcore_style.pth").iter().zip(&expected) {
        assert!(least_cosine(half, full) > 0.9999);
    }
    scratch.json(INDEX);
    let indexed = scratch.json(&INDEX.replace("weights.safetensors", "original_style.pth.tar"));
    assert_eq!(indexed["unchanged"], 5);
}

#[test]
fn bad_inputs_are_named_and_nothing_is_overwritten() {
    let scratch = Scratch::new();
    lay_out(&scratch, 1);
    let whole = fs::read(fixture("golden/graphcore_style.pth")).unwrap();
    scratch.write("cut.pth", &whole[..whole.len() / 2]);
    scratch.write("weights.pth", &whole);
    scratch.write("broken/0.mp4", "no video");
    fs::create_dir(scratch.path("empty")).unwrap();
    let cases: [(&str, &[&str]); 12] = [
        ("eval TINY --checkpoint cut.pth", &["cut.pth", "cut short"]),
        ("eval TINY --checkpoint empty", &["empty holds no checkpoint"]),
        (
            "eval TINY --checkpoint weights.pth --set arch.args.projection_dim=8",
            &["`txt_proj.1.bias` is [12], and the model's is [8]"],
        ),
        ("eval TINY --set data_loader.inference=null", &["`data_loader.inference`", "missing"]),
        ("eval TINY --set arch.args.load_checkpoint=gone", &["load_checkpoint", "does not exist"]),
        ("embed TINY --checkpoint weights.pth --out weights.pth", &["is no file of `baton embed`"]),
        ("index empty --checkpoint weights.pth --out index", &["empty holds no video or image"]),
        ("index clips --checkpoint weights.pth --out index", &["width 24", "--config"]),
        (
            "index clips --checkpoint golden/inputs.safetensors --out index",
            &["is no FrozenInTime", "`attention_mask` [12, 10]"],
        ),
        (
            "index clips --checkpoint weights.pth --config TINY --out clips",
            &["clips is not an index"],
        ),
        (
            "index broken --checkpoint weights.pth --config TINY --out other",
            &["no file in", "can be read"],
        ),
        ("search empty a dog", &["empty is not an index"]),
    ];
    for (command, parts) in cases {
        scratch.fails(command, 2, parts);
    }
    assert!(scratch.read("weights.pth") == whole && !scratch.path("index").exists());
}

#[test]
fn the_validation_loss_is_the_originals() {
    let expected = TensorFile::open(&fixture("golden/expected.safetensors")).unwrap();
    let rows = |name| unit_rows(&expected.read(name).unwrap());
    let (text, video) = (rows("text"), rows("video_2_frames"));
    let loss =
        |text: &Tensor, video: &Tensor| retrieval::validation_loss(text, video, 12, 0.05).unwrap();
    let whole = expected.read("batch/norm_softmax_loss").unwrap().double_value(&[]);
    assert!((loss(&text, &video) - whole).abs() < 1e-4);
    // A last batch of one pair has no loss, and counts as much as a whole one.
    let [text, video] = [text, video].map(|rows| Tensor::cat(&[&rows, &rows.narrow(0, 0, 1)], 0));
    assert!((loss(&text, &video) - whole / 2.0).abs() < 1e-4);
}

fn unit_rows(rows: &Tensor) -> Tensor {
    rows / rows.norm_scalaropt_dim(2, [-1], true)
}

fn least_cosine(a: &Tensor, b: &Tensor) -> f64 {
    let [a, b] = [a, b].map(|rows| rows.to_kind(Kind::Double));
    Tensor::cosine_similarity(&a, &b, 1, 1e-12).min().double_value(&[])
}

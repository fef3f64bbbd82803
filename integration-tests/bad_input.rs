//! Each mistake ends the run with one message that says where it is and how to mend it.

use std::fs;

use crate::support::{CLIPS, Scratch, clip_table, fixture, read_json};

#[test]
fn a_bad_config_is_refused_before_anything_is_written() {
    let layers = "--set pipeline.pipelined_layers";
    let cases: &[(&str, &[&str])] = &[
        (
            &format!("{layers}.vid_block=[2,3,3] {layers}.vid_blocks=null"),
            &["pipelined_layers", "no group `vid_block`", "`vid_blocks`?"],
        ),
        (&format!("{layers}.txt_proj=null"), &["pipelined_layers", "no device", "`txt_proj`"]),
        (&format!("{layers}.vid_blocks=[2,3]"), &["`vid_blocks` has 3 layers", "places 2"]),
        (&format!("{layers}.vid_blocks.1=4"), &["vid_blocks[1]", "device 4", "0 to 3"]),
        (&format!("{layers}.vid_proj=-1"), &["pipelined_layers.vid_proj", "from 0"]),
        ("--set trainer.epoch=3", &["`trainer.epoch`", "`epochs`"]),
        (
            "--set optimizer.args.lr=fast --set data_loader.training.batch_size=0",
            &["2 faults", "args.lr", "batch_size"],
        ),
        ("--set trainer.monitor=R1", &["trainer.monitor", "t2v_metrics@R1"]),
        ("--set data_loader.training.video_params.num_frames=5", &["num_frames", "at most", "4"]),
        ("--set data_loader.training.video_params.input_res=224", &["input_res", "img_size"]),
        ("--set data_loader.training.data_dir=$NOT_SET/x", &["data_dir", "$NOT_SET"]),
        ("--set arch.args.video_params.num_heads=5", &["embed_dim", "multiple", "num_heads"]),
        ("--set arch.args.text_params.max_length=17", &["max_position_embeddings", "max_length"]),
        (
            "--set arch.args.text_params.pretrained=true",
            &["text_params.pretrained", "model.safetensors"],
        ),
        (r#"--set arch.args.freeze=["text"]"#, &["arch.args.freeze", "no group `text`"]),
        (
            "--set arch.args.load_checkpoint=none.safetensors",
            &["load_checkpoint", "does not exist"],
        ),
        (
            "--set arch.args.load_checkpoint=$FIXTURES/tiny.json",
            &["load_checkpoint", "not a whole safetensors"],
        ),
        (
            "--set arch.args.load_checkpoint=$FIXTURES/golden/weights.safetensors --set arch.args.projection_dim=8",
            &["`txt_proj.1.weight` is [12, 24]", "[8, 24]"],
        ),
        (
            "--set arch.args.video_params.embed_dim=65535 --set arch.args.video_params.num_layers=3",
            &["free", "optimizer state"],
        ),
        ("--device-memory 1KiB", &["logical device 0", "optimizer state"]),
        (
            "--device-memory 900KiB --set pipeline.recompute=never",
            &["logical device 3", "--device-memory"],
        ),
        (
            r#"--set loss.type=NormSoftmaxLoss --set arch.args.freeze=["txt_embeddings","txt_transformer","txt_proj","vid_patch_embed","vid_blocks","vid_proj"]"#,
            &["arch.args.freeze", "nothing to train"],
        ),
        ("--accelerator cuda", &["no GPU", "--accelerator cpu"]),
    ];
    let scratch = Scratch::new();
    for (arguments, parts) in cases {
        scratch.fails(&format!("train TINY --out run {arguments}"), 2, parts);
        assert!(!scratch.path("run").exists(), "{arguments}");
    }
}

/// Lists the first 24 training clips in order, with one row changed, and returns the command to train
/// on them.
fn train_with_a_row(scratch: &Scratch, row: &str) -> &'static str {
    scratch.link("clips/train", &CLIPS.join("train"));
    let manifest = clip_table("train.csv");
    let mut rows: Vec<_> = manifest.lines().take(25).collect();
    rows[20] = row;
    scratch.write("clips/train.csv", rows.join("\n"));
    "train TINY --out run --resume --set data_loader.training.data_dir=clips --set data_loader.training.shuffle=false"
}

#[test]
fn a_missing_video_ends_the_run_before_it_starts() {
    let scratch = Scratch::new();
    scratch.fails(train_with_a_row(&scratch, "gone.mp4,a ball"), 2, &["clips/gone.mp4", "lax"]);
    assert!(!scratch.path("run").exists());
}

#[test]
fn an_unreadable_video_ends_the_run_and_keeps_the_updates_before_it() {
    let scratch = Scratch::new();
    let command = train_with_a_row(&scratch, "broken.mp4,a ball");
    scratch.write("clips/broken.mp4", "not a video");
    scratch.fails(command, 2, &["clips/broken.mp4"]);

    fs::copy(CLIPS.join("test/a-red-ring-moves-up-0.mp4"), scratch.path("clips/broken.mp4"))
        .unwrap();
    scratch.succeeds(command).assert_says("update-00000001-epoch-0");
    assert_eq!(scratch.updates("run").len(), 4);
}

#[test]
fn a_panic_inside_a_stage_names_the_layer_and_its_device() {
    // The tokenizer fits the model's vocabulary by count, but adds an id that the model lacks.
    let scratch = Scratch::new();
    let mut tokenizer = read_json(&fixture("golden/text/tokenizer.json"));
    tokenizer["post_processor"]["sep"][1] = 1000.into();
    scratch.write("text/tokenizer.json", tokenizer.to_string());
    scratch.link("text/config.json", &fixture("golden/text/config.json"));
    let parts = [
        "txt_embeddings[0] on logical device 0",
        "micro-batch 1 of update 1",
        "index out of range",
    ];
    scratch.fails("train TINY --devices 4 --set arch.args.text_params.model=text", 1, &parts);
}

#[test]
fn a_value_that_is_not_finite_stops_the_run_or_skips_the_update() {
    let scratch = Scratch::new();
    let diverge = "train TINY --set optimizer.args.lr=1e30 --set trainer.epochs=20";
    let parts = ["on logical device", "micro-batch 1 of update 2", "not finite"];
    scratch.fails(&format!("{diverge} --out stops"), 1, &parts);
    let unchecked = "--out skips --set pipeline.enableFloatingPointExceptions=false";
    scratch.fails(&format!("{diverge} {unchecked}"), 1, &["50 updates in a row", "update 51"]);
}

#[test]
fn a_run_is_neither_overwritten_nor_resumed_as_another_model() {
    let scratch = Scratch::new();
    scratch.json("train TINY --out run --max-updates 1");
    let config = scratch.read("run/config.json");
    scratch.fails("train TINY --out run", 2, &["already holds a run", "--resume"]);
    let narrower = "train TINY --out run --resume --set arch.args.projection_dim=8";
    scratch.fails(narrower, 2, &["another model", "txt_proj"]);
    assert_eq!(scratch.read("run/config.json"), config);
    scratch.fails("export . --out weights.safetensors", 2, &["no checkpoint"]);
}

#[test]
fn two_processes_cannot_train_in_one_folder() {
    let scratch = Scratch::new();
    scratch.json("train TINY --out run --max-updates 1");
    let held = fs::File::open(scratch.path("run/metrics.jsonl")).unwrap();
    held.lock().unwrap();
    scratch.fails("train TINY --out run --resume", 2, &["another process"]);
}

#[test]
fn neither_a_users_config_nor_a_log_without_a_checkpoint_is_lost() {
    let scratch = Scratch::new();
    let own = format!("// mine\n{}", fs::read_to_string(fixture("tiny.json")).unwrap());
    scratch.write("own/config.json", &own);
    scratch.fails("train own/config.json --out own", 2, &["config.json", "overwrite"]);
    assert_eq!(scratch.text("own/config.json"), own);

    scratch.json("train TINY --out run --max-updates 3");
    fs::remove_dir_all(scratch.path("run/checkpoints")).unwrap();
    scratch.fails("train TINY --out run", 2, &["no checkpoint", "--resume"]);
    scratch.json("train TINY --out run --resume --max-updates 1");
    let updates = |log| scratch.lines(log, "loss").len();
    assert_eq!((updates("run/metrics.previous.jsonl"), updates("run/metrics.jsonl")), (3, 1));
}

//! Tests rates and freezing for parts of the model, matching captions, and what `init` chooses.

use std::collections::BTreeMap;

use tch::Tensor;

use super::{CLIP, SIGLIP, embed, ffmpeg};
use crate::support::{CLIPS, Scratch, assert_close, clip_table, column};

fn weights(scratch: &Scratch, run: &str) -> BTreeMap<String, Tensor> {
    scratch.export(run);
    let file = scratch.tensors("exported.safetensors");
    file.shapes().into_keys().map(|name| (name.clone(), file.read(&name).unwrap())).collect()
}

#[test]
fn each_part_has_its_own_rate_and_some_are_frozen() {
    let scratch = Scratch::new();
    let train = format!(
        "train TINY {SIGLIP} --set optimizer.args.weight_decay=0 --set optimizer.args.eps=1e-20"
    );
    scratch.json(&format!("{train} --max-updates 0 --out start"));
    scratch.json(&format!(
        "{train} --max-updates 1 --out run --set arch.args.freeze=[\"vid_blocks[0-1]\",\"txt_transformer[1]\",\"loss\"] \
         --set optimizer.args.group_lr={{\"time_attention\":0.02,\"vid_blocks[2]\":0.004,\"vid_blocks\":0.5}}"
    ));
    let [start, end] = ["start", "run"].map(|run| weights(&scratch, run));
    // Adam's first step moves each weight that has a gradient by its rate.
    for (name, rate) in [
        ("vision_model.encoder.layers.1.mlp.fc1.weight", 0.0),
        ("vision_model.encoder.layers.1.time_attn.out_proj.weight", 0.0),
        ("vision_model.encoder.layers.2.mlp.fc1.weight", 0.004),
        ("vision_model.encoder.layers.2.time_attn.out_proj.weight", 0.02),
        ("vision_model.embeddings.patch_embedding.weight", 0.001),
        ("text_model.encoder.layers.0.mlp.fc1.weight", 0.001),
        ("text_model.encoder.layers.1.mlp.fc1.weight", 0.0),
        ("logit_scale", 0.0),
    ] {
        assert_close(&(&end[name] - &start[name]).abs().max(), &Tensor::from(rate), name);
    }
    for (part, words) in [
        ("vid_blocks[1-3]", "`vid_blocks[0-2]`"),
        ("vid_blocks[2-1]", "no layers"),
        ("vid_block[0]", "Did you mean"),
    ] {
        scratch.fails(
            &format!("plan TINY --set arch.args.freeze=[\"{part}\"]"),
            2,
            &["freeze", words],
        );
    }
    scratch.fails(
        "plan TINY --set optimizer.args.group_lr.time=1",
        2,
        &["group_lr", "`time_attention`"],
    );
}

#[test]
fn norms_and_biases_can_go_without_decay_and_the_temperature_is_logged() {
    let scratch = Scratch::new();
    let train = format!("train TINY {SIGLIP} --set optimizer.args.decay_norms_and_biases=false");
    let [plain, decayed] = [0, 100].map(|decay| {
        scratch.json(&format!(
            "{train} --max-updates 1 --set optimizer.args.weight_decay={decay} --out {decay}"
        ));
        weights(&scratch, &decay.to_string())
    });
    for (name, weight) in plain.iter().filter(|(name, _)| !name.contains("time_attn.out_proj")) {
        assert_eq!(weight.equal(&decayed[name]), weight.dim() < 2, "{name}");
    }
    scratch.json(&format!(
        "{train} --max-updates 2 --set optimizer.args.weight_decay=0 --out 0 --resume --processes 2"
    ));
    let lines = scratch.updates("0");
    let learned = (-plain["logit_scale"].double_value(&[0])).exp();
    assert_close(
        &Tensor::from_slice(&column(&lines, "/temperature")),
        &Tensor::from_slice(&[0.1, learned]),
        "log",
    );
    assert!((learned - 0.1).abs() > 5e-5 && lines[0]["logit_bias"] == -10.0);
}

#[test]
fn at_the_start_a_clip_is_the_mean_of_its_frames() {
    for towers in [SIGLIP, CLIP] {
        let scratch = Scratch::new();
        let clip =
            clip_table("test.csv").lines().nth(1).unwrap().split(',').next().unwrap().to_owned();
        scratch.link("all.mp4", &CLIPS.join(clip));
        ffmpeg(&scratch, "-i all.mp4 %d.png");
        ffmpeg(&scratch, "-i %d.png -c:v png clip.mov");
        // Of eight frames, inference takes every second.
        let files = ["clip.mov", "1.png", "3.png", "5.png", "7.png"];
        scratch.write(
            "test.csv",
            format!("path,caption\n{}", files.map(|it| format!("{it},a\n")).concat()),
        );
        let set = "--set data_loader.inference.data_dir=. --set data_loader.inference.subsample=1";
        let [_, video] = embed(&scratch, &format!("TINY {towers} {set}"));
        let mean = video.narrow(0, 1, 4).mean_dim(0, false, None);
        assert_close(&video.get(0), &(&mean / mean.norm()), towers);
        assert!(!video.get(0).allclose(&video.get(1), 1e-3, 1e-3, false));
    }
}

#[test]
fn init_fits_the_run_to_pictures_with_class_labels_and_keeps_a_start_that_nothing_beats() {
    let scratch = Scratch::new();
    scratch.json(&format!(
        "train TINY {SIGLIP} --max-updates 0 --set arch.args.video_params.num_frames=1 \
         --set data_loader.training.video_params.num_frames=1 --out base"
    ));
    for (class, colour) in [("dog", "red"), ("cat", "blue"), ("man", "green")] {
        scratch.write(&format!("pets/{class}/.keep"), "");
        ffmpeg(
            &scratch,
            &format!(
                "-f lavfi -i color={colour}:32x32,noise=alls=40:allf=t -frames:v 20 pets/{class}/%d.png"
            ),
        );
    }
    let fast =
        "--set optimizer.args.lr=0.003 --set trainer.early_stop=null --set arch.precision=32.32";
    scratch.json(&format!("init pets --from base --out pets.json {fast}"));
    let config = scratch.document("pets.json");
    assert_eq!(config["loss"]["args"]["same_captions_match"], true);
    assert_eq!(config["data_loader"]["training"]["video_params"]["num_frames"], 1);
    assert_eq!(config["arch"]["args"]["video_params"]["time_attention"], false);
    assert_eq!(config["trainer"]["monitor"], "max v2t_metrics@R1");
    let scores = scratch
        .json("train pets.json --set trainer.epochs=40 --set trainer.save_period=40")["metrics"]
        .clone();
    assert!(
        scores["t2v_metrics"]["R1"] == 100.0 && scores["v2t_metrics"]["R1"] == 100.0,
        "{scores}"
    );
    let apart = scratch.json("eval exps/pets --set loss.args.same_captions_match=false");
    assert!(apart["metrics"]["t2v_metrics"]["R1"].as_f64() <= Some(25.0), "{apart}");

    scratch.json(&format!("init pets --from exps/pets --out worse.json {fast} --set optimizer.args.lr=3 --set trainer.epochs=3"));
    let summary = scratch.succeeds("train worse.json --set lr_scheduler=null").stdout;
    assert!(summary.contains("No validation has beaten the start"), "{summary}");
    let best = scratch.export("exps/pets --best");
    assert!(scratch.export("exps/worse --best") == best && scratch.export("exps/worse") != best);
    scratch.json("export exps/worse --folder shared");
    assert!(scratch.export("shared") == best);

    scratch.link("clips/test", &CLIPS.join("test"));
    scratch.write("clips/all.csv", clip_table("test.csv"));
    scratch.json("index clips --checkpoint exps/pets --out index");
    assert_eq!(scratch.document("index/index.json")["settings"]["num_frames"], 4);
    scratch.json("init clips --from exps/pets --out clips.json");
    let config = scratch.document("clips.json");
    assert_eq!(config["data_loader"]["inference"]["video_params"]["num_frames"], 4);
    assert!(config["loss"]["args"]["same_captions_match"].is_null());
    scratch.json("train clips.json --max-updates 1");
    assert!(weights(&scratch, "exps/clips").keys().any(|name| name.contains("time_attn")));
}

//! Goes from captioned videos through both models and back to frames.

use std::fs;
use std::process::Command;

use baton_data::storage;
use baton_recipes::diffusion::data::{Latents, tokens};

use super::{AUTO_ENCODER, TRANSFORMER, scratch, set};
use crate::runs::wait_until;
use crate::support::Scratch;

fn ffmpeg(scratch: &Scratch, arguments: &[&str]) -> Vec<u8> {
    let mut ffmpeg = Command::new("ffmpeg");
    ffmpeg.args(["-v", "error"]).args(arguments).current_dir(scratch.path(""));
    let output = ffmpeg.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn film(scratch: &Scratch, name: &str, frames: &str, description: &str) {
    let tag = format!("description={description}");
    let source = "testsrc2=s=48x32";
    ffmpeg(scratch, &["-f", "lavfi", "-i", source, "-frames:v", frames, "-metadata", &tag, name]);
}

fn pixels(scratch: &Scratch, input: &str) -> Vec<u8> {
    ffmpeg(scratch, &["-i", input, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"])
}

fn latent_files(scratch: &Scratch, folder: &str) -> Vec<Latents> {
    let files = storage::files(&scratch.path(folder)).unwrap();
    files.iter().map(|file| Latents::read(file).unwrap()).collect()
}

#[test]
fn captioned_videos_become_latents_that_train_a_transformer_whose_samples_are_decoded() {
    let scratch = scratch();
    scratch.write("videos/b/long.TXT", "\u{feff}from a\r\ntext file\r\n\r\n");
    film(&scratch, "videos/a.mp4", "9", "caf\u{e9} in a tag");
    film(&scratch, "videos/b/long.mkv", "30", "loses to the text file");
    film(&scratch, "videos/c short.MP4", "2", "two frames");
    film(&scratch, "videos/d.png", "1", "");
    scratch.write("videos/d.txt", "a picture");
    film(&scratch, "videos/silent.mp4", "3", "");
    let frames =
        set(AUTO_ENCODER, "data_loader.data_root_directory=videos data_loader.held_out_examples=2");
    scratch.json(&format!("train small.json --model {AUTO_ENCODER} --out coder {frames}"));

    scratch.write("videos/torn.mp4", &scratch.read("videos/a.mp4")[..500]);
    let embedded =
        scratch.json("embed small.json --checkpoint coder --videos videos --out latents");
    let reasons = [0, 1].map(|index| embedded["skipped"][index]["reason"].as_str().unwrap());
    assert!(reasons[0].contains("no caption") && reasons[1].contains("cut short"), "{reasons:?}");
    let files = latent_files(&scratch, "latents");
    let expected =
        [("caf\u{e9} in a tag", 3), ("from a text file", 3), ("two frames", 2), ("a picture", 1)];
    assert_eq!(
        Vec::from_iter(files.iter().map(|file| (file.prompt.clone(), file.shape.clone()))),
        expected.map(|(caption, frames)| (tokens(caption), vec![frames, 2, 4, 2]))
    );
    scratch.write("videos/list.csv", "path,caption\nc short.MP4,from a table\n");
    scratch.json("embed coder --videos videos/list.csv --out listed --devices 2");
    let from_table = Latents { prompt: tokens("from a table"), ..files[2].clone() };
    assert_eq!(latent_files(&scratch, "listed"), [from_table]);
    scratch.fails("embed coder --videos videos --out latents", 2, &["latents exists"]);

    let data =
        set(TRANSFORMER, "data_loader.data_root_directory=latents data_loader.held_out_examples=2");
    scratch.json(&format!("train small.json --model {TRANSFORMER} --out writer {data}"));
    let sample = |out: &str, more: &str| {
        scratch.json(&format!("sample writer --out {out}.safetensors {more}"));
        Latents::read(&scratch.path(&format!("{out}.safetensors"))).unwrap()
    };
    let first = sample("first", "--prompt hi --seed 3");
    assert_eq!((&first.prompt[..], &first.shape[..]), (&[104, 105][..], &[4, 8][..]));
    let spread = set(TRANSFORMER, "dist_manager.mesh_shape=[1,3,1]");
    let same =
        sample("same", &format!("--tokens 104,105 --seed 3 --processes 2 --devices 1 {spread}"));
    assert_eq!(same, first);
    assert_ne!(sample("seed", "--prompt hi --seed 4").values, first.values);
    let of_config = sample("prompt", "--seed 3");
    assert!(of_config.prompt == [0, 1, 2] && of_config.values != first.values);

    let decoded = scratch.json("sample writer --prompt hi --seed 3 --decoder coder --out frames");
    assert_eq!(decoded["frames"], 2);
    scratch.json("sample coder --latents first.safetensors --seed 3 --out later");
    let frames = pixels(&scratch, "frames/%05d.png");
    assert!(frames.len() == 2 * 16 * 8 * 3 && frames == pixels(&scratch, "later/%05d.png"));
    scratch.json("export coder --out coder.safetensors");
    scratch.json(
        "sample small.json --checkpoint writer --decoder coder.safetensors --frames 3 --out a.mp4",
    );
    assert_eq!(pixels(&scratch, "a.mp4").len(), 3 * 16 * 8 * 3);

    for (command, parts) in [
        ("writer --decoder coder --out a.mp4", &["a.mp4 exists"][..]),
        (
            "writer --decoder writer --out b.mp4",
            &["decoding takes the run of `diffusion_auto_encoder`"],
        ),
        ("coder --out b.safetensors", &["chooses the auto-encoder"]),
        ("writer --tokens 256 --out b.safetensors", &["token 256", "`vocab` is 256"]),
        ("writer --prompt= --out b.safetensors", &["the prompt is empty"]),
        (
            "writer --decoder coder --out b.mp4 --set transformer_ardm.sample.latent_length=3",
            &["is 3", "takes 2 latents"],
        ),
        (
            "writer --decoder coder --out b.mp4 --set transformer_ardm.model.io_dim=5",
            &["do not fit", "16 latent values", "(5)"],
        ),
        (
            "coder --latents first.safetensors --out b.mp4 --set diffusion_auto_encoder.resolution=[12,8]",
            &["[4, 8]", "12 latent values"],
        ),
    ] {
        scratch.fails(&format!("sample {command}"), 2, parts);
    }
}

#[test]
fn generated_clips_are_embedded_when_no_videos_are_given() {
    let scratch = scratch();
    scratch.json(&format!("train small.json --model {AUTO_ENCODER} --max-updates 0"));
    assert_eq!(scratch.json("embed small.json --out latents")["items"], 24);
    let files = latent_files(&scratch, "latents");
    for file in &files {
        assert!(file.shape == [3, 2, 4, 2] && file.prompt.starts_with(&tokens("a")));
    }
    assert_ne!(files[0].values, files[1].values);
}

#[test]
fn an_embed_that_was_cut_short_goes_on_only_with_the_same_videos() {
    let scratch = scratch();
    scratch.json(&format!("train small.json --model {AUTO_ENCODER} --out coder --max-updates 0"));
    scratch.write("first/notes", "");
    film(&scratch, "first/a.mp4", "3", "a clip");
    (0..200).for_each(|number| {
        scratch.link(&format!("videos/{number:03}.mp4"), &scratch.path("first/a.mp4"))
    });
    let embed = "embed coder --videos videos --out latents";
    let files = || storage::files(&scratch.path("latents")).map_or(0, |files| files.len());
    let mut killed = scratch.spawn(embed);
    wait_until(&mut killed, || files() >= 3);
    killed.kill().unwrap();
    assert_eq!(killed.wait().unwrap().code(), None, "it should be cut short");
    let (before, [old, new]) =
        (files(), ["000", "last"].map(|it| scratch.path(&format!("videos/{it}.mp4"))));
    fs::rename(&old, &new).unwrap();
    scratch.fails(embed, 2, &["the videos have changed", "delete that folder"]);
    assert_eq!(files(), before);
    fs::rename(new, old).unwrap();
    let stderr = scratch.run(embed).stderr;
    assert!(stderr.contains(&format!("Going on from {before} ")), "{stderr}");
    assert_eq!(fs::read_dir(scratch.path("latents")).unwrap().count(), 200);
}

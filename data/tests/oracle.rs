//! Checks the evaluation transform, against torchvision.
#![cfg(feature = "video")]

mod common;

use std::process::Command;

use baton_data::Split;
use common::{load_file, options, output_of, required_path};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/oracle/evaluation_transform.py");

#[test]
#[ignore = "needs BATON_SAMPLES and BATON_ORACLE_PYTHON"]
fn the_evaluation_transform_matches_torchvision_on_real_frames() {
    let clips = required_path("BATON_SAMPLES").join("clips");
    let python = required_path("BATON_ORACLE_PYTHON");
    let folder = tempfile::tempdir().unwrap();
    for (clip, filter, center_crop, input_res) in [
        ("mdn/flower.mp4", "null", 256, 224),
        ("intel-asl/bird.mkv", "transpose", 256, 224),
        ("mdn/friday.mp4", "scale=151:100", 256, 224),
        ("intel-scenes/classroom.gif", "null", 40, 32),
    ] {
        let frame = folder.path().join("frame.png");
        let mut ffmpeg = Command::new("ffmpeg");
        ffmpeg.args(["-v", "error", "-y", "-i"]).arg(clips.join(clip));
        output_of(ffmpeg.args(["-vf", filter, "-frames:v", "1", "-pix_fmt", "rgb24"]).arg(&frame));

        let sides = [center_crop, input_res].map(|side: usize| side.to_string());
        let bytes = output_of(Command::new(&python).arg(SCRIPT).arg(&frame).args(sides));
        let expected = bytes.as_chunks().0.iter().map(|&value| f32::from_ne_bytes(value));

        let mut options = options(Split::Inference, 1, input_res);
        options.transform.center_crop = center_crop;
        options.transform.norm_mean = [0.485, 0.456, 0.406];
        options.transform.norm_std = [0.229, 0.224, 0.225];
        let actual = load_file(&frame, options).unwrap();
        assert_eq!(actual.len(), expected.len());
        let worst = expected.zip(actual).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        println!("{clip}: off by at most {worst}");
        assert!(worst < 2e-4, "{clip}: off by {worst}");
    }
}

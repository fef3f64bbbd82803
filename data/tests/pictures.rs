//! Tests HDR video, and the images that have readers of their own.
#![cfg(feature = "video")]

mod common;

use std::fs;
use std::path::Path;
use std::process::Command;

use baton_data::{Split, check_file};
use common::{ffmpeg, load_file, options, output_of, required_path, write};
use tempfile::tempdir;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/oracle/pictures.py");

/// Returns the largest difference between the files' frames, on a scale of 255.
fn difference(one: &Path, other: &Path, frames: usize, side: usize) -> f32 {
    let [one, other] =
        [one, other].map(|file| load_file(file, options(Split::Inference, frames, side)).unwrap());
    one.iter().zip(other).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

#[test]
fn hdr_video_has_the_colours_of_its_sdr_twin() {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    for colour in ["C82828", "3060B0", "808080", "101010"] {
        let plain = format!("-f lavfi -i color=0x{colour}:s=64x64,format=rgb24 -frames:v 1");
        let sdr = ffmpeg(folder, &plain, "sdr.png");
        for transfer in ["arib-std-b67", "smpte2084"] {
            let encoding = format!(
                "-i sdr.png -vf format=gbrp,zscale=tin=bt709:pin=bt709:min=gbr:rin=full:t={transfer}:\
                 p=bt2020:m=bt2020nc:r=limited:npl=203,format=yuv420p10le -c:v libx265 -x265-params \
                 log-level=none:lossless=1 -color_primaries bt2020 -colorspace bt2020nc -color_trc {transfer}"
            );
            let off_by = difference(&ffmpeg(folder, &encoding, "hdr.mp4"), &sdr, 1, 64);
            assert!(off_by <= 4.0, "{colour} in {transfer} is off by {off_by}");
        }
    }
}

#[test]
fn an_animated_webp_has_the_frames_that_it_was_made_of() {
    let folder = tempdir().unwrap();
    // The encoder would join frames that are alike.
    let pattern =
        "-f lavfi -i testsrc2=size=48x48:duration=0.4,noise=alls=40:allf=t -pix_fmt bgra -c:v png";
    let source = ffmpeg(folder.path(), pattern, "source.mov");
    let animated = ffmpeg(folder.path(), "-i source.mov -c:v libwebp_anim -lossless 1", "a.webp");
    assert_eq!(check_file(&animated), Ok(None));
    assert!([1, 3, 10].iter().all(|&frames| difference(&animated, &source, frames, 48) < 0.01));
}

#[test]
fn a_whole_file_of_a_form_that_is_not_read_is_not_called_damaged() {
    let folder = tempdir().unwrap();
    let jpeg_2000 = ffmpeg(folder.path(), "-f lavfi -i testsrc2 -frames:v 1", "a.jp2");
    let raw = write(folder.path(), "a.cr2", b"II*\0\x10\0\0\0CR\x02\0");
    for (file, form) in [(jpeg_2000, "JPEG 2000"), (raw, "raw photograph")] {
        let reason = check_file(&file).unwrap().unwrap();
        assert!(reason.contains(form) && reason.contains("convert"), "{reason}");
    }
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn tiff_heic_and_avif_files_look_as_they_do_to_pillow() {
    let folder = tempdir().unwrap();
    output_of(Command::new(required_path("BATON_ORACLE_PYTHON")).arg(SCRIPT).arg(folder.path()));
    let files = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
    let files = Vec::from_iter(files.filter(|file| file.extension().unwrap() != "png"));
    assert_eq!(files.len(), 26);
    for file in files {
        assert_eq!(check_file(&file), Ok(None), "{}", file.display());
        // The libraries of the lossy forms interpolate chroma in other ways.
        let allowed = if file.extension().unwrap() == "tif" { 0.01 } else { 6.0 };
        let off_by = difference(&file, &file.with_added_extension("png"), 1, 96);
        assert!(off_by <= allowed, "{} is off by {off_by}", file.display());
    }
}

//! Generated videos and images, against a full decode by the `ffmpeg` program.
#![cfg(feature = "video")]

mod common;

use std::fs;
use std::path::Path;

use baton_data::Split;
use common::{FullDecode, ffmpeg, load_file, options, write};
use tempfile::tempdir;

/// 40 frames, no two alike.
const PATTERN: &str = "-f lavfi -i testsrc2=size=64x48:duration=1.6";

fn assert_agrees_with_ffmpeg(file: &Path) {
    let full = FullDecode::of(file);
    for wanted in [1, 4, 7, full.frame_count()] {
        full.assert_loader_agrees(wanted);
    }
}

fn assert_forms_agree(forms: &[(&str, &str)]) {
    let folder = tempdir().unwrap();
    for (name, encoding) in forms {
        assert_agrees_with_ffmpeg(&ffmpeg(folder.path(), &format!("{PATTERN} {encoding}"), name));
    }
}

#[test]
fn containers_and_codecs() {
    assert_forms_agree(&[
        ("h264.mp4", "-c:v libx264 -g 10"),
        ("h264.ts", "-c:v libx264 -g 10"),
        ("no-timestamps.avi", "-c:v libx264 -g 10"),
        ("bare.h264", "-c:v libx264 -g 10"),
        ("hevc.mkv", "-c:v libx265 -x265-params keyint=10:log-level=none"),
        ("vp8.webm", "-c:v libvpx -g 10"),
        ("vp9.webm", "-c:v libvpx-vp9 -g 10"),
        ("av1.mkv", "-c:v libaom-av1 -cpu-used 8 -g 10"),
        ("mpeg4.avi", "-c:v mpeg4 -bf 2"),
        ("mpeg2.mpg", "-c:v mpeg2video -bf 2"),
        ("mjpeg.mov", "-c:v mjpeg"),
        ("animated.gif", ""),
    ]);
}

#[test]
fn colours_and_sizes() {
    assert_forms_agree(&[
        ("bt709.mp4", "-c:v libx264 -colorspace bt709"),
        ("full-range.mkv", "-c:v libx264 -pix_fmt yuvj420p"),
        ("full-range-709.webm", "-c:v libvpx-vp9 -color_range pc -colorspace bt709"),
        ("ten-bit.mkv", "-c:v ffv1 -pix_fmt yuv420p10le -colorspace bt2020nc"),
        ("grey.mkv", "-c:v ffv1 -pix_fmt gray"),
        ("alpha.mov", "-c:v png -pix_fmt rgba"),
        ("odd.webm", "-c:v libvpx-vp9 -vf scale=35:51"),
        ("narrow.mp4", "-c:v libx264 -vf scale=30:50"),
    ]);
}

#[test]
fn timing_and_streams() {
    assert_forms_agree(&[
        ("open-gop.mp4", "-c:v libx264 -x264-params open-gop=1:keyint=9:b-adapt=0"),
        ("intra-refresh.mp4", "-c:v libx264 -x264-params intra-refresh=1:keyint=8"),
        ("interlaced.ts", "-c:v libx264 -flags +ildct -g 10"),
        ("variable-rate.mkv", "-c:v libx264 -vf setpts=N*N/25/TB -vsync vfr"),
        ("late.mp4", "-c:v libx264 -output_ts_offset 30"),
        ("late.mkv", "-c:v libx264 -output_ts_offset 30"),
        ("fragmented.mp4", "-c:v libx264 -g 10 -movflags frag_keyframe+empty_moov"),
        ("long-audio-first.mp4", "-f lavfi -i sine=duration=5 -map 1 -map 0"),
        ("three-frames.mp4", "-frames:v 3"),
        ("-é: 100%d sure.mp4", ""),
    ]);
}

#[test]
fn images() {
    assert_forms_agree(&[
        ("still.jpg", "-frames:v 1"),
        ("grey.png", "-frames:v 1 -pix_fmt gray"),
        ("palette.png", "-frames:v 1 -pix_fmt pal8"),
        ("still.png", "-frames:v 1"),
        ("still.webp", "-frames:v 1"),
    ]);
}

#[test]
fn clips_cut_without_encoding_again() {
    let folder = tempdir().unwrap();
    ffmpeg(folder.path(), &format!("{PATTERN} -c:v libx264 -g 12"), "whole.mp4");
    for (name, cut) in [
        ("edit-list.mp4", "-ss 0.2 -i whole.mp4 -c copy"),
        ("no-first-keyframe.mkv", "-i whole.mp4 -ss 0.2 -c copy -copyinkf"),
    ] {
        let file = ffmpeg(folder.path(), cut, name);
        assert!(FullDecode::of(&file).frame_count() < 40, "{name}");
        assert_agrees_with_ffmpeg(&file);
    }
}

#[test]
fn a_clip_too_large_to_keep_in_memory() {
    let folder = tempdir().unwrap();
    let file = ffmpeg(folder.path(), "-f lavfi -i testsrc2=size=1280x720:duration=2", "large.y4m");
    assert!(file.metadata().unwrap().len() > 64 << 20);
    FullDecode::of(&file).assert_loader_agrees(2);
}

#[test]
fn rotation_metadata() {
    let folder = tempdir().unwrap();
    let upright = fs::read(ffmpeg(folder.path(), PATTERN, "upright.mp4")).unwrap();
    let matrix_at = upright.windows(4).position(|name| name == b"tkhd").unwrap() + 44;
    for [a, b, c, d] in [[0, 1, -1, 0], [-1, 0, 0, -1], [0, -1, 1, 0], [-1, 0, 0, 1]] {
        let matrix = [a, b, 0, c, d].map(|entry: i32| (entry << 16).to_be_bytes());
        let mut turned = upright.clone();
        turned[matrix_at..][..20].copy_from_slice(matrix.as_flattened());
        assert_agrees_with_ffmpeg(&write(folder.path(), &format!("{a}{b}{c}{d}.mp4"), turned));
    }

    let jpeg =
        fs::read(ffmpeg(folder.path(), &format!("{PATTERN} -frames:v 1"), "up.jpg")).unwrap();
    for orientation in 1..=8 {
        let exif = b"\xff\xe1\0\x22Exif\0\0MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0";
        let turned = [&jpeg[..2], exif, &[orientation, 0, 0, 0, 0, 0, 0], &jpeg[2..]].concat();
        FullDecode::of(&write(folder.path(), &format!("{orientation}.jpg"), turned))
            .assert_loader_agrees(1);
    }
}

#[test]
fn bad_files_are_named_with_their_fault() {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    let cut = |encoding: &str, name: &str| {
        let bytes = fs::read(ffmpeg(folder, &format!("{PATTERN} {encoding}"), name)).unwrap();
        write(folder, name, &bytes[..bytes.len() * 3 / 4])
    };
    ffmpeg(folder, PATTERN, "good.ts");
    let cover = "-f lavfi -i sine=duration=1 -f lavfi -i color=duration=0.04 -map 0 -map 1 \
                 -c:v png -disposition:v attached_pic";
    let playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\ngood.ts\n#EXT-X-ENDLIST\n";
    for (file, fault) in [
        (folder.join("absent.mp4"), "no such file"),
        (folder.to_owned(), "not a regular file"),
        (write(folder, "empty.mp4", ""), "the file is empty"),
        (write(folder, "page.mp4", "<html>Not found</html>"), "not a video or image"),
        (write(folder, "notes.txt", "Some words.\n".repeat(500)), "not a video or image"),
        (write(folder, "list.m3u8", playlist), "not a video or image"),
        (write(folder, "list.mp4", "ffconcat version 1.0\nfile good.ts\n"), "not a video or image"),
        (ffmpeg(folder, cover, "song.m4a"), "holds no video"),
        (cut("", "cut.mp4"), "cut short"),
        (cut("-movflags faststart", "cut-streamed.mp4"), "cut short"),
        (cut("", "cut.mkv"), "cut short"),
        (cut("-frames:v 1", "cut.jpg"), "no frame can be decoded"),
        (cut("-frames:v 1", "cut.png"), "no frame can be decoded"),
    ] {
        let Err(error) = load_file(&file, options(Split::Inference, 2, 8)) else {
            panic!("{} was loaded", file.display());
        };
        let message = error.to_string();
        assert!(
            message.starts_with(file.to_str().unwrap()) && message.contains(fault),
            "{message}"
        );
    }
}

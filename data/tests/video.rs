//! Checks generated videos and images against a full decode by the `ffmpeg` program.
#![cfg(feature = "video")]

mod common;

use std::fs;
use std::path::Path;

use baton_data::{Split, check_file};
use common::{FullDecode, ffmpeg, load_file, loader, open_manifest, options, write};
use rand::{Rng, SeedableRng};
use tempfile::tempdir;

/// This pattern has 40 frames, and no two are alike.
const PATTERN: &str = "-f lavfi -i testsrc2=size=64x48:duration=1.6";

fn assert_agrees_with_ffmpeg(file: &Path) {
    let full = FullDecode::of(file);
    for wanted in [1, 4, 7, full.frame_count()] {
        full.assert_loader_agrees(wanted);
    }
    assert_eq!(check_file(file), Ok(None), "{}", file.display());
}

fn position(bytes: &[u8], name: &[u8; 4]) -> usize {
    bytes.windows(4).position(|window| window == name).unwrap()
}

fn assert_forms_agree(forms: &[(&str, &str)]) {
    let folder = tempdir().unwrap();
    // One call writes them all, because starting the program takes longer than encoding.
    let outputs: String =
        forms.iter().map(|(name, encoding)| format!(" {encoding} {name}")).collect();
    ffmpeg(folder.path(), &format!("{PATTERN}{outputs} -f null"), "unused");
    for (name, _) in forms {
        assert_agrees_with_ffmpeg(&folder.path().join(name));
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
        ("bt601.mp4", "-c:v libx264 -colorspace smpte170m -color_range tv"),
        ("ten-bit.mp4", "-c:v libx265 -pix_fmt yuv420p10le -x265-params log-level=none"),
        ("raw.mov", "-c:v rawvideo -pix_fmt uyvy422"),
        ("prores.mov", "-c:v prores_ks -pix_fmt yuva444p10le"),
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
        ("live.webm", "-c:v libvpx -live 1"),
        ("piped.avi", "-seekable 0"),
        ("three-frames.mp4", "-frames:v 3"),
    ]);
    let folder = tempdir().unwrap();
    let audio_first = format!("{PATTERN} -f lavfi -i sine=duration=5:r=8000 -map 1 -map 0");
    assert_agrees_with_ffmpeg(&ffmpeg(folder.path(), &audio_first, "-é: 100%d sure.mp4"));
}

#[test]
fn images() {
    assert_forms_agree(&[
        ("still.jpg", "-frames:v 1"),
        ("grey.png", "-frames:v 1 -pix_fmt gray"),
        ("palette.png", "-frames:v 1 -pix_fmt pal8"),
        ("still.png", "-frames:v 1"),
        ("deep.png", "-frames:v 1 -pix_fmt rgba64be"),
        ("one-pixel.png", "-frames:v 1 -vf scale=1:1"),
        ("still.tif", "-frames:v 1 -pix_fmt rgb24"),
        ("deep.tif", "-frames:v 1 -pix_fmt gray16le -compression_algo lzw"),
        ("still.avif", "-frames:v 1 -cpu-used 8"),
        ("still.webp", "-frames:v 1"),
        ("alpha.webp", "-frames:v 1 -pix_fmt bgra -lossless 1"),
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
fn a_wrong_frame_count_is_not_believed() {
    let folder = tempdir().unwrap();
    let mut avi = fs::read(ffmpeg(folder.path(), PATTERN, "right.avi")).unwrap();
    for count in [0_u32, 7, 4000] {
        for (header, offset) in [(b"avih", 24), (b"strh", 40)] {
            let at = position(&avi, header) + offset;
            avi[at..][..4].copy_from_slice(&count.to_le_bytes());
        }
        let full = FullDecode::of(&write(folder.path(), "wrong.avi", &avi));
        assert_eq!(full.frame_count(), 40);
        full.assert_loader_agrees(7);
    }
}

#[test]
fn cover_art_and_thumbnails_are_passed_over() {
    let folder = tempdir().unwrap();
    let plain = ffmpeg(folder.path(), PATTERN, "plain.mp4");
    ffmpeg(folder.path(), "-f lavfi -i color=red:size=128x128 -frames:v 1", "cover.png");
    let load = |file: &Path| load_file(file, options(Split::Inference, 4, 48)).unwrap();
    for (name, streams) in [
        ("cover.mp4", "-i cover.png -map 1 -map 0 -disposition:0 attached_pic"),
        ("cover.mkv", "-attach cover.png -metadata:s:t mimetype=image/png"),
        ("second.mkv", "-i cover.png -map 1 -map 0 -disposition:0 0 -disposition:1 default"),
    ] {
        let file = ffmpeg(folder.path(), &format!("-i plain.mp4 {streams} -c copy"), name);
        assert!(load(&file) == load(&plain), "{name}");
    }
}

#[test]
fn a_name_is_never_a_url_a_protocol_or_a_pattern() {
    let folder = tempdir().unwrap();
    let clip = fs::read(ffmpeg(folder.path(), PATTERN, "good.ts")).unwrap();
    let load = |name: &str| {
        write(folder.path(), "one.csv", format!("path,caption\n{name},a\n"));
        let dataset = open_manifest(folder.path(), "one.csv").unwrap();
        loader(dataset, options(Split::Inference, 2, 8)).stream(0, 0..1, 1).next().unwrap()
    };
    let expected = load("good.ts").unwrap();
    let url = format!("file://{}/good.ts", folder.path().display());
    for name in
        ["file:good.ts", "concat:good.ts", "cache:good.ts", "goo*.ts", "-", "-é: 1.ts", &url]
    {
        let message = load(name).unwrap_err().to_string();
        assert!(message.contains("no such file"), "{message}");
        assert_eq!(message.contains("never fetched as a URL"), name == url, "{message}");
        write(folder.path(), name, &clip);
        assert_eq!(load(name).unwrap(), expected, "{name}");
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
    let matrix_at = position(&upright, b"tkhd") + 44;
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

/// The `ffmpeg` program may ignore EXIF blocks, so its filters turn the expected picture.
#[test]
fn exif_rotation_of_png_and_webp() {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    let still = |encoding, name| {
        fs::read(ffmpeg(folder, &format!("{PATTERN},format=rgb24 -frames:v 1 {encoding}"), name))
            .unwrap()
    };
    let (png, webp) = (still("", "up.png"), still("-pix_fmt bgra -lossless 1", "up.webp"));
    let load = |file: &Path| load_file(file, options(Split::Inference, 1, 48)).unwrap();
    let filters = "null hflip hflip,vflip vflip transpose=0 transpose=1 transpose=3 transpose=2";
    let outputs: Vec<_> =
        filters.split(' ').zip(1..).map(|(filter, n)| format!("-vf {filter} {n}.png")).collect();
    ffmpeg(folder, &format!("-i up.png {}", outputs.join(" ")), "copy.png");
    for value in 1..=8 {
        let expected = load(&folder.join(format!("{value}.png")));
        let (header, rest) = png.split_at(33);
        let chunk = b"\0\0\0\x1aeXIfMM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0";
        let turned = [header, chunk, &[value], &[0; 10], rest].concat();
        assert!(load(&write(folder, "turned.png", turned)) == expected, "PNG {value}");

        let header = b"WEBPVP8X\x0a\0\0\0\x08\0\0\0\x3f\0\0\x2f\0\0";
        let chunk = b"EXIF\x1a\0\0\0II\x2a\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0";
        let body = [header, &webp[12..], chunk, &[value], &[0; 7]].concat();
        let turned = [b"RIFF", &(body.len() as u32).to_le_bytes(), &body[..]].concat();
        assert!(load(&write(folder, "turned.webp", turned)) == expected, "WebP {value}");
    }
}

#[test]
fn a_file_that_lacks_only_its_end_is_cut_short() {
    let folder = tempdir().unwrap();
    for (name, encoding) in [
        ("a.mp4", ""),
        ("streamed.mp4", "-movflags faststart"),
        ("a.mkv", ""),
        ("a.avi", ""),
        ("a.ts", ""),
        ("a.gif", ""),
        ("a.png", "-frames:v 1"),
        ("a.webp", "-frames:v 1"),
    ] {
        let bytes =
            fs::read(ffmpeg(folder.path(), &format!("{PATTERN} {encoding}"), name)).unwrap();
        for kept in [bytes.len() - 20, bytes.len() * 3 / 4 + 1] {
            let file = write(folder.path(), name, &bytes[..kept]);
            let error = load_file(&file, options(Split::Inference, 2, 8)).expect_err(name);
            assert!(error.to_string().contains("the file is cut short"), "{error}");
        }
    }
}

#[test]
fn a_check_finds_damage_away_from_the_middle() {
    let folder = tempdir().unwrap();
    for (name, encoding) in [
        ("h264.mp4", "-c:v libx264 -movflags faststart"),
        ("hevc.mp4", "-c:v libx265 -x265-params log-level=none -movflags faststart"),
        ("vp9.mp4", "-c:v libvpx-vp9 -movflags faststart"),
    ] {
        let file = ffmpeg(folder.path(), &format!("{PATTERN} -g 10 {encoding}"), name);
        let middle = || load_file(&file, options(Split::Inference, 1, 48)).unwrap();
        let (whole, mut bytes) = (middle(), fs::read(&file).unwrap());
        let length = bytes.len();
        bytes[length * 90 / 100..length * 99 / 100].fill(0);
        fs::write(&file, bytes).unwrap();
        let reason = check_file(&file).unwrap().expect(name);
        assert!(reason.starts_with("the video is damaged near frame 3"), "{name}: {reason}");
        assert!(middle() == whole, "{name}");
    }
}

#[test]
fn random_damage_never_panics_and_always_gives_the_same_result() {
    let folder = tempdir().unwrap();
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
    let stills = ["a.jpg", "a.png", "a.webp", "a.tif", "a.avif"];
    for name in
        ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.gif", "animated.webp"].into_iter().chain(stills)
    {
        let frames = if stills.contains(&name) { 1 } else { 12 };
        let file = ffmpeg(folder.path(), &format!("{PATTERN} -frames:v {frames}"), name);
        let whole = fs::read(&file).unwrap();
        for _ in 0..20 {
            let mut bytes = whole.clone();
            let at = random.random_range(1..bytes.len() - 8);
            match random.random() {
                true => bytes.truncate(at),
                false => random.fill(&mut bytes[at..][..8]),
            }
            fs::write(&file, bytes).unwrap();
            let load = || load_file(&file, options(Split::Training, 3, 8));
            let loaded = load();
            assert!(loaded == load(), "{name} at {at}");
            if let Err(error) = loaded {
                assert!(error.is_bad_input(), "{name} at {at}: {error}");
                assert!(check_file(&file).unwrap().is_some(), "{name} at {at}: {error}");
            }
        }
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
        (write(folder, "huge.y4m", "YUV4MPEG2 W15000 H15000 F1:1\n"), "frames are 15000x15000"),
        (write(folder, "huge.pgm", "P5\n15000 15000\n255\n0000"), "over 134217728 pixels"),
        (cut("-frames:v 1", "cut.jpg"), "no frame can be decoded"),
    ] {
        let Err(error) = load_file(&file, options(Split::Inference, 2, 8)) else {
            panic!("{} was loaded", file.display());
        };
        let reason = check_file(&file).unwrap().unwrap();
        assert!(reason.contains(fault), "{}: {reason}", file.display());
        let message = error.to_string();
        assert!(message.starts_with(file.to_str().unwrap()), "{message}");
        assert!(message.contains(fault), "{message}");
    }
}

//! Tests segments and long videos, in every kind of container, against a full decode.
#![cfg(feature = "video")]

mod common;

use std::path::Path;
use std::time::Duration;

use baton_data::{Dataset, Location, Result, Segment, Split, check_file};
use common::*;
use tempfile::tempdir;

const H264: &str = "-c:v libx264 -preset veryfast";
const SIDE: usize = 32;

fn segment(file: &Path, start: f64, end: Option<f64>) -> Location {
    let mut location = Location::from(file);
    location.segment = Some(Segment {
        start: Duration::from_secs_f64(start),
        end: end.map(Duration::from_secs_f64),
    });
    location
}

fn load(location: Location, frames: usize) -> Result<Vec<f32>> {
    let dataset = Dataset::of_paths(vec![location]).unwrap();
    Ok(load_all(&dataset, options(Split::Inference, frames, SIDE))?.remove(0))
}

#[test]
fn a_segment_has_the_frames_of_its_times_and_a_long_video_is_not_read_whole() {
    let folder = tempdir().unwrap();
    for (name, encoding) in [
        ("a.mp4", H264),
        ("sound.mkv", &format!("-f lavfi -i sine=d=145:r=8000 {H264} -c:a pcm_u8")),
        ("open-gop.mkv", &format!("{H264} -x264-params open-gop=1:b-adapt=0")),
        ("a.ts", H264),
        ("a.avi", H264),
        ("a.flv", H264),
        ("piped.mkv", &format!("{H264} -seekable 0")),
        ("a.vob", "-c:v mpeg2video -bf 2 -q:v 2"),
        ("mpeg4.avi", "-c:v mpeg4 -bf 2 -q:v 2"),
        ("fragments.mp4", &format!("{H264} -movflags empty_moov -frag_duration 30000000")),
        ("a.webm", "-c:v libvpx -deadline realtime -b:v 200k"),
        ("mpeg4.mov", "-c:v mpeg4 -bf 2 -q:v 2"),
    ] {
        let quality = if encoding.contains("x264") { "-qp 8" } else { "" };
        let source = "-f lavfi -i testsrc2=s=32x32:d=140:r=10,noise=alls=30:allf=t";
        let file = ffmpeg(folder.path(), &format!("{source} {encoding} {quality} -g 20"), name);
        let full = FullDecode::of(&file);
        assert_eq!(full.frame_count(), 1400, "{name}");
        full.assert_loader_agrees(3);
        for (start, end, frames) in [
            (0.0, Some(0.5), 0..5),
            (61.95, Some(62.4), 620..624),
            (20.0, Some(90.0), 200..900),
            (100.01, Some(100.02), 1001..1002),
            (139.7, Some(140.5), 1397..1400),
            (138.0, None, 1380..1400),
        ] {
            full.assert_has(&load(segment(&file, start, end), 4).unwrap(), frames);
        }
        // A file that states no length counts as long only by its bytes.
        let whole = (name != "piped.mkv").then(|| (&file).into());
        for location in [segment(&file, 120.0, Some(121.0))].into_iter().chain(whole) {
            let before = bytes_read();
            load(location, 1).unwrap();
            let (read, size) = (bytes_read() - before, file.metadata().unwrap().len());
            // MPEG's streams have no list of keyframes, and a search takes about 1 MB at any length.
            let most = if ["a.ts", "a.vob"].contains(&name) { 1_300_000 } else { size / 4 };
            assert!(read < most && most < size, "{name}: {read} of {size}");
        }
        for (start, end) in [(140.0, None), (139.0, Some(142.0)), (9000.0, Some(9001.0))] {
            let reason = check_file(segment(&file, start, end)).unwrap().expect(name);
            assert!(
                reason.contains("past the video's end, which is at 140.00 s"),
                "{name}: {reason}"
            );
        }
    }
}

#[test]
fn other_rates_and_bare_streams_have_segments_and_an_image_has_none() {
    let folder = tempdir().unwrap();
    for (name, rate, encoding, frames) in [
        ("ntsc.mkv", "30000/1001", H264, 60..75),
        ("a.mpg", "25", "-c:v mpeg2video -bf 2", 50..63),
        ("a.h264", "25", H264, 50..63),
        ("a.gif", "10", "", 20..25),
    ] {
        let file = ffmpeg(
            folder.path(),
            &format!("-f lavfi -i testsrc2=s=32x32:d=4:r={rate} {encoding} -g 12"),
            name,
        );
        FullDecode::of(&file).assert_has(&load(segment(&file, 2.0, Some(2.5)), 3).unwrap(), frames);
    }
    // The picture of 1 s stays on show until 3 s.
    let gap = "-f lavfi -i testsrc2=s=32x32:d=4:r=10 -vf select=lte(t\\,1)+gte(t\\,3) -vsync vfr";
    let file = ffmpeg(folder.path(), &format!("{gap} {H264}"), "gap.mkv");
    FullDecode::of(&file).assert_has(&load(segment(&file, 2.0, Some(2.9)), 2).unwrap(), 10..11);

    let image = ffmpeg(folder.path(), "-f lavfi -i testsrc2=s=32x32 -frames 1", "a.png");
    assert!(
        load(segment(&image, 0.0, Some(1.0)), 1)
            .unwrap_err()
            .to_string()
            .contains("it is an image")
    );
}

/// Prints the bytes that each sample but the first reads, and its time.
#[test]
#[ignore = "writes files of 650 MB"]
fn full_size_a_sample_of_two_hours_reads_a_fiftieth_of_them() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let source = "-f lavfi -i testsrc2=s=596x336:d=20,noise=alls=8:allf=t";
    let short = ffmpeg(
        folder.path(),
        &format!("{source} {H264} -b:v 700k -g 250 -sc_threshold 0"),
        "short.mp4",
    );
    let measure = |what: &str, location: Location| {
        let frames = load(location.clone(), 2).unwrap();
        let (before, start) = (bytes_read(), std::time::Instant::now());
        (0..5).for_each(|_| assert!(load(location.clone(), 2).unwrap() == frames));
        let read = (bytes_read() - before) / 5;
        println!("{what}: {} KiB, {:?}", read >> 10, start.elapsed() / 5);
        (frames, read)
    };
    let (expected, _) = measure("a clip of 20 s", short.into());
    for (ending, option) in
        [("mp4", ""), ("mkv", ""), ("ts", ""), ("flv", ""), ("piped.mkv", "-seekable 0")]
    {
        let long = ffmpeg(
            folder.path(),
            &format!("-stream_loop 359 -i short.mp4 -c copy {option}"),
            &format!("long.{ending}"),
        );
        let (frames, of_segment) =
            measure(&format!("20 s of {ending}"), segment(&long, 3600.0, Some(3620.0)));
        let (_, of_whole) = measure(&format!("all of {ending}"), (&long).into());
        assert!(frames == expected, "{ending}");
        assert!(of_segment.max(of_whole) < long.metadata().unwrap().len() / 50, "{ending}");
        std::fs::remove_file(long).unwrap();
    }
}

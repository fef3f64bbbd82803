//! Tests segments and long videos, in every kind of container, against a full decode.
#![cfg(feature = "video")]

mod common;

use std::fs;
use std::path::Path;
use std::process::Command;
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
        ("fragments.mp4", &format!("{H264} -movflags frag_keyframe+dash+global_sidx")),
        (
            "short-fragments.mp4",
            &format!("{H264} -movflags dash+global_sidx -frag_duration 700000"),
        ),
        ("interlaced.mp4", &format!("{H264} -flags +ildct")),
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
            let most = match name {
                // FFmpeg 4 gets no index, and visits every fragment.
                "fragments.mp4" | "short-fragments.mp4" if !cfg!(ffmpeg_5) => continue,
                // MPEG's streams have no list of keyframes, and a search takes about 1 MB at any length.
                "a.ts" | "a.vob" => 1_300_000,
                // Only a first try at decoding shows that it is interlaced.
                "interlaced.mp4" => size / 2,
                _ => size / 4,
            };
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

/// Returns the bytes that `work` reads.
fn cost<T>(work: impl FnOnce() -> T) -> u64 {
    let before = bytes_read();
    work();
    bytes_read() - before
}

#[test]
fn fragments_are_not_walked_for_each_sample_and_a_cut_still_shows() {
    let folder = tempdir().unwrap();
    let source = "-f lavfi -i testsrc2=s=64x64:d=2:r=10,noise=alls=60:allf=t";
    ffmpeg(folder.path(), &format!("{source} {H264} -qp 4"), "part.mp4");
    for (name, flags) in [("listed.mp4", "dash+global_sidx"), ("bare.mp4", "empty_moov")] {
        let copies = format!("-stream_loop 99 -i part.mp4 -c copy -movflags frag_keyframe+{flags}");
        let file = ffmpeg(folder.path(), &copies, name);
        let header = || cost(|| baton_data::frames::description(&file).unwrap().unwrap());
        let [first, second] = [header(), header()];
        match name {
            "listed.mp4" => assert!(first < 200 << 10 || !cfg!(ffmpeg_5), "{first}"),
            // FFmpeg itself reads 32 KiB of each fragment, and a walk 8 KiB.
            _ => {
                assert!(second < 100 * (34 << 10) && first - second > 99 << 13, "{first}, {second}")
            }
        }
        let part = FullDecode::of(&folder.path().join("part.mp4"));
        let location = Dataset::of_paths(vec![segment(&file, 150.0, Some(152.0))]).unwrap();
        part.assert_has(&load_all(&location, options(Split::Inference, 3, 64)).unwrap()[0], 0..20);

        let bytes = fs::read(&file).unwrap();
        fs::write(&file, &bytes[..bytes.len() * 2 / 3]).unwrap();
        let error = load((&file).into(), 1).unwrap_err().to_string();
        assert!(error.contains("cut short"), "{name}: {error}");
    }
}

#[test]
fn damage_at_the_chosen_frame_does_not_have_a_long_video_read_whole() {
    let folder = tempdir().unwrap();
    let source = "-f lavfi -i testsrc2=s=32x32:d=140:r=10,noise=alls=30:allf=t";
    let h264 = format!("{H264} -qp 8 -bf 0 -g 20 -sc_threshold 0");
    // Each case has the frames that are lost, and the one that stands in for the middle one, 699. Where
    // a keyframe leads to no picture, reading starts 4 s earlier, at 659, and takes 16 more.
    // Only since version 5 does FFmpeg see that a damaged packet of H.264 is no keyframe.
    let before_damage = if cfg!(ffmpeg_5) { 679 } else { 675 };
    for (name, encoding, cases) in [
        ("a.mp4", &*h264, [(699..700, 698), (680..740, before_damage)]),
        ("a.mov", "-c:v mjpeg -q:v 1", [(699..700, 700), (680..740, 675)]),
    ] {
        let file = ffmpeg(folder.path(), &format!("{source} {encoding}"), name);
        let (full, mut bytes) = (FullDecode::of(&file), fs::read(&file).unwrap());
        let probe = "-v error -of csv=p=0 -show_entries packet=pos".split(' ');
        let places = output_of(Command::new("ffprobe").args(probe).arg(&file));
        let places = String::from_utf8(places).unwrap();
        let places: Vec<usize> = places.split_whitespace().map(|it| it.parse().unwrap()).collect();
        for (lost, shown) in cases {
            bytes[places[lost.start]..places[lost.end]].fill(0xff);
            fs::write(&file, &bytes).unwrap();
            let read =
                cost(|| full.assert_has(&load((&file).into(), 1).unwrap(), shown..shown + 1));
            assert!(read < bytes.len() as u64 / 2, "{name}: {read} of {}", bytes.len());
        }
    }
}

#[test]
fn a_recording_that_begins_between_keyframes_counts_from_its_first_picture() {
    let folder = tempdir().unwrap();
    for (name, encoding) in [
        ("a.ts", H264),
        ("open-gop.ts", &format!("{H264} -x264-params open-gop=1:b-adapt=0")),
        ("mpeg2.ts", "-c:v mpeg2video -bf 2 -q:v 2"),
    ] {
        let source = "-f lavfi -i testsrc2=s=32x32:d=140:r=10";
        let whole = ffmpeg(folder.path(), &format!("{source} {encoding} -g 50"), name);
        let file = write(folder.path(), name, &fs::read(whole).unwrap()[188 * 20..]);
        let full = FullDecode::of(&file);
        assert!((1300..1360).contains(&full.frame_count()), "{name}: {}", full.frame_count());
        full.assert_loader_agrees(40);
        full.assert_has(&load(segment(&file, 0.0, Some(0.4)), 4).unwrap(), 0..4);
    }
}

#[test]
fn joined_streams_whose_clock_starts_again_have_all_their_frames() {
    let folder = tempdir().unwrap();
    // Each part has its seconds, and the time at which it starts.
    for (ending, encoding, parts) in [
        ("ts", H264, [(130, 0.0), (130, 0.0)]),
        ("ts", H264, [(10, 0.0), (125, 0.05)]),
        ("ts", H264, [(10, 5000.0), (10, 0.0)]),
        ("ts", H264, [(3, 0.0), (3, 0.05)]),
        ("vob", "-c:v mpeg2video -q:v 2", [(60, 0.0), (125, 0.0)]),
    ] {
        let part = |(seconds, start): (usize, f64), filter| {
            let source = format!("-f lavfi -i testsrc2=s=32x32:d={seconds}:r=10,{filter}");
            let arguments = format!("{source} {encoding} -g 20 -output_ts_offset {start}");
            fs::read(ffmpeg(folder.path(), &arguments, &format!("part.{ending}"))).unwrap()
        };
        let name = format!("{}-{}.{ending}", parts[0].0, parts[1].0);
        let bytes = [part(parts[0], "null"), part(parts[1], "negate")].concat();
        let file = write(folder.path(), &name, bytes);
        let (full, joint) = (FullDecode::of(&file), parts[0].0);
        assert_eq!(full.frame_count(), 10 * (joint + parts[1].0), "{name}");
        full.assert_loader_agrees(16);
        let across = segment(&file, joint as f64 - 1.0, Some(joint as f64 + 1.0));
        full.assert_has(&load(across, 4).unwrap(), 10 * joint - 10..10 * joint + 10);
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
    for (ending, option) in [
        ("mp4", ""),
        ("mkv", ""),
        ("ts", ""),
        ("flv", ""),
        ("piped.mkv", "-seekable 0"),
        ("listed.mp4", "-movflags dash+global_sidx -frag_duration 2000000"),
        ("bare.mp4", "-movflags empty_moov -frag_duration 2000000"),
    ] {
        let long = ffmpeg(
            folder.path(),
            &format!("-stream_loop 359 -i short.mp4 -c copy {option}"),
            &format!("long.{ending}"),
        );
        let (frames, of_segment) =
            measure(&format!("20 s of {ending}"), segment(&long, 3600.0, Some(3620.0)));
        let (_, of_whole) = measure(&format!("all of {ending}"), (&long).into());
        assert!(frames == expected, "{ending}");
        // FFmpeg reads the start of each fragment that no index lists.
        let share = if ending == "bare.mp4" { 4 } else { 50 };
        assert!(of_segment.max(of_whole) < long.metadata().unwrap().len() / share, "{ending}");
        fs::remove_file(long).unwrap();
    }
}

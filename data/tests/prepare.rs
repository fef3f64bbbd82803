//! Tests the shards that `baton prepare` writes.
#![cfg(feature = "video")]

mod common;

use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::process::Command;

use baton_data::prepare::{Options, Preparation};
use baton_data::{Columns, Dataset, Loading, Source, Split};
use common::*;
use tempfile::tempdir;

fn preparation<'a>(dataset: &'a Dataset, folder: &Path, workers: usize) -> Preparation<'a> {
    let options =
        Options { short_side: 32, fps: 2.0, least_frames: 4, most_frames: 10, quantiser: 1 };
    Preparation { dataset, folder: folder.to_owned(), options, loading: Loading::Lax, workers }
}

#[test]
fn shards_hold_fewer_and_smaller_frames_that_other_tools_read() {
    let (folder, out) = (tempdir().unwrap(), tempdir().unwrap());
    // Frame `i` has a grey of `2i`.
    let ramp = |seconds| {
        format!("-f lavfi -i color=s=96x64:d={seconds}:r=10,format=gray,geq=2*N -c:v ffv1")
    };
    for (name, seconds) in
        [("a.mkv", 3.0), ("long.mkv", 10.0), ("short.mkv", 0.8), ("tiny.mkv", 0.2)]
    {
        ffmpeg(folder.path(), &ramp(seconds), name);
    }
    ffmpeg(folder.path(), "-f lavfi -i color=0x3080c0:s=15x21,format=rgb24 -frames 1", "small.png");
    let rows = "path,caption\na.mkv,a\na.mkv,b\nlong.mkv,c\ngone.mkv,d\nshort.mkv,e\ntiny.mkv,f\nsmall.png,g";
    write(folder.path(), "t.csv", rows);
    let files = open_manifest(folder.path(), "t.csv").unwrap();
    let totals = preparation(&files, out.path(), 2).write(|_, _| ()).unwrap();
    let shard = out.path().join("00000.tar");
    assert_eq!((totals.items, totals.videos, totals.frames), (5, 4, [140, 22]));
    assert_eq!((totals.skipped.len(), totals.bytes[1]), (1, shard.metadata().unwrap().len()));

    let shards = open_shards(out.path(), None).unwrap();
    let names = ["0.mp4=a+b", "1.mp4=c", "3.mp4=e", "4.mp4=f", "5.jpg=g"];
    assert_eq!(listing(&shards, out.path()), names.map(|name| format!("00000.tar/00000000{name}")));
    let frames = load_all(&shards, options(Split::Inference, 2, 32)).unwrap();
    let greys =
        frames[..4].iter().map(|clip| [clip[0], clip[clip.len() - 1]].map(|it| (it / 2.0).round()));
    assert_eq!(Vec::from_iter(greys), [[7.0, 22.0], [25.0, 75.0], [1.0, 5.0], [0.0, 1.0]]);
    for (plane, colour) in frames[4].chunks(32 * 32).zip([48.0, 128.0, 192.0]) {
        assert!(plane.iter().all(|value| (value - colour).abs() <= 3.0), "{}", plane[0]);
    }

    output_of(Command::new("tar").current_dir(out.path()).arg("-xf").arg(&shard));
    assert_eq!(fs::read_to_string(out.path().join("000000000.txt")).unwrap(), "a");
    let probe = "-v error -of csv=p=0 -show_entries stream=codec_name,width,height,duration,nb_frames 000000000.mp4";
    let stream = output_of(Command::new("ffprobe").current_dir(out.path()).args(probe.split(' ')));
    assert_eq!(String::from_utf8(stream).unwrap().trim(), "mjpeg,48,32,3.000000,6");
    FullDecode::of(&out.path().join("000000001.mp4")).assert_loader_agrees(3);
}

#[test]
fn a_second_start_writes_only_what_is_missing_and_the_same_bytes() {
    let (folder, out) = (tempdir().unwrap(), tempdir().unwrap());
    let clip = ffmpeg(folder.path(), "-f lavfi -i testsrc2=s=48x32:d=0.2", "a.mp4");
    (0..40).for_each(|copy| fs::hard_link(&clip, folder.path().join(copy.to_string())).unwrap());
    write(
        folder.path(),
        "t",
        (0..40).fold("path,caption".to_owned(), |rows, row| format!("{rows}\n{row},a")),
    );
    let files = open_manifest(folder.path(), "t").unwrap();
    let shards =
        || [0, 1, 2].map(|number| fs::read(out.path().join(format!("0000{number}.tar"))).unwrap());
    let (totals, whole) = (preparation(&files, out.path(), 2).write(|_, _| ()).unwrap(), shards());

    fs::write(out.path().join("00000.tar"), &whole[0][..5000]).unwrap();
    fs::remove_file(out.path().join("00002_stats.json")).unwrap();
    let converted = Cell::new(0);
    let count =
        |items, were_done: bool| converted.update(|all| all + usize::from(!were_done) * items);
    assert_eq!(preparation(&files, out.path(), 1).write(count).unwrap(), totals);
    assert!(converted.get() == 24 && shards() == whole);

    write(folder.path(), "t", "path,caption\n0,a\nt,b");
    let files = open_manifest(folder.path(), "t").unwrap();
    let strict =
        Preparation { loading: Loading::Strict, ..preparation(&files, &out.path().join("new"), 1) };
    let refusal = strict.write(|_, _| ()).unwrap_err().to_string();
    assert!(refusal.contains("/t: not a video") && refusal.contains("lax"), "{refusal}");
    assert_eq!(fs::read_dir(out.path().join("new")).unwrap().count(), 0);
}

#[test]
fn a_second_start_tries_the_skipped_items_again() {
    let (folder, out, fresh) = (tempdir().unwrap(), tempdir().unwrap(), tempdir().unwrap());
    let clip = ffmpeg(folder.path(), "-f lavfi -i testsrc2=s=48x32:d=0.2", "a.mp4");
    write(folder.path(), "t", "path,caption,start,end\na.mp4,a,0,0.1\nb.mp4,b,,\na.mp4,late,8,9");
    let mut columns = Columns::default();
    columns.segments = Some(true);
    let source = Source::Manifest { data_dir: folder.path().into(), manifest: "t".into() };
    let files = Dataset::open_with(&source, Split::Training, &columns).unwrap();
    let start = |out: &Path, loading| {
        let converted = Cell::new(0);
        let count =
            |items, were_done: bool| converted.update(|all| all + usize::from(!were_done) * items);
        let totals = Preparation { loading, ..preparation(&files, out, 2) }.write(count);
        totals.map(|totals| (totals, converted.get()))
    };
    let lax = || start(out.path(), Loading::Lax).unwrap();
    let (first, _) = lax();
    assert_eq!((first.items, &*first.skipped[0].1), (1, "no such file"));
    assert_eq!(lax(), (first, 0));

    write(folder.path(), "b.mp4", "");
    let (second, converted) = lax();
    assert_eq!((&*second.skipped[0].1, converted), ("the file is empty", 0));
    let refusal = start(out.path(), Loading::Strict).unwrap_err();
    assert_eq!(refusal, start(fresh.path(), Loading::Strict).unwrap_err());

    fs::copy(clip, folder.path().join("b.mp4")).unwrap();
    let (mended, _) = lax();
    assert_eq!((mended.items, mended.skipped.len(), lax().1), (2, 1, 0));
    start(fresh.path(), Loading::Lax).unwrap();
    let shard = |folder: &Path| fs::read(folder.join("00000.tar")).unwrap();
    assert!(shard(out.path()) == shard(fresh.path()));
}

#[test]
fn a_clip_lasts_as_long_as_its_pictures_whatever_rate_it_states() {
    let folder = tempdir().unwrap();
    // It states 1,000 frames a second, and has 70 in 4.001 seconds.
    let sparse = "-vf select=lt(n\\,50)+not(mod(n\\,200)) -vsync vfr";
    let source = "-f lavfi -i testsrc2=s=32x32:d=4.001:r=1000";
    for (name, encoding) in [
        ("a.webm", "-c:v libvpx -deadline realtime"),
        ("live.webm", "-c:v libvpx -deadline realtime -live 1"),
        ("longer-sound.mkv", "-f lavfi -i sine=d=9:r=8000 -c:v ffv1 -c:a pcm_u8"),
        ("a.mp4", "-c:v libx264 -bf 0"),
        ("a.avi", "-c:v mjpeg"),
    ] {
        let file = ffmpeg(folder.path(), &format!("{source} {encoding} {sparse}"), name);
        let (files, out) = (Dataset::of_paths(vec![file]).unwrap(), tempdir().unwrap());
        let totals = preparation(&files, out.path(), 1).write(|_, _| ()).unwrap();
        assert_eq!(totals.frames, [70, 8], "{name}");
        assert!((totals.seconds - 4.001).abs() < 0.002, "{name}: {}", totals.seconds);
    }
}

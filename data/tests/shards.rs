//! Tests WebDataset shards, which the `tar` program writes here.
#![cfg(feature = "video")]

mod common;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use baton_data::{Columns, Dataset, Source, Split};
use common::*;
use tempfile::tempdir;

/// Packs these members in their order. The `posix` format is the one that WebDataset's writer uses.
fn pack(folder: &Path, shard: &str, format: &str, members: &[(&str, &[u8])]) -> PathBuf {
    let (loose, shard) = (tempdir().unwrap(), write(folder, shard, ""));
    members.iter().for_each(|(name, contents)| _ = write(loose.path(), name, contents));
    let mut tar = Command::new("tar");
    tar.current_dir(loose.path()).arg(format!("--format={format}")).arg("-cf").arg(&shard);
    output_of(tar.args(members.iter().map(|(name, _)| name)));
    shard
}

#[test]
fn members_under_one_key_are_a_sample_in_every_tar_format() {
    let long = format!("{}/{}", "d".repeat(90), "k".repeat(90));
    let [long_image, long_text] = ["png", "txt"].map(|ending| format!("{long}.{ending}"));
    let members: [(&str, &[u8]); 16] = [
        ("0.jpg", b"x"),
        ("0.json", br#"{"caption": "not this", "exif": NaN}"#),
        ("0.txt", "\u{feff}a dog\r\n".as_bytes()),
        ("._1.mp4", b"x"),
        ("1.jpg", b"x"),
        ("1.json", br#"{"Title": "a cat"}"#),
        ("1.m4a", b"x"),
        ("1.mp4", b"x"),
        ("README", b"x"),
        ("./a.b/2.mask.png", b"x"),
        ("./a.b/2.JPG", b"x"),
        ("./a.b/2.json", br#"{"captions": ["one", "two"]}"#),
        ("./a.b/2.txt", b"one"),
        ("__meta__.json", b"{}"),
        (&long_image, b"x"),
        (&long_text, b"far"),
    ];
    for format in ["posix", "gnu", "ustar"] {
        let folder = tempdir().unwrap();
        pack(folder.path(), "s.tar", format, &members);
        let dataset = open_shards(folder.path(), None).unwrap();
        let last = format!("s.tar/{long}.png=far");
        let expected = ["s.tar/0.jpg=a dog", "s.tar/1.mp4=a cat", "s.tar/a.b/2.JPG=one+two", &last];
        assert_eq!(listing(&dataset, folder.path()), expected, "{format}");
        assert_eq!((dataset.dropped_rows(), dataset.most_captions()), (&[][..], 2));
    }
}

#[test]
fn a_sample_that_cannot_be_used_is_named_and_columns_choose_its_files() {
    let folder = tempdir().unwrap();
    let members: [(&str, &[u8]); 10] = [
        ("0.jpg", b"x"),
        ("0.txt", b" "),
        ("1.txt", b"alone"),
        ("2.jpg", b"x"),
        ("2.json", br#"{"meta": {"alt": "inner"}}"#),
        ("2.png", b"x"),
        ("3.jpg", b"x"),
        ("3.txt", b"caf\xe9"),
        ("4.jpg", b"x"),
        ("4.txt", b"whole"),
    ];
    pack(folder.path(), "0.tar", "posix", &members);
    let open = |columns: &Columns| {
        let (data_dir, shards) = (folder.path().to_owned(), Some("{0..1}.tar".to_owned()));
        Dataset::open_with(
            &Source::WebDataset { data_dir, shards, cache: None },
            Split::Training,
            columns,
        )
    };
    let mut columns = Columns::default();
    let dataset = open(&columns).unwrap();
    assert_eq!(listing(&dataset, folder.path()), ["0.tar/4.jpg=whole"]);
    let causes = [
        "1.tar: no such shard",
        "0.tar: sample 0: it has no caption",
        "0.tar: sample 1: it has no video or image",
        "0.tar: sample 2: it has both .jpg and .png",
        "0.tar: sample 3: in its .txt file, the text is not UTF-8",
    ];
    let found = dropped(&dataset, folder.path());
    assert!(
        found.len() == 5 && found.iter().zip(causes).all(|(it, cause)| it.starts_with(cause)),
        "{found:?}"
    );
    assert!(dataset.check_files_exist().unwrap_err().to_string().contains("and the 4 more"));

    (columns.path, columns.caption) = (Some("png".into()), Some("meta.alt".into()));
    assert_eq!(listing(&open(&columns).unwrap(), folder.path()), ["0.tar/2.png=inner"]);
}

#[test]
fn a_shard_that_is_cut_anywhere_says_so_and_keeps_only_whole_samples() {
    let (folder, image) = (tempdir().unwrap(), [7; 700]);
    pack(folder.path(), "a.tar", "posix", &[("a.jpg", b"x"), ("a.txt", b"kept")]);
    let members: [(&str, &[u8]); 4] =
        [("0.jpg", &image), ("0.txt", b"zero"), ("1.txt", b"one"), ("1.jpg", &image)];
    let shard = pack(folder.path(), "b.tar", "posix", &members);
    let whole = fs::read(&shard).unwrap();
    let end = whole.iter().rposition(|&byte| byte != 0).unwrap().next_multiple_of(512);
    let all = ["a.tar/a.jpg=kept", "b.tar/0.jpg=zero"];
    for length in (0..=end).step_by(128) {
        fs::write(&shard, &whole[..length]).unwrap();
        let dataset = open_shards(folder.path(), None).unwrap();
        let (items, faults) = (listing(&dataset, folder.path()), dropped(&dataset, folder.path()));
        assert!(items.len() <= 2 && items == all[..items.len()], "{length}: {items:?}");
        assert!(length < end || items.len() == 2);
        let cause = if length == 0 { "empty" } else { "cut short" };
        assert!(
            matches!(&faults[..], [it] if it.starts_with("b.tar: ") && it.contains(cause)),
            "{length}: {faults:?}"
        );
    }
    fs::write(&shard, b"\x1f\x8b\x08".repeat(300)).unwrap();
    assert!(
        dropped(&open_shards(folder.path(), None).unwrap(), folder.path())[0]
            .contains("decompress")
    );
}

#[test]
fn only_padding_may_follow_a_shards_end() {
    let (folder, image) = (tempdir().unwrap(), [7; 20_000]);
    let names = ["0.txt", "0.jpg", "1.txt", "1.jpg", "2.txt", "2.jpg"];
    let members = names.map(|name| (name, if name.ends_with("txt") { &b"a"[..] } else { &image }));
    let whole = fs::read(pack(folder.path(), "b.tar", "gnu", &members)).unwrap();
    pack(folder.path(), "a.tar", "gnu", &members[..2]);
    let padded = |bytes: &[u8], length: usize| [bytes, &vec![0; length - bytes.len()]].concat();
    for (bytes, samples, cause) in [
        (padded(&whole, 128 << 10), 3, None),
        (vec![0; 1024], 0, None),
        (whole.repeat(2), 3, Some("more data follows the archive's end at byte 66048")),
        (padded(&whole[..30_000], whole.len()), 1, Some("gives way to zeros at sample 1")),
        (padded(&whole[..30_000], 8 << 20), 1, Some("gives way to zeros at sample 1")),
        (vec![0; whole.len()], 0, Some("begins with zeros")),
    ] {
        write(folder.path(), "b.tar", bytes);
        let dataset = open_shards(folder.path(), None).unwrap();
        let faults = dropped(&dataset, folder.path());
        assert_eq!((dataset.len() - 1, faults.len()), (samples, cause.iter().len()), "{faults:?}");
        assert!(cause.is_none_or(|cause| faults[0].contains(cause)), "{faults:?}");
        assert_eq!(dataset.check_files_exist().is_ok(), cause.is_none());
    }
}

#[test]
fn prepared_shards_are_no_part_of_the_folder_around_them() {
    let folder = tempdir().unwrap();
    let list = |data_dir: &str| {
        open_shards(&folder.path().join(data_dir), None).map(|it| listing(&it, folder.path()))
    };
    write(folder.path(), "out/prepare.json", "{}");
    pack(folder.path(), "out/training/0.tar", "gnu", &[("0.jpg", b"x"), ("0.txt", b"copy")]);
    let refusal = list("").unwrap_err().to_string();
    assert!(refusal.contains("only prepared") && refusal.ends_with("out/training"), "{refusal}");
    pack(folder.path(), "outer/0.tar", "gnu", &[("0.jpg", b"x"), ("0.txt", b"own")]);
    assert_eq!(list("").unwrap(), ["outer/0.tar/0.jpg=own"]);
    for data_dir in ["out", "out/", "out/training"] {
        assert_eq!(list(data_dir).unwrap(), ["out/training/0.tar/0.jpg=copy"]);
    }
}

#[test]
fn a_members_length_counts_in_the_fingerprint_and_its_place_does_not() {
    let of = |format, image: &[u8]| {
        let folder = tempdir().unwrap();
        pack(folder.path(), "s.tar", format, &[("0.jpg", image), ("0.txt", b"a")]);
        open_shards(folder.path(), None).unwrap().fingerprint().to_string()
    };
    assert_eq!(of("gnu", b"x"), of("posix", b"x"));
    assert_ne!(of("gnu", b"x"), of("gnu", b"xx"));
}

#[test]
fn only_a_known_ending_makes_a_member_an_image() {
    let folder = tempdir().unwrap();
    let members = ["0.jpg", "0.mp4", "0.clip", "0.txt"].map(|name| (name, &b"x"[..]));
    pack(folder.path(), "s.tar", "gnu", &members);
    let source = Source::WebDataset { data_dir: folder.path().into(), shards: None, cache: None };
    for (ending, is_image) in [("jpg", true), ("mp4", false), ("clip", false)] {
        let mut columns = Columns::default();
        columns.path = Some(ending.into());
        let dataset = Dataset::open_with(&source, Split::Training, &columns).unwrap();
        assert_eq!(dataset.has_only_images(), is_image, "{ending}");
    }
}

#[test]
fn an_index_is_kept_until_its_shard_changes_and_may_be_lost_at_any_time() {
    let (folder, cache) = (tempdir().unwrap(), tempdir().unwrap());
    let open = || open_shards(folder.path(), Some(cache.path())).unwrap();
    let indexes = || fs::read_dir(cache.path()).unwrap().map(|entry| entry.unwrap().path());
    let shard = pack(folder.path(), "s.tar", "posix", &[("0.jpg", b"x"), ("0.txt", b"first")]);
    let (first, bytes) = (open(), fs::read(&shard).unwrap());

    // A shard of the same length and age is not looked at again.
    let time = shard.metadata().unwrap().modified().unwrap();
    let rewrite = |bytes: &[u8]| {
        fs::write(&shard, bytes).unwrap();
        fs::File::open(&shard).unwrap().set_modified(time).unwrap();
    };
    rewrite(&vec![0; bytes.len()]);
    assert_eq!(listing(&open(), folder.path()), ["s.tar/0.jpg=first"]);
    rewrite(&bytes);
    indexes().for_each(|index| fs::write(index, "{").unwrap());
    assert_eq!(listing(&first, folder.path()), ["s.tar/0.jpg=first"]);
    assert_eq!(open().fingerprint().to_string(), first.fingerprint().to_string());

    let before = open();
    pack(folder.path(), "s.tar", "posix", &[("0.jpg", b"x"), ("0.txt", b"second")]);
    assert_eq!(listing(&open(), folder.path()), ["s.tar/0.jpg=second"]);
    assert_ne!(open().fingerprint().to_string(), first.fingerprint().to_string());
    indexes().for_each(|index| fs::remove_file(index).unwrap());
    assert!(before.item(0).unwrap_err().to_string().contains("has changed"));
}

/// Writes a shard of small images, each with a caption of a web page's length.
fn generated_shard(path: &Path, samples: usize) {
    let scratch = tempdir().unwrap();
    let image = fs::read(ffmpeg(scratch.path(), "-f lavfi -i testsrc2=s=16x16 -frames 1", "a.jpg"));
    let (image, mut archive) = (image.unwrap(), tar::Builder::new(fs::File::create(path).unwrap()));
    for sample in 0..samples {
        let caption = format!(
            "Aerial view of a quiet harbour at sunset, with {sample} boats and a café. Slow motion"
        );
        for (ending, contents) in [("jpg", &image[..]), ("txt", caption.as_bytes())] {
            let mut header = tar::Header::new_ustar();
            header.set_size(contents.len() as u64);
            archive.append_data(&mut header, format!("{sample:09}.{ending}"), contents).unwrap();
        }
    }
}

fn assert_a_resume_reads_only_what_it_loads(dataset: Dataset) {
    let (items, loader) = (dataset.len(), loader(dataset, options(Split::Training, 1, 16)));
    let load = |first: usize| {
        let before = bytes_read();
        let samples = Vec::from_iter(loader.stream(0, first..first + 8, 1).map(Result::unwrap));
        (bytes_read() - before, samples)
    };
    let (_, (at_start, _), (at_end, samples)) = (load(8), load(0), load(items - 8));
    assert!(
        at_end < at_start + at_start / 10 && at_end < 8 * 4096,
        "{at_start} and {at_end} bytes"
    );
    assert_eq!(samples[..4], load(items - 12).1[4..]);
}

#[test]
fn a_resume_reads_nothing_that_it_has_passed() {
    let (folder, cache) = (tempdir().unwrap(), tempdir().unwrap());
    generated_shard(&folder.path().join("0.tar"), 2000);
    assert_a_resume_reads_only_what_it_loads(
        open_shards(folder.path(), Some(cache.path())).unwrap(),
    );
}

/// Prints the times. The shards are hard links to one file, and each gets an index of its own.
#[test]
#[ignore = "writes 2 GB"]
fn full_size_ten_thousand_shards_open_in_little_memory() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let [first, cache] = ["shards/00000.tar", "cache"].map(|name| folder.path().join(name));
    generated_shard(&write(folder.path(), "shards/00000.tar", ""), 1000);
    for number in 1..10_000 {
        fs::hard_link(&first, first.with_file_name(format!("{number:05}.tar"))).unwrap();
    }
    for time in ["first", "second"] {
        let start = Instant::now();
        let dataset = open_shards(first.parent().unwrap(), Some(&cache)).unwrap();
        dataset.fingerprint();
        println!("the {time} opening: {:.2} s", start.elapsed().as_secs_f64());
        assert_eq!(dataset.len(), 10_000_000);
        assert_a_resume_reads_only_what_it_loads(dataset);
    }
    println!("with an epoch's order: {} MiB", peak_bytes() >> 20);
    assert!(peak_bytes() < 1 << 30);
}

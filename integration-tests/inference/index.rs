//! Tests `index` and `search`.

use super::*;

#[test]
fn an_index_follows_its_folder_and_a_search_gives_the_cosines() {
    let scratch = Scratch::new();
    lay_out(&scratch, 6);
    let [text, video] = embed(&scratch, GOLDEN);
    let cosines = video.mv(&text.get(0));
    let counts = || {
        let summary = scratch.json(INDEX);
        let counts = ["embedded", "unchanged", "removed"].map(|key| summary[key].as_u64().unwrap());
        (counts, summary["skipped"].as_array().unwrap().len())
    };
    // Each entry is a file's name, with the item that it shows.
    let assert_finds = |files: &[(&str, i64)]| {
        let mut files: Vec<_> =
            files.iter().map(|&(name, item)| (name, cosines.double_value(&[item]))).collect();
        files.sort_by(|a, b| b.1.total_cmp(&a.1));
        let found = scratch.json(&format!("search index {} --top 9", caption(0)));
        assert_eq!(found["results"].as_array().unwrap().len(), files.len());
        for (result, (name, cosine)) in found["results"].as_array().unwrap().iter().zip(files) {
            assert!(result["path"].as_str().unwrap().ends_with(name), "{result} is not {name}");
            assert!((result["score"].as_f64().unwrap() - cosine).abs() < 1e-5, "{result}");
        }
    };
    let rename = |from: &str, to: &[u8]| {
        let to = scratch.path("").join(std::ffi::OsStr::from_bytes(to));
        fs::rename(scratch.path(from), to).unwrap();
    };
    rename("clips/4.mp4", b"4.mp4");
    rename("clips/5.mp4", b"5.mp4");
    assert_eq!(counts(), ([4, 0, 0], 0));
    assert_finds(&[("0.mp4", 0), ("1.mp4", 1), ("2.mp4", 2), ("3.mp4", 3)]);
    assert_eq!(counts(), ([0, 4, 0], 0));

    scratch.link("clips/deep/loop", &scratch.path("clips"));
    scratch.link("clips/dangling.mp4", &scratch.path("nothing"));
    for name in ["clips/broken.mp4", "clips/._0.mp4", "clips/notes.txt"] {
        scratch.write(name, "no video");
    }
    rename("4.mp4", b"clips/deep/a \"b\"\n\xff%d.MP4");
    rename("5.mp4", b"clips/1.mp4");
    fs::remove_file(scratch.path("clips/2.mp4")).unwrap();
    assert_eq!(counts(), ([2, 2, 1], 2));
    assert_finds(&[("0.mp4", 0), ("1.mp4", 5), ("3.mp4", 3), ("a \"b\"\n\u{fffd}%d.MP4", 4)]);
    assert_eq!(counts(), ([0, 4, 0], 2));
    assert_eq!(scratch.run("search index a dog").stdout.lines().count(), 4);
    assert_eq!(scratch.run("search index a dog --top 2").stdout.lines().count(), 2);

    let fewer_frames = format!("{INDEX} --set data_loader.inference.video_params.num_frames=2");
    scratch.fails(&fewer_frames, 2, &["`num_frames` 4, not 2"]);
    scratch.fails(&INDEX.replace("clips", "clips/deep"), 2, &["is the index of"]);
    scratch.write("index/videos.safetensors", "cut");
    scratch.fails("search index a dog", 2, &["videos.safetensors is damaged"]);
    scratch.write("index/index.json", r#"{"format_version": 3}"#);
    scratch.fails("search index a dog", 2, &["newer Baton"]);
}

#[test]
fn an_index_keeps_the_rows_of_a_disk_that_is_away() {
    let scratch = Scratch::new();
    lay_out(&scratch, 2);
    fs::create_dir(scratch.path("disk")).unwrap();
    fs::rename(scratch.path("clips/1.mp4"), scratch.path("disk/1.mp4")).unwrap();
    scratch.link("clips/more", &scratch.path("disk"));
    let counts = || {
        let summary = scratch.json(INDEX);
        ["items", "embedded", "removed"].map(|key| summary[key].as_u64().unwrap())
    };
    assert_eq!(counts(), [2, 2, 0]);
    fs::rename(scratch.path("disk"), scratch.path("away")).unwrap();
    assert_eq!(counts(), [2, 0, 0]);
    fs::remove_file(scratch.path("clips/more")).unwrap();
    assert_eq!(counts(), [1, 0, 1]);
}

#[test]
fn damage_to_any_file_of_an_index_is_refused_and_index_repairs_it() {
    let scratch = Scratch::new();
    lay_out(&scratch, 3);
    scratch.json(INDEX);
    let search = format!("search index {}", caption(0));
    let found = scratch.json(&search);
    let replacing = |old: &'static str, new: &'static str| {
        move |bytes: &mut Vec<u8>| *bytes = str::from_utf8(bytes).unwrap().replace(old, new).into()
    };
    let zeroed = |bytes: &mut Vec<u8>| bytes.iter_mut().rev().take(999).for_each(|byte| *byte = 0);
    // The values come after the header and three stamps.
    let with_nan = |bytes: &mut Vec<u8>| {
        let values = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize + 72;
        bytes[values..][..4].copy_from_slice(&f32::NAN.to_le_bytes());
    };
    type Harm<'a> = &'a dyn Fn(&mut Vec<u8>);
    let cases: [(&str, Harm, u8); 6] = [
        ("videos.safetensors", &with_nan, 3),
        ("text.safetensors", &zeroed, 0),
        ("tokenizer.json", &replacing("[UNK]", "[LOST]"), 0),
        ("index.json", &replacing("\"layers\": ", "\"layers\": 99999999999"), 0),
        ("index.json", &|bytes| bytes.truncate(50), 0),
        ("index.json", &Vec::clear, 0),
    ];
    for (name, harm, embedded) in cases {
        let file = format!("index/{name}");
        let mut bytes = scratch.read(&file);
        harm(&mut bytes);
        scratch.write(&file, bytes);
        scratch.fails(&search, 2, &[&format!("{name} is damaged"), "`baton index` again"]);
        assert_eq!(scratch.json(INDEX)["embedded"], embedded, "{name}");
        assert_eq!(scratch.json(&search), found, "{name}");
    }
    for name in ["index.json", "tokenizer.json"] {
        scratch.write(&format!("{name}-folder/{name}"), "{}");
        scratch.fails(&format!("{INDEX}/../{name}-folder"), 2, &["is not an index"]);
    }
}

#[test]
fn index_takes_every_form_that_can_be_decoded_and_counts_the_rest() {
    let scratch = Scratch::new();
    lay_out(&scratch, 1);
    let forms = "clips/a.dv clips/a.mxf clips/a.vob -frames:v 1 -f mjpeg clips/a.jfif \
        -frames:v 1 -cpu-used 8 -s 64x64 clips/a.avif";
    let mut ffmpeg = Command::new("ffmpeg");
    ffmpeg.args("-v error -f lavfi -i testsrc2=s=720x576:d=0.1".split(' '));
    ffmpeg.args(forms.split(' ')).current_dir(scratch.path(""));
    assert!(ffmpeg.status().unwrap().success());
    for name in ["a.txt", "b.TXT", "README"] {
        scratch.write(&format!("clips/{name}"), "words");
    }
    scratch.write("clips/a.jxl", b"\xff\x0a");
    let summary = scratch.json(INDEX);
    assert_eq!(summary["items"], json!(6));
    assert_eq!(summary["passed_over"], json!({"": 1, ".txt": 2}));
    assert!(summary["skipped"][0]["reason"].as_str().unwrap().contains("JPEG XL"), "{summary}");
    assert!(scratch.run(INDEX).stdout.contains("3 of other kinds passed over (2 .txt, 1 without"));
}

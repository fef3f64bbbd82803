//! Tests the forms in which people have their data: other column names, times, folders and COCO.

mod common;

use std::path::Path;

use baton_data::{Columns, Dataset, Result, Source, Split};
use common::{dropped, listing, write};
use tempfile::tempdir;

/// Lists the items of a source among these files, and then what was left out.
fn read(
    files: &[(&str, &str)],
    source: fn(&Path) -> Source,
    change: fn(&mut Columns),
) -> Result<Vec<String>> {
    let (folder, mut columns) = (tempdir().unwrap(), Columns::default());
    files.iter().for_each(|(name, contents)| _ = write(folder.path(), name, contents));
    change(&mut columns);
    let dataset = Dataset::open_with(&source(folder.path()), Split::Training, &columns)?;
    let mut lines = [listing(&dataset, folder.path()), dropped(&dataset, folder.path())].concat();
    lines.extend(dataset.unused_times().map(|_| "unused times".to_owned()));
    Ok(lines)
}

fn table(text: &str, change: fn(&mut Columns)) -> Result<Vec<String>> {
    read(
        &[("t", text)],
        |folder| Source::Manifest { data_dir: folder.into(), manifest: "t".into() },
        change,
    )
}

#[test]
fn usual_column_names_are_recognised_and_the_plainest_wins() {
    for text in [
        "filepath\ttitle\na\tb",
        "file_name,text\na,b",
        "Video;Text\na;b",
        "title,video,caption,path\nx,x,b,a",
        r#"{"image": "a", "title": "x", "text": "b"}"#,
    ] {
        assert_eq!(table(text, |_| ()).unwrap(), ["a=b"], "{text}");
    }
    let rows = "{\"path\":\"a\",\"caption\":\"b\"}\n{\"path\":\"c\",\"title\":\"x\"}";
    assert_eq!(table(rows, |_| ()).unwrap(), ["a=b", "t, line 2: `caption` is empty"]);
    let named: fn(&mut Columns) =
        |it| (it.path, it.caption) = (Some("Datei".into()), Some("alt text".into()));
    assert_eq!(table("path,caption,datei,Alt_Text\nx,x,a,b", named).unwrap(), ["a=b"]);
    assert!(
        table("path,caption\na,b", named).unwrap_err().to_string().contains("`Datei`, `alt text`")
    );
}

#[test]
fn times_cut_segments_only_when_asked_and_are_never_ignored_in_silence() {
    let text = "path,caption,Start Time,End Time\na,x,0,1.5\na,y,0:01.5,1:00:00\na,z,,0:00:01.500\na,rest,7,\na,all,,\na,none,2,2";
    let cut = [
        "a from 0 s to 1.5 s=x+z",
        "a from 1.5 s to 3600 s=y",
        "a from 7 s=rest",
        "a=all",
        "t, line 7: the segment from 2 s to 2 s does not end after its start",
    ];
    let on: fn(&mut Columns) = |it| it.segments = Some(true);
    assert_eq!(table(text, on).unwrap(), cut);
    assert_eq!(table(text, |_| ()).unwrap(), ["a=x+y+z+rest+all+none", "unused times"]);
    assert_eq!(table(text, |it| it.segments = Some(false)).unwrap().len(), 1);
    let unused = r#"{"path": "a", "caption": "b", "start": [1], "start": {}}"#;
    assert_eq!(table(unused, |_| ()).unwrap(), ["a=b"]);
    for (text, cause) in [
        ("path,caption,start,end\na,b,noon,1", "line 2: `start` is \"noon\"; write seconds"),
        ("path,caption,start,duration\na,b,0,1", "`segments` needs the column `end`"),
        ("path,caption,start,end\na,b,2,1", "nothing in it can be used"),
    ] {
        let message = table(text, on).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_caption_is_found_beside_its_file_or_in_its_folders_name() {
    let files = [
        ("a.v2.mp4", ""),
        ("a.v2.TXT", "\u{feff}first\r\n"),
        ("big_dog/b.JPG", ""),
        ("big_dog/b.JPG.txt", "second"),
        ("cat/c.webm", ""),
        ("cat/c.info.json", r#"{"description": "x", "title": "third"}"#),
        ("cat/d.png", ""),
        ("cat/e.png", ""),
        ("cat/e.json", "[1"),
        ("cat/notes.txt", "x"),
        (".trash/f.png", ""),
    ];
    let beside = read(&files, |folder| Source::Folder(folder.into()), |_| ()).unwrap();
    assert_eq!(beside[..3], ["a.v2.mp4=first", "big_dog/b.JPG=second", "cat/c.webm=third"]);
    assert!(beside[3].starts_with("cat/d.png: it has no caption") && beside.len() == 5);
    assert!(beside[4].starts_with("cat/e.png: its .json file is not one object"));
    let named = read(
        &files,
        |folder| Source::Folder(folder.into()),
        |it| it.caption = Some("description".into()),
    );
    assert_eq!(named.unwrap()[0], "cat/c.webm=x");

    let classes = read(&files[..5], |folder| Source::ClassFolders(folder.into()), |_| ()).unwrap();
    assert_eq!(
        classes,
        ["big_dog/b.JPG=big dog", "cat/c.webm=cat", "a.v2.mp4: it is in no class's folder"]
    );
    let images = read(&files[..5], |folder| Source::ImageDirectory(folder.into()), |_| ()).unwrap();
    assert_eq!(images, ["big_dog/b.JPG=placeholder"]);
}

#[test]
fn a_videos_thumbnail_is_no_item() {
    let files = [
        ("a/dog.mp4", ""),
        ("a/dog.mp4.jpg", ""),
        ("a/dog.webp", ""),
        ("a/dog.info.json", r#"{"title": "runs"}"#),
        ("b/dog.jpg", ""),
        ("b/dog.txt", "sits"),
    ];
    let list = |source| read(&files, source, |_| ()).unwrap();
    assert_eq!(list(|it| Source::Folder(it.into())), ["a/dog.mp4=runs", "b/dog.jpg=sits"]);
    assert_eq!(list(|it| Source::ClassFolders(it.into())), ["a/dog.mp4=a", "b/dog.jpg=b"]);
    assert_eq!(list(|it| Source::ImageDirectory(it.into())).len(), 3);
}

#[test]
fn cocos_captions_join_their_images() {
    let json = r#"{"info": {}, "images": [{"id": 9, "file_name": "b.jpg"}, {"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "c.jpg"}],
        "annotations": [{"image_id": 1, "caption": "x \n"}, {"image_id": "9", "caption": "y"}, {"image_id": 1, "caption": "z"}, {"image_id": 5, "caption": "w"}]}"#;
    let coco = |folder: &Path| Source::Coco {
        data_dir: folder.into(),
        annotations: "captions_val2017.json".into(),
    };
    let expected = [
        "val2017/b.jpg=y",
        "val2017/a.jpg=x+z",
        "captions_val2017.json: a caption is of image 5, which `images` lacks",
        "captions_val2017.json: c.jpg has no caption",
    ];
    assert_eq!(
        read(&[("captions_val2017.json", json), ("val2017/a.jpg", "")], coco, |_| ()).unwrap(),
        expected
    );
    let refusal = read(&[("captions_val2017.json", "[]")], coco, |_| ()).unwrap_err().to_string();
    assert!(refusal.contains("expected COCO's captions"), "{refusal}");
}

#[test]
fn conceptual_captions_names_a_file_by_the_crc_of_its_url() {
    let table =
        ("Train_GCC-training-success-020321-VALIDIMG.csv", ",caption,thumbnailUrl\n0,a,123456789");
    let source = |folder: &Path| Source::ConceptualCaptions {
        data_dir: folder.into(),
        metadata_dir: folder.into(),
    };
    // That is the standard check value of CRC-32.
    assert_eq!(
        read(&[table], source, |_| ()).unwrap(),
        [format!("training/{}=a", 0xcbf4_3926_u32)]
    );
}

#[test]
fn held_out_items_and_the_others_make_up_the_set() {
    let folder = tempdir().unwrap();
    write(
        folder.path(),
        "t",
        (0..9).fold("path,caption".to_owned(), |rows, row| format!("{rows}\n{row},a")),
    );
    let whole = common::open_manifest(folder.path(), "t").unwrap();
    let part = |split| listing(&whole.clone().hold_out(3, split).unwrap(), folder.path());
    let mut both = [part(Split::Training), part(Split::Inference)].concat();
    both.sort();
    assert_eq!((part(Split::Inference).len(), both), (3, listing(&whole, folder.path())));
    assert!(whole.hold_out(9, Split::Training).is_err());
}

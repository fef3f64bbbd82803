//! Tests the layouts, and the forms in which people save tables.

mod common;

use std::path::Path;

use baton_data::{Dataset, Result, Source, Split};
use common::{listing, open_manifest, write};
use tempfile::tempdir;

fn read_manifest(contents: impl AsRef<[u8]>) -> Result<(Vec<String>, usize)> {
    let folder = tempdir().unwrap();
    write(folder.path(), "table", contents);
    let dataset = open_manifest(folder.path(), "table")?;
    Ok((listing(&dataset, folder.path()), dataset.dropped_rows().len()))
}

#[test]
fn every_form_of_a_manifest_gives_the_same_items() {
    for form in [
        "path,caption\n07,\"é, b\"\n02,c\n07,d\n",
        "\u{feff}path,caption\r\n07,\"é, b\"\r\n02,c\r\n./07,d",
        "path,caption\r07,\"é, b\"\r02,c\r07,d\r",
        "sep=;\npath;caption\n07;é, b\n02;c\n07;d\n",
        "path\tcaption\t\n07\té, b\t\n02\tc\t\n07\td\t\n",
        "n, Caption ,\"PATH\"\n1,\"é, b\",07\n2, c , 02\n3,d,07\n",
        "My \"clips, 2024\n\npath,caption\n\n07,\"é, b\"\n,\n02,c\npath,caption\n07,d\n\n",
        "path,note,caption\n07,\"two\n\"\"lines\"\"\",\"é, b\"\n02,,c\n07,,d\n",
        "\u{feff}{\"path\":\"07\",\"caption\":\"\\u00e9, b\"}\r\n\r\n\
         {\"Caption\":\"c\",\"path\":\"02\",\"n\":[1]}\n{\"path\":\"07\",\"caption\":\"d\"}",
    ] {
        assert_eq!(read_manifest(form), Ok((vec!["07=é, b+d".into(), "02=c".into()], 0)), "{form}");
    }
}

#[test]
fn incomplete_rows_are_dropped_and_counted() {
    for form in [
        "path,caption\na,\n,b\nc,\"d\ne\"\n",
        "{\"path\":\"a\",\"caption\":null}\n{\"caption\":\"b\"}\n{\"path\":\"c\",\"caption\":\"d\\ne\"}",
    ] {
        assert_eq!(read_manifest(form), Ok((vec!["c=d\ne".into()], 2)), "{form}");
    }
}

#[test]
fn a_table_that_cannot_be_trusted_names_the_cause() {
    let cases: [(&[u8], &str); 12] = [
        (b"", "the file is empty"),
        (b"path,caption\n", "no row has all of `path`, `caption`"),
        (b"clip,words\na,b\n", "no header with the columns `path`, `caption`"),
        (b"path,caption,Caption\na,b,c\n", "two columns are named `caption`"),
        (b"title\r\npath,caption\r\n\r\na,b, c\r\n", "line 4: the row has more cells"),
        (b"path\tcaption\na\t\"b\nc\td\n", "line 2: a cell starts with a quote"),
        (b"path,caption\na,\"b\nc,\"d\" e\n", "line 2: a cell starts with a quote"),
        (b"path,caption\na,b\nc,caf\xe9\n", "line 3: the text is not UTF-8"),
        (b"p\0a\0t\0h\0,\0c\0a\0p\0t\0i\0o\0n\0\n\0", "not UTF-8"),
        (b"[[\"a\",\"b\"]]", "looks like a JSON list"),
        (b"{\"path\":\"a\",\"caption\":\"b\"}\n{\"path\":", "line 2: invalid JSON"),
        (b"{\"path\":\"a\",\"caption\":[\"b\"]}", "line 1: `caption` is not a string"),
    ];
    for (contents, cause) in cases {
        let message = read_manifest(contents).unwrap_err().to_string();
        assert!(message.contains("/table") && message.contains(cause), "{cause}: {message}");
    }
}

fn webvid(folder: &Path, split: Split) -> Result<Dataset> {
    let (data_dir, metadata_dir) = (folder.to_owned(), folder.to_owned());
    Dataset::open(&Source::WebVid { data_dir, metadata_dir, cut: "2M".into() }, split)
}

#[test]
fn webvid_is_read_by_column_name_under_either_file_name() {
    let table = format!(
        "videoid,name,page_idx,page_dir\n012,{},,000001_000050\n13,,1,000001_000050\n",
        "é".repeat(400)
    );
    for (name, split) in [
        ("training", Split::Training),
        ("train", Split::Training),
        ("inference", Split::Inference),
        ("val", Split::Inference),
    ] {
        let folder = tempdir().unwrap();
        let missing = webvid(folder.path(), split).unwrap_err().to_string();
        assert!(missing.contains(&format!("results_2M_{name}.csv")), "{missing}");

        write(folder.path(), &format!("metadata/results_2M_{name}.csv"), &table);
        let dataset = webvid(folder.path(), split).unwrap();
        let item = format!("videos/000001_000050/012.mp4={}", "é".repeat(350));
        assert_eq!(listing(&dataset, folder.path()), [item]);
        assert_eq!(dataset.dropped_rows().len(), 1);
    }
}

#[test]
fn a_webvid_id_that_a_spreadsheet_has_rewritten_is_refused() {
    let folder = tempdir().unwrap();
    let table = "videoid;page_dir;name\n1;p;a\n1.05E+09;p;b\n";
    write(folder.path(), "metadata/results_2M_train.csv", table);
    let message = webvid(folder.path(), Split::Training).unwrap_err().to_string();
    assert!(message.contains("line 3: `videoid` is \"1.05E+09\""), "{message}");
}

#[test]
fn subsets_are_seeded_and_keep_their_order_and_captions() {
    let folder = tempdir().unwrap();
    let rows: String = (1000..2200).map(|id| format!("{id},p,{id}\n")).collect();
    for name in ["metadata/results_2M_train.csv", "metadata/results_2M_val.csv"] {
        write(folder.path(), name, format!("videoid,page_dir,name\n{rows}"));
    }
    let open = |split| webvid(folder.path(), split).unwrap();
    assert_eq!((open(Split::Training).len(), open(Split::Inference).len()), (1200, 1000));

    let subset =
        |share, seed| listing(&open(Split::Training).subsample(share, seed), folder.path());
    assert_eq!([0.25, 4.0, 0.0].map(|share| subset(share, 0).len()), [300, 1200, 1]);
    let (quarter, all) = (subset(0.25, 1), subset(1.0, 1));
    assert!(quarter.is_sorted() && quarter.iter().all(|item| all.contains(item)));
    assert_eq!(quarter, subset(0.25, 1));
    assert_ne!(quarter, subset(0.25, 2));
}

#[test]
fn msrvtt_cuts_choose_their_videos_and_captions() {
    let folder = tempdir().unwrap();
    let folder = folder.path();
    let annotations = [(2, "a"), (10, "b"), (2, "c"), (3, "d"), (3, "e")]
        .map(|(id, caption)| format!(r#"{{"image_id":"video{id}","caption":"{caption}","id":0}}"#));
    let document = format!(r#"{{"annotations":[{}]}}"#, annotations.join(","));
    write(folder, "annotation/MSR_VTT.json", document);
    let list = |name: &str, contents: &[u8]| {
        write(&folder.join("high-quality/structured-symlinks"), name, contents);
    };
    let open = |cut: &str, split| {
        let (data_dir, metadata_dir) = (folder.to_owned(), folder.to_owned());
        Dataset::open(&Source::MsrVtt { data_dir, metadata_dir, cut: cut.into() }, split)
    };
    let items = |cut, split| listing(&open(cut, split).unwrap(), &folder.join("videos/all"));

    for (cut, training, test, test_item) in [
        ("jsfusion", "train_list_jsfusion.txt", "val_list_jsfusion.txt", "video3.mp4=e"),
        ("miech", "train_list_miech.txt", "test_list_miech.txt", "video3.mp4=d+e"),
        ("full-val", "train_list_full.txt", "val_list_full.txt", "video3.mp4=d+e"),
        ("full-test", "train_list_full.txt", "test_list_full.txt", "video3.mp4=d+e"),
        ("val", "train_list.txt", "val_list.txt", "video3.mp4=d+e"),
        ("public_server_val", "train_list.txt", "public_server_val.txt", "video3.mp4=d+e"),
        ("public_server_test", "train_list.txt", "public_server_test.txt", "video3.mp4=d+e"),
    ] {
        assert!(open(cut, Split::Inference).unwrap_err().to_string().contains(test));
        list(training, b"\xef\xbb\xbfvideo2\r\nvideo10\r\n\r\nvideo99\r\n");
        list(test, b"video3");
        // These bytes are Python's `pickle.dumps({"video3": 1}, protocol=3)`.
        list("jsfusion_val_caption_idx.pkl", b"\x80\x03}q\0X\x06\0\0\0video3q\x01K\x01s.");
        assert_eq!(items(cut, Split::Training), ["video10.mp4=b", "video2.mp4=a+c"]);
        assert_eq!(open(cut, Split::Training).unwrap().dropped_rows().len(), 1);
        assert_eq!(items(cut, Split::Inference), [test_item]);
    }

    let refusal = |cut| open(cut, Split::Inference).unwrap_err().to_string();
    list("jsfusion_val_caption_idx.pkl", b"\x80\x03}q\0X\x06\0\0\0video3q\x01K\x02s.");
    assert!(refusal("jsfusion").contains("chooses caption 2 of video3, which has only 2"));
    assert!(refusal("1k").contains("no `cut` named `1k`; use one of jsfusion, miech"));
}

#[test]
fn missing_files_are_counted_and_the_first_are_named() {
    let folder = tempdir().unwrap();
    write(folder.path(), "table", "path,caption\na,x\nb,x\nc,x\nd,x\ne,x\nf,x\n");
    write(folder.path(), "b", "");
    let dataset = open_manifest(folder.path(), "table").unwrap();
    let message = dataset.check_files_exist().unwrap_err().to_string();
    assert_eq!(
        message.replace(folder.path().to_str().unwrap(), ""),
        "5 of the dataset's 6 files cannot be found: /a, /c, /d and 2 more; check `data_dir`, or \
         set `loading: \"lax\"` to skip them"
    );
    for name in ["a", "c", "d", "e", "f"] {
        write(folder.path(), name, "");
    }
    assert_eq!(dataset.check_files_exist(), Ok(()));
}

#[test]
fn msrvtt_is_read_from_its_widespread_tables() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    let sentences = [(7020, "w"), (1, "a"), (1, "b"), (6600, "v"), (7020, "x")]
        .map(|(id, caption)| format!(r#"{{"video_id": "video{id}", "caption": "{caption}"}}"#));
    write(root, "MSRVTT_data.json", format!(r#"{{"sentences": [{}]}}"#, sentences.join(",")));
    write(root, "MSRVTT_train.9k.csv", "video_id\r\nvideo1\r\nvideo6600\r\n");
    let test = "key,vid_key,video_id,sentence\nret0,msr7020,video7020,\"one, two\"\n";
    write(root, "MSRVTT_JSFUSION_test.csv", test);
    let open = |cut: &str, split| {
        let (data_dir, metadata_dir) = (root.to_owned(), root.to_owned());
        Dataset::open(&Source::MsrVtt { data_dir, metadata_dir, cut: cut.to_owned() }, split)
    };
    for (cut, split, expected) in [
        ("jsfusion", Split::Training, "video1.mp4 a b; video6600.mp4 v"),
        ("jsfusion", Split::Inference, "video7020.mp4 one, two"),
        ("full-val", Split::Training, "video1.mp4 a b"),
        ("full-val", Split::Inference, "video6600.mp4 v"),
        ("full-test", Split::Inference, "video7020.mp4 w x"),
    ] {
        let dataset = open(cut, split).unwrap();
        let describe = |item| {
            let item = dataset.item(item).unwrap();
            let captions = item.captions.join(" ");
            format!("{} {captions}", item.location.unwrap().file.file_name().unwrap().display())
        };
        assert_eq!(Vec::from_iter((0..dataset.len()).map(describe)).join("; "), expected);
    }
    assert!(open("miech", Split::Inference).unwrap_err().to_string().contains("needs the lists"));
    write(root, "video7020.mp4", "");
    let path =
        open("jsfusion", Split::Inference).unwrap().item(0).unwrap().location.map(|it| it.file);
    assert_eq!(path, Some(root.join("video7020.mp4")));
}

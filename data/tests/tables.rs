//! Tests the encodings, quotes, limits and sizes of tables. `datasets.rs` has their everyday forms.

mod common;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::time::Instant;

use baton_data::{Dataset, Result, Source, Split};
use common::{listing, open_manifest, peak_bytes, write};
use tempfile::tempdir;

/// Reads a table, and lists each item as `relative path=caption+caption`.
fn read(contents: impl AsRef<[u8]>) -> Result<Vec<String>> {
    let folder = tempdir().unwrap();
    write(folder.path(), "table", contents);
    for name in ["odd\\name", "\u{e9}", "o\u{308}"] {
        write(folder.path(), name, "");
    }
    Ok(listing(&open_manifest(folder.path(), "table")?, folder.path()))
}

#[test]
fn utf16_with_a_byte_order_mark_is_read() {
    for text in ["path\tcaption\r\na\té 🐕\r\n", "{\"path\":\"a\",\"caption\":\"é 🐕\"}\r\n"]
    {
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            let bytes: Vec<_> = format!("\u{feff}{text}").encode_utf16().flat_map(order).collect();
            assert_eq!(read(bytes).unwrap(), ["a=é 🐕"]);
        }
    }
}

#[test]
fn quotes_that_are_part_of_a_caption_stay_in_it() {
    for (cell, caption) in [
        (r#""Wow" she said"#, r#""Wow" she said"#),
        (r#""""Wow"" she said""#, r#""Wow" she said"#),
        (r#"a 12" record"#, r#"a 12" record"#),
        (r#""padded"  "#, "padded"),
    ] {
        for table in [format!("path\tcaption\n\"a\"\t{cell}"), format!("caption,path\n{cell},a\n")]
        {
            assert_eq!(read(&table).unwrap(), [format!("a={caption}")], "{table}");
        }
    }
}

#[test]
fn spellings_of_a_path_are_one_item() {
    let table = "path,caption\nx/y,a\n.\\x\\y,b\nx//y,c\nx/./y,d\nodd\\name,e\n";
    assert_eq!(read(table).unwrap(), ["x/y=a+b+c+d", "odd\\name=e"]);
    let table = "path,caption\ne\u{301},a\n\u{e9},b\n\u{f6},c\n";
    assert_eq!(read(table).unwrap(), ["\u{e9}=a+b", "o\u{308}=c"]);
}

#[test]
fn a_dropped_row_is_known_by_the_line_where_it_begins() {
    let csv = "Title\n\npath,caption\na,\"two\nlines\"\n\nb, \n,\n,\"c\nd\"\ne";
    let json = "{\"path\":\"a\",\"caption\":\"b\"}\n\n\n\n\n\n{\"path\":1}\n\n{}\n\n{\"path\":1}";
    for table in [csv, &csv.replace('\n', "\r\n"), &csv.replace('\n', "\r"), json] {
        let folder = tempdir().unwrap();
        let path = write(folder.path(), "table", table);
        let dataset = open_manifest(folder.path(), "table").unwrap();
        let expected = [(7, "caption"), (9, "path"), (11, "caption")]
            .map(|(line, column)| format!("{}, line {line}: `{column}` is empty", path.display()));
        let dropped: Vec<_> = dataset.dropped_rows().iter().map(ToString::to_string).collect();
        assert_eq!(dropped, expected, "{table:?}");
    }
}

#[test]
fn what_is_ambiguous_or_past_a_limit_is_refused_with_its_line() {
    let (long_cell, long_row) = ("x".repeat((64 << 10) + 1), "x".repeat(1 << 20));
    let runaway = "b,c\n".repeat(1 << 20);
    for (table, cause) in [
        ("path,caption\na,b\nc,\"cut of".to_owned(), "line 3: a cell starts with a quote"),
        ("caption,path,n\n\"b,a,\"1\"\n".to_owned(), "line 2: a cell starts with a quote"),
        (format!("path,caption\n\na,{long_cell}"), "line 3: `caption` is over the limit of 64 KiB"),
        (format!("path,caption,n\na,b,{long_row}"), "line 2: the row is over the limit of 1 MiB"),
        (format!("path,caption\na,\"{runaway}"), "line 2: the row is over the limit of 1 MiB"),
        (format!("{{}}\n{{\"n\":\"{long_row}\"}}"), "line 2: the row is over the limit of 1 MiB"),
        (r#"{"path":"a","caption":"b","caption":"c"}"#.to_owned(), "line 1: two keys are named"),
        (r#"{"path":"a","caption":"b"}{"path":"c"}"#.to_owned(), "line 1: invalid JSON"),
        (r#"{"path":"é","caption":NaN}"#.to_owned(), r#"at "NaN}"; JSON has no such number"#),
    ] {
        let message = read(table).unwrap_err().to_string();
        assert!(message.contains(cause), "{cause}: {message}");
    }
    assert_eq!(read(format!("path,caption\na,{}", &long_cell[1..])).unwrap().len(), 1);
}

#[test]
fn a_json_list_is_read_as_its_rows_and_a_fault_in_one_has_its_line() {
    let rows = r#"{"path": "a", "caption": "b", "more": [{}]}, {"Caption": "c", "path": 7}"#;
    for table in [
        format!("[{rows}]"),
        format!("\u{feff}\r\n[\r\n  {}\r\n]\r\n", rows.replace(", ", ",\r\n")),
    ] {
        assert_eq!(read(table).unwrap(), ["a=b", "7=c"]);
    }
    for (table, cause) in [
        (format!("[{rows},\n\n{{\"path\": []}}]"), "line 3: `path` is not a string"),
        (format!("[{rows}"), "invalid JSON"),
        (format!("[{rows}] [{rows}]"), "invalid JSON"),
        (format!("[{{\"n\": \"{}\"}}]", "x".repeat(1 << 20)), "over the limit of 1 MiB"),
        ("[]".to_owned(), "no row has all"),
    ] {
        let message = read(table).unwrap_err().to_string();
        assert!(message.contains(cause), "{cause}: {message}");
    }
}

#[test]
fn a_file_that_is_no_text_is_called_what_it_is() {
    let folder = tempdir().unwrap();
    write(folder.path(), "rows.csv", "path,caption\na,b\n");
    for (flags, kind) in [("-cf", "a tar archive"), ("-czf", "a gzip file")] {
        let mut tar = std::process::Command::new("tar");
        common::output_of(tar.current_dir(folder.path()).args([flags, "packed", "rows.csv"]));
        let message = open_manifest(folder.path(), "packed").err().unwrap().to_string();
        assert!(message.contains(kind) && !message.contains("UTF-8"), "{message}");
    }
    let corpus = write(folder.path(), "corpus/part.hdf5", b"\x89HDF\r\n\x1a\n\0\0\0\0");
    let mut lines = baton_data::text::Lines::open(&corpus).unwrap();
    let message = lines.next_line().unwrap_err().to_string();
    assert!(message.contains("an HDF5 file") && !message.contains("UTF-8"), "{message}");
}

/// Prints the times. The rows have the columns of the published table, and captions of its length.
#[test]
#[ignore = "writes 2 GB"]
fn full_size_webvid_tables_take_memory_in_proportion() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = write(folder.path(), "metadata/results_X_train.csv", "");
    let mut table = BufWriter::new(File::create(path).unwrap());
    writeln!(table, "videoid,name,page_idx,page_dir,duration,contentUrl").unwrap();
    let (data_dir, metadata_dir) = (folder.path().to_owned(), folder.path().to_owned());
    let source = Source::WebVid { data_dir, metadata_dir, cut: "X".into() };
    for rows in [0..2_500_000_u64, 2_500_000..10_000_000] {
        for row in rows.clone() {
            let (id, page) = (1_000_000_000 + row, row / 50_000 * 50);
            writeln!(
                table,
                "{id},\"Aerial view of a quiet harbour at sunset, with {row} boats and a café. \
                 Slow motion\",{page},{:06}_{:06},PT00H00M18S,clips/{id}/preview/stock-footage-\
                 aerial-view-of-a-quiet-harbour.mp4",
                page + 1,
                page + 50
            )
            .unwrap();
        }
        table.flush().unwrap();
        let start = Instant::now();
        let dataset = Dataset::open(&source, Split::Training).unwrap();
        let (seconds, peak) = (start.elapsed().as_secs_f64(), peak_bytes());
        println!("{} rows: {seconds:.1} s, {} MiB", rows.end, peak >> 20);
        assert_eq!(dataset.len() as u64, rows.end);
        assert!(peak < (1 << 30) * rows.end / 2_500_000);
    }
}

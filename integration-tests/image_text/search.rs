//! Tests the kinds of query, the moment in a long video, and `embed --all-captions`.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use baton_stages::retrieval::{self, Ties};
use serde_json::{Value, json};

use super::{CLIP, SIGLIP, embed, ffmpeg};
use crate::support::{BATON, Scratch, assert_close, column};

/// Writes three clips of two seconds and a picture, and a run to index them with.
fn lay_out(towers: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("clips/.keep", "");
    for source in ["testsrc2", "smptebars", "mandelbrot"] {
        ffmpeg(
            &scratch,
            &format!("-f lavfi -i {source}=s=64x48:r=10 -t 2 -c:v png clips/{source}.mov"),
        );
    }
    ffmpeg(&scratch, "-f lavfi -i rgbtestsrc=s=40x60 -frames:v 1 clips/still.png");
    scratch.json(&format!("train TINY {towers} --max-updates 2 --out run"));
    scratch
}

fn best(found: &Value) -> (&str, f64) {
    let first = &found["results"][0];
    (first["path"].as_str().unwrap().rsplit('/').next().unwrap(), first["score"].as_f64().unwrap())
}

#[test]
fn a_picture_or_a_clip_finds_itself_and_a_search_says_what_it_understood() {
    let without_time = format!("{CLIP} --set arch.args.video_params.time_attention=false");
    for towers in [SIGLIP, &without_time, "--set data_loader.inference.sliding_window_stride=2"] {
        let scratch = lay_out(towers);
        scratch.json("index clips --checkpoint run --out index");
        std::fs::remove_dir_all(scratch.path("run")).unwrap();
        for (option, name) in [("--like", "smptebars.mov"), ("", "still.png")] {
            let found = scratch.json(&format!("search index {option} clips/{name}"));
            assert!(best(&found).0 == name && (best(&found).1 - 1.0).abs() < 1e-5, "{found}");
            assert_eq!(found["query"], json!({"like": format!("clips/{name}")}));
        }
    }
    let scratch = lay_out(SIGLIP);
    scratch.json("index clips --checkpoint run --out index");
    scratch.succeeds("search index clips/still.png").assert_says("what looks like clips/still.png");
    scratch.succeeds("search index gone.png").assert_says("taken as a sentence");
    scratch.fails("search index --like gone.png", 2, &["gone.png: no such file"]);
    let mut quoted = Command::new(BATON);
    quoted.args(["search", "index", "a dog", "the cat"]);
    let joined = scratch.run_with(quoted, "");
    ["the sentence \"a dog the cat\"", "--queries"]
        .into_iter()
        .for_each(|words| joined.assert_says(words));
}

#[test]
fn many_sentences_give_what_each_does_alone_and_are_answered_as_they_come() {
    let scratch = lay_out(SIGLIP);
    scratch.json("index clips --checkpoint run --out index");
    let alone = ["a dog", "the cat"].map(|text| {
        json!({"query": {"text": text}, "results": scratch.json(&format!("search index {text}"))["results"]})
    });
    assert_ne!(alone[0]["results"], alone[1]["results"]);
    let saved = "\u{feff}a dog \r\n\r\nthe cat";
    for bytes in
        [saved.as_bytes().to_vec(), saved.encode_utf16().flat_map(u16::to_le_bytes).collect()]
    {
        scratch.write("queries.txt", bytes);
        assert_eq!(scratch.json("search index --queries queries.txt")["queries"], json!(alone));
    }
    scratch.write("queries.txt", "\n");
    scratch.fails("search index --queries queries.txt", 2, &["has no sentence"]);

    let mut command = scratch.prepared(Command::new(BATON), "search index --queries - --top 1");
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let (mut input, mut output) =
        (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    for expected in &alone {
        writeln!(input, "{}", expected["query"]["text"].as_str().unwrap()).unwrap();
        let [text, first, _] = [0; 3].map(|_| output.next().unwrap().unwrap());
        assert!(text == expected["query"]["text"] && first.ends_with(best(expected).0), "{first}");
    }
    drop(input);
    assert!(child.wait().unwrap().success());
}

#[test]
fn segments_find_the_moment_in_a_long_video() {
    let scratch = lay_out(SIGLIP);
    scratch.link("films/still.png", &scratch.path("clips/still.png"));
    scratch.write("films/broken.mp4", "no video");
    let parts = ["testsrc2", "smptebars", "mandelbrot"];
    let inputs = parts.map(|name| format!("-i clips/{name}.mov")).join(" ");
    ffmpeg(&scratch, &format!("{inputs} -filter_complex concat=n=3 -c:v png films/long.mov"));
    let index = "index films --checkpoint run --out index";
    let made = scratch.json(&format!("{index} --segments 2"));
    assert!(
        made["items"] == 2 && made["rows"] == 4 && made["skipped"].as_array().unwrap().len() == 1,
        "{made}"
    );
    scratch.link("films/short.mov", &scratch.path("clips/testsrc2.mov"));
    let again = scratch.json(index);
    assert!(again["embedded"] == 1 && again["rows"] == 5, "{again}");
    for (start, name) in [(2.0, parts[1]), (4.0, parts[2])] {
        let found = scratch.json(&format!("search index --like clips/{name}.mov"));
        let results = &found["results"].as_array().unwrap()[..1];
        assert_eq!([column(results, "/start"), column(results, "/end")], [[start], [start + 2.0]]);
        assert!(best(&found).0 == "long.mov" && (best(&found).1 - 1.0).abs() < 1e-5, "{found}");
    }
    assert!(
        scratch.succeeds("search index a dog").stdout.contains("long.mov  0:00:02.0 to 0:00:04.0")
    );
    assert!(
        scratch.json("search index --like clips/still.png")["results"][0].get("start").is_none()
    );
    scratch.fails(&format!("{index} --segments 3"), 2, &["`segments` 2.0, not 3.0"]);
}

#[test]
fn all_captions_reproduce_the_scores_of_eval() {
    let scratch = lay_out(SIGLIP);
    let rows = [
        "testsrc2.mov,a dog",
        "still.png,the cat",
        "testsrc2.mov,a man",
        "smptebars.mov,dog",
        "testsrc2.mov,cat",
    ];
    scratch.write("clips/test.csv", format!("path,caption\n{}", rows.join("\n")));
    let run =
        "run --set data_loader.inference.data_dir=clips --set data_loader.inference.subsample=1";
    let [first, _] = embed(&scratch, run);
    let [text, video] = embed(&scratch, &format!("{run} --all-captions"));
    let items = scratch.lines("rows.safetensors.items.jsonl", "text_rows");
    assert!(
        items[0]["captions"] == json!(["a dog", "a man", "cat"])
            && items[1]["text_rows"] == json!([3])
    );
    assert_close(&text.narrow(0, 3, 2), &first.narrow(0, 1, 2), "the first captions");
    let counts =
        Vec::from_iter(items.iter().map(|item| item["text_rows"].as_array().unwrap().len()));
    let scores = retrieval::score(&text, &video, &counts, Ties::Averaged).unwrap();
    let figures =
        [scores.text_to_video, scores.video_to_text].map(|it| Value::from_iter(it.iter()));
    let expected = json!({"t2v_metrics": figures[0], "v2t_metrics": figures[1]});
    assert_eq!(scratch.json(&format!("eval {run}"))["metrics"], expected);
}

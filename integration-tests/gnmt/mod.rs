//! Tests GNMT translation.

mod bad_input;
mod full_size;
mod model;
mod published;
mod runs;
mod search;
mod translate;

use crate::support::{Scratch, fixture};

/// Makes a folder with `small.json` and its data. Of the 49 training pairs, 7 are too long, so an
/// epoch is three whole updates and one of six pairs. Of the 14 test pairs, 2 are.
fn with_data() -> Scratch {
    let scratch = Scratch::new();
    scratch.link("small.json", &fixture("gnmt/small.json"));
    let sides = [("en", ["a", "b", "c", "d", "e"]), ("de", ["v", "w@@", "x", "y", "z"])];
    for (language, pieces) in sides {
        scratch.write(&format!("data/vocab.{language}"), pieces.join("\t1\n") + "\t1\n");
        for (set, lines) in [("train", 0..49), ("test", 49..63)] {
            let sentence = |line: usize| {
                let piece = |at: usize| pieces[(line / 7 + at * (1 + line % 3)) % pieces.len()];
                (0..=line % 7).map(piece).collect::<Vec<_>>().join(" ") + "\n"
            };
            scratch
                .write(&format!("data/{set}.{language}"), lines.map(sentence).collect::<String>());
        }
    }
    scratch
}

/// This puts every layer on another device than the one before it, and the context over three.
const SCATTERED: &str = r#"--set pipeline.pipelined_layers={"src_embed":3,"encoder":[0,1,2],"tgt_embed":1,"attention":0,"decoder":[3,1,2],"projection":0}"#;

//! Captions beside pictures of the clips that they find.

use std::collections::HashMap;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use baton_data::media;
use maud::{Markup, html};
use tracing::warn;

use crate::console::{counted, printable};
use crate::run_folder::exhibits::{Match, Matches};

const WIDTH: usize = 128;
const HEIGHT: usize = 96;

/// The pictures are read now, from where the clips were. One that is gone leaves an empty frame.
pub fn gallery(Matches { update, items, queries }: &Matches) -> Markup {
    let (mut pictures, mut faults) = (HashMap::new(), Vec::new());
    for Match { path, .. } in queries.iter().flat_map(|query| &query.clips) {
        pictures.entry(path).or_insert_with(|| {
            let png = media::thumbnail(Path::new(path), WIDTH, HEIGHT)
                .map_err(|fault| faults.push(fault));
            png.ok().map(|png| format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png)))
        });
    }
    if let Some(first) = faults.first() {
        warn!(
            "there is no picture of {}. The first is {}",
            counted(faults.len(), "clip"),
            printable(first)
        );
    }
    html! {
        p.note {
            "A sample of the held-out captions after update " (update) ", each with its best of "
            (counted(*items, "clip")) ". Its own clip is framed."
        }
        div.queries { @for query in queries {
            div.query {
                p.caption dir="auto" { (query.caption) }
                div.clips { @for Match { path, rank, score, is_own } in &query.clips {
                    @let name = Path::new(path).file_name().unwrap_or_default().to_string_lossy();
                    figure.own[*is_own] title=(path) {
                        @match &pictures[path] {
                            Some(picture) => img src=(picture) alt=(name) width=(WIDTH) height=(HEIGHT);,
                            None => div.absent { "no picture" },
                        }
                        figcaption {
                            b { "#" (rank) } @if let Some(score) = score { (format!(" {score:.2}")) }
                            span { (name) }
                        }
                    }
                } }
            }
        } }
    }
}

//! Draws captions beside pictures of the clips that they find.

use std::collections::HashMap;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use baton_data::media;
use baton_trainer::run_folder::report_files::Findings;
use baton_trainer::text::{counted, printable};
use maud::html;
use serde::Deserialize;
use tracing::warn;

use super::matches::{Match, Query};

const WIDTH: usize = 128;
const HEIGHT: usize = 96;

/// Draws the matches with pictures that it reads now from the clips. One that is gone leaves an
/// empty frame.
pub fn draw(Findings { update, items, details }: &Findings) -> Option<String> {
    let queries = Vec::<Query>::deserialize(details.get("queries")?);
    let queries =
        queries.inspect_err(|fault| warn!("the page leaves out the matches: {fault}")).ok()?;
    let (mut pictures, mut faults) = (HashMap::new(), Vec::new());
    for Match { path, part, .. } in queries.iter().flat_map(|query| &query.clips) {
        pictures.entry((path, part)).or_insert_with(|| {
            let png = media::thumbnail(&part.clone().unwrap_or_else(|| path.into()), WIDTH, HEIGHT)
                .map_err(|fault| faults.push(fault));
            png.ok().map(|png| format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png)))
        });
    }
    if let Some(first) = faults.first() {
        let clips = counted(faults.len(), "clip");
        warn!("there is no picture of {clips}. The first is {}", printable(first));
    }
    let section = html! {
        h2 { "Best matches" }
        p.note {
            "A sample of the held-out captions after update " (update) ", each with its best of "
            (counted(*items, "clip")) ". Its own clip is framed."
        }
        div.queries { @for query in &queries {
            div.query {
                p.caption dir="auto" { (query.caption) }
                div.clips { @for Match { path, part, rank, score, is_own } in &query.clips {
                    @let name = Path::new(path).file_name().unwrap_or_default().to_string_lossy();
                    figure.own[*is_own] title=(path) {
                        @match &pictures[&(path, part)] {
                            Some(picture) => img src=(picture) alt=(name) width=(WIDTH) height=(HEIGHT);,
                            None => div.absent { "no picture" },
                        }
                        figcaption {
                            b { "#" (rank) } @if let Some(score) = score { (format!(" {score:.2}")) }
                            span { (name) @if let Some(segment) = part.as_ref().and_then(|it| it.segment) { " " (segment) } }
                        }
                    }
                } }
            }
        } }
    };
    Some(section.into_string())
}

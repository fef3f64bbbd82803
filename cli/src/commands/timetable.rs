//! A schedule as text: a row for each physical device, and a letter for each slice of time.

use baton_runtime::Span;

const COLUMNS: usize = 96;
const LEGEND: &str =
    "F forward  R again  L whole-batch loss  B input backward  W weight backward  S step  . idle";

pub fn timetable(timeline: &[Span], devices: usize, seconds: f64) -> String {
    let slice = seconds / COLUMNS as f64;
    let row = |device: usize| {
        let spans: Vec<&Span> = timeline.iter().filter(|span| span.device == device).collect();
        let cell = |column: usize| {
            let moment = (column as f64 + 0.5) * slice;
            let started = spans.partition_point(|span| span.start.as_secs_f64() <= moment);
            let current = spans[..started]
                .last()
                .filter(|span| (span.start + span.duration).as_secs_f64() > moment);
            current.map_or('.', |span| letter(span.action))
        };
        format!("{device:>3} {}\n", (0..COLUMNS).map(cell).collect::<String>())
    };
    format!("{}    {LEGEND}", (0..devices).map(row).collect::<String>())
}

fn letter(action: &str) -> char {
    match action {
        "forward" => 'F',
        "recompute" | "replay" => 'R',
        "whole-batch loss" => 'L',
        "input backward" => 'B',
        "weight backward" => 'W',
        _ => 'S',
    }
}

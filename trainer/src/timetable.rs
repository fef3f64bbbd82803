//! Shows one update as a row of letters for each physical device, with a letter for each slice of time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use baton_runtime::{Plan, Span};
use serde::{Deserialize, Serialize};

pub const IDLE: char = '.';
/// Each letter has a name, and the actions that it stands for. Any other action gets the last letter.
pub const LETTERS: [(char, &str, &[&str]); 6] = [
    ('F', "forward", &["forward"]),
    ('R', "again", &["recompute", "replay"]),
    ('L', "whole-batch loss", &["whole-batch loss"]),
    ('B', "input backward", &["input backward"]),
    ('W', "weight backward", &["weight backward"]),
    ('S', "step", &[]),
];

pub const TEXT_COLUMNS: usize = 96;
/// A drawing has at most this many slices in all rows together, and in one row.
const MOST_SLICES: [usize; 2] = [12_000, 1000];

#[derive(Serialize, Deserialize)]
pub struct Timetable {
    pub seconds: f64,
    pub rows: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub device: usize,
    /// Each letter says what the device does in the middle of its slice.
    pub slices: String,
    /// This share is exact, and is not counted from the slices.
    pub idle_share: f64,
}

/// Returns the number of slices in each row of a drawing of so many devices.
pub fn drawn_columns(devices: usize) -> usize {
    (MOST_SLICES[0] / devices.max(1)).clamp(TEXT_COLUMNS, MOST_SLICES[1])
}

impl Timetable {
    /// Slices the whole of a plan, whose timeline is `spans`.
    pub fn of_plan(plan: &Plan, spans: &[Span], columns: usize) -> Self {
        Self::new(spans, 0..plan.idle_shares().len(), 0.0..plan.seconds(), columns)
    }

    /// Slices a `window`, which is in seconds on the clock of the spans. Each device's spans must be
    /// in order.
    pub fn new(
        spans: &[Span],
        devices: impl IntoIterator<Item = usize>,
        window: Range<f64>,
        columns: usize,
    ) -> Self {
        let seconds = (window.end - window.start).max(f64::MIN_POSITIVE);
        let mut of_devices: BTreeMap<usize, Vec<&Span>> = BTreeMap::new();
        spans.iter().for_each(|span| of_devices.entry(span.device).or_default().push(span));
        let row = |device: usize| {
            let spans = of_devices.remove(&device).unwrap_or_default();
            let slice = |column: usize| {
                let moment = window.start + (column as f64 + 0.5) * seconds / columns as f64;
                let started = spans.partition_point(|span| span.start.as_secs_f64() <= moment);
                let current = spans[..started].last().filter(|span| end(span) > moment);
                current.map_or(IDLE, |span| letter(span.action))
            };
            let busy = spans.iter().map(|span| span.duration).sum::<Duration>().as_secs_f64();
            let idle_share = (1.0 - busy / seconds).max(0.0);
            Row { device, slices: (0..columns).map(slice).collect(), idle_share }
        };
        Self { seconds, rows: devices.into_iter().map(row).collect() }
    }
}

impl std::fmt::Display for Timetable {
    fn fmt(&self, text: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.rows.iter().try_for_each(|row| writeln!(text, "{:>3} {}", row.device, row.slices))?;
        let legend = LETTERS.map(|(letter, name, _)| format!("{letter} {name}")).join("  ");
        write!(text, "    {legend}  {IDLE} idle")
    }
}

pub fn end(span: &Span) -> f64 {
    (span.start + span.duration).as_secs_f64()
}

fn letter(action: &str) -> char {
    let found = LETTERS.iter().find(|(_, _, actions)| actions.contains(&action));
    found.unwrap_or(&LETTERS[LETTERS.len() - 1]).0
}

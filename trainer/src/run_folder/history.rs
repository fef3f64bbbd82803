//! Reads a run's `metrics.jsonl` as series over the updates.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result};
use baton_data::storage;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::bad_input;
use crate::error::OrBadInput;

const MAX_LINE_BYTES: u64 = 1 << 20;

/// A series pairs updates with their figures, which are finite.
pub type Series = Vec<(f64, f64)>;

#[derive(Default)]
pub struct History {
    pub updates: u64,
    pub samples: f64,
    /// This time leaves out validation and saving.
    pub seconds: f64,
    /// The devices waited for data during this much of it. The first release did not log that.
    pub waited_seconds: Option<f64>,
    pub skipped_updates: u64,
    /// It is `None` if the last loss is not finite.
    pub last_loss: Option<f64>,
    pub loss: Series,
    pub rate: Series,
    pub speed: Series,
    /// This is the percentage of each update's time that the devices waited for data.
    pub data_wait: Series,
    pub gradient_norm: Series,
    /// This is the temperature of a loss that has one.
    pub temperature: Series,
    /// The scores are in the order in which they first appear.
    pub scores: Vec<Score>,
}

pub struct Score {
    pub group: String,
    pub name: String,
    /// This is the score's place in its group, whose first is the headline.
    pub place: usize,
    pub series: Series,
}

#[derive(Deserialize)]
struct Line {
    update: u64,
    loss: Option<f64>,
    lr: Option<f64>,
    samples: Option<f64>,
    samples_per_second: Option<f64>,
    data_wait: Option<f64>,
    temperature: Option<f64>,
    grad_norm: Option<f64>,
    #[serde(default)]
    skipped: bool,
    #[serde(default)]
    metrics: Map<String, Value>,
}

impl History {
    /// Reads a log. A last line that is still being written is passed over.
    pub fn read(path: &Path) -> Result<Self> {
        let name = || path.display().to_string();
        let mut file = BufReader::new(storage::open(path).with_context(name).or_bad_input()?);
        let (mut history, mut line) = (Self::default(), Vec::new());
        for number in 1.. {
            line.clear();
            let read = file.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
            let length = read.with_context(name).or_bad_input()?;
            let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            let is_last = !line.ends_with(b"\n") && (length as u64) < MAX_LINE_BYTES;
            match serde_json::from_slice(text) {
                Ok(parsed) => history.add(parsed),
                Err(_) if is_last || text.is_empty() => {}
                Err(error) => {
                    let cause = error.to_string();
                    let cause = cause.split(" at line ").next().unwrap_or_default();
                    let fix = "Mend or remove that line";
                    return Err(bad_input!("{}, line {number}: {cause}. {fix}", name()));
                }
            }
            if is_last {
                break;
            }
        }
        Ok(history)
    }

    /// Returns the share of the training time that the devices waited for data.
    pub fn waited_share(&self) -> Option<f64> {
        Some(self.waited_seconds? / self.seconds).filter(|share| share.is_finite())
    }

    pub fn score(&self, group: &str, name: &str) -> Option<&Series> {
        let found = self.scores.iter().find(|score| score.group == group && score.name == name);
        found.map(|score| &score.series)
    }

    fn add(&mut self, line: Line) {
        // Training computes in f32, and a wider span would overflow an axis.
        let point = |figure: Option<f64>| {
            Some((line.update as f64, figure.filter(|&it| (it as f32).is_finite())?))
        };
        self.updates = self.updates.max(line.update);
        if line.lr.is_some() {
            self.last_loss = line.loss;
        }
        self.skipped_updates += u64::from(line.skipped);
        if let (Some(samples), Some(speed @ f64::MIN_POSITIVE..)) =
            (line.samples, line.samples_per_second)
        {
            (self.samples, self.seconds) = (self.samples + samples, self.seconds + samples / speed);
            if let Some(share @ 0.0..=1.0) = line.data_wait {
                *self.waited_seconds.get_or_insert(0.0) += share * samples / speed;
                self.data_wait.extend(point(Some(100.0 * share)));
            }
        }
        let series = [&mut self.loss, &mut self.rate, &mut self.speed, &mut self.gradient_norm];
        let figures = [line.loss, line.lr, line.samples_per_second, line.grad_norm];
        for (series, figure) in series.into_iter().zip(figures) {
            series.extend(point(figure));
        }
        self.temperature.extend(point(line.temperature));
        for (group, figures) in line.metrics {
            for (place, (name, figure)) in figures.as_object().into_iter().flatten().enumerate() {
                let known = self.scores.iter().position(|it| it.group == group && it.name == *name);
                let index = known.unwrap_or_else(|| {
                    let (group, name) = (group.clone(), name.clone());
                    self.scores.push(Score { group, name, place, series: Series::new() });
                    self.scores.len() - 1
                });
                self.scores[index].series.extend(point(figure.as_f64()));
            }
        }
    }
}

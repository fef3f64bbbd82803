//! Gives one rank an epoch's samples, with all captions but only the frames that it reads.
//!
//! The rank that decodes a position tells the others which files failed there. That is all they
//! need to draw the same replacement, so captions stay paired with their clips.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use baton_data::{Epoch, Loaded, Loader, Pixels, Skipped, Stream};
use baton_trainer::{Ranks, bad_input};
use serde::{Deserialize, Serialize};

/// Holds what one position gave.
pub struct Fed {
    /// It is `None` if lax inference left the item out.
    pub clip: Option<Clip>,
    pub skipped: Vec<Skipped>,
}

pub struct Clip {
    pub item: usize,
    pub captions: Vec<Vec<u32>>,
    pub windows: usize,
    /// These are the frames of all windows. They are empty where another rank decodes them.
    pub frames: Pixels,
}

/// Holds what the rank that decoded a position knows of it.
#[derive(PartialEq, Serialize, Deserialize)]
struct Report {
    windows: usize,
    /// Each failure has a file's path and its fault.
    failures: Vec<(String, String)>,
}

pub struct Feed {
    ranks: Ranks,
    positions: Range<usize>,
    decodes: Arc<dyn Fn(usize) -> bool + Send + Sync>,
    /// It yields the positions that this rank decodes.
    stream: Stream<Loaded>,
    /// It draws the items and captions of the positions that other ranks decode.
    epoch: Option<Epoch>,
    positions_per_exchange: usize,
    window_values: usize,
    ready: VecDeque<Fed>,
}

impl Feed {
    /// Decodes up to `ahead` positions in advance, and exchanges reports on as many at a time.
    pub fn new(
        ranks: &Ranks,
        loader: &Loader,
        epoch: u64,
        positions: Range<usize>,
        decodes: impl Fn(usize) -> bool + Send + Sync + 'static,
        ahead: usize,
        window_values: usize,
    ) -> Self {
        let decodes = Arc::new(decodes);
        let own = positions.clone().filter({
            let decodes = decodes.clone();
            move |&position| decodes(position)
        });
        Self {
            ranks: ranks.clone(),
            positions,
            decodes,
            stream: loader.stream(epoch, own, ahead),
            epoch: (!ranks.is_alone()).then(|| loader.epoch(epoch)),
            positions_per_exchange: if ranks.is_alone() { 1 } else { ahead.max(1) },
            window_values,
            ready: VecDeque::new(),
        }
    }

    pub fn next(&mut self) -> Result<Option<Fed>> {
        if self.ready.is_empty() && !self.positions.is_empty() {
            self.exchange()?;
        }
        Ok(self.ready.pop_front())
    }

    fn exchange(&mut self) -> Result<()> {
        let positions: Vec<_> = self.positions.by_ref().take(self.positions_per_exchange).collect();
        let decoded = positions.iter().filter(|&&position| (self.decodes)(position));
        let mut own = BTreeMap::new();
        let reports = decoded.zip(&mut self.stream).map(|(&position, loaded)| {
            let fed = Fed::of(loaded?, self.window_values);
            Ok((position, own.entry(position).or_insert(fed).report()))
        });
        let reports = self.ranks.gather("the samples", reports.collect::<Result<Vec<_>>>())?;
        let mut reports_by_position = BTreeMap::new();
        for (position, report) in reports.into_iter().flatten() {
            let earlier = reports_by_position.get(&position);
            if let Some(other) = earlier.filter(|&other| *other != report) {
                let Report { failures, .. } =
                    if report.failures.is_empty() { other } else { &report };
                let file = failures.first().map_or("a video", |(path, _)| path);
                return Err(bad_input!(
                    "two ranks read {file} differently. Give all the same files"
                ));
            }
            reports_by_position.insert(position, report);
        }
        for (position, Report { windows, failures }) in reports_by_position {
            if let Some(fed) = own.remove(&position) {
                self.ready.push_back(fed);
                continue;
            }
            let epoch = self.epoch.as_ref().expect("another rank decoded it");
            let clip = epoch.draw(position, failures.len())?.map(|draw| Clip {
                item: draw.item,
                captions: draw.captions,
                windows,
                frames: Pixels::default(),
            });
            let skipped =
                failures.into_iter().map(|(path, reason)| Skipped { path: path.into(), reason });
            self.ready.push_back(Fed { clip, skipped: skipped.collect() });
        }
        Ok(())
    }
}

impl Fed {
    fn of(Loaded { sample, skipped, .. }: Loaded, window_values: usize) -> Self {
        let clip = sample.map(|sample| Clip {
            item: sample.item,
            captions: sample.captions,
            windows: sample.frames.len() / window_values,
            frames: sample.frames,
        });
        Self { clip, skipped }
    }

    fn report(&self) -> Report {
        let failure =
            |file: &Skipped| (file.path.to_string_lossy().into_owned(), file.reason.clone());
        Report {
            windows: self.clip.as_ref().map_or(0, |clip| clip.windows),
            failures: self.skipped.iter().map(failure).collect(),
        }
    }
}

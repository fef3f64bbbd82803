//! Gives one rank an epoch's samples, with all captions but only the frames that it reads.
//!
//! One rank decodes each position. It sends the frames to the ranks that read them, and tells all which
//! files failed there. That is all they need to draw the same replacement, so captions stay paired with
//! their clips.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use baton_data::{Epoch, Loaded, Loader, Pixels, Skipped, Stream};
use baton_trainer::{Ranks, bad_input};
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::crews::Crews;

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
    /// These are the frames of all windows. They are empty on a rank that does not read them.
    pub frames: Pixels,
}

/// Holds what the rank that decoded a position knows of it.
#[derive(Serialize, Deserialize)]
struct Report {
    windows: usize,
    /// Each failure has a file's path and its fault.
    failures: Vec<(String, String)>,
}

pub struct Feed {
    ranks: Ranks,
    positions: Range<usize>,
    crews: Arc<Crews>,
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
        crews: Crews,
        ahead: usize,
        window_values: usize,
    ) -> Self {
        let crews = Arc::new(crews);
        let own = positions.clone().filter({
            let (crews, rank) = (crews.clone(), ranks.rank());
            move |&position| crews.decoder(position) == rank
        });
        Self {
            ranks: ranks.clone(),
            positions,
            crews,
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
        let (rank, crews) = (self.ranks.rank(), &self.crews);
        let (mut own, mut outgoing) = (BTreeMap::new(), Vec::new());
        let decoded = positions.iter().filter(|&&position| crews.decoder(position) == rank);
        let reports = decoded.zip(&mut self.stream).map(|(&position, loaded)| {
            let mut fed = Fed::of(loaded?, self.window_values);
            let readers = crews.readers(position);
            if let Some(Clip { frames, .. }) = fed.clip.as_mut().filter(|_| readers != [rank]) {
                outgoing.push((readers, to_tensor(frames)?));
                if !readers.contains(&rank) {
                    *frames = Pixels::default();
                }
            }
            Ok(own.entry(position).or_insert(fed).report())
        });
        let reports = reports.collect::<Result<Vec<_>>>();
        let frames_for = |to| {
            let wanted = outgoing.iter().filter(|(readers, _)| to != rank && readers.contains(&to));
            wanted.map(|(_, frames)| frames.shallow_clone()).collect()
        };
        let parts = self.ranks.gather_with_tensors("the samples", reports, frames_for)?;
        let mut parts = Vec::from_iter(
            parts.into_iter().map(|(all, frames)| (all.into_iter(), frames.into_iter())),
        );

        let mut doubtful = Vec::new();
        for position in positions {
            let (decoder, readers) = (crews.decoder(position), crews.readers(position));
            let (reports, frames) = &mut parts[decoder];
            let Report { windows, failures } =
                reports.next().context("a rank has sent too few samples")?;
            if readers != [decoder] {
                doubtful.extend(
                    failures
                        .iter()
                        .enumerate()
                        .map(|(attempt, (path, _))| (position, attempt, path.clone())),
                );
            }
            if let Some(fed) = own.remove(&position) {
                self.ready.push_back(fed);
                continue;
            }
            let epoch = self.epoch.as_ref().expect("another rank decoded it");
            let draw = epoch.draw(position, failures.len())?;
            let sent = (draw.is_some() && readers.contains(&rank)).then(|| frames.next()).flatten();
            let frames = sent.map(from_tensor).transpose()?.unwrap_or_default();
            let clip =
                draw.map(|it| Clip { item: it.item, captions: it.captions, windows, frames });
            let skipped =
                failures.into_iter().map(|(path, reason)| Skipped { path: path.into(), reason });
            self.ready.push_back(Fed { clip, skipped: skipped.collect() });
        }
        if doubtful.is_empty() { Ok(()) } else { self.confirm(&doubtful) }
    }

    /// Has the readers try the files on which another rank failed. If that rank's copy alone were bad,
    /// the result would depend on the split.
    fn confirm(&self, failures: &[(usize, usize, String)]) -> Result<()> {
        let (rank, epoch) =
            (self.ranks.rank(), self.epoch.as_ref().expect("there are other ranks"));
        let confirmed = failures.iter().try_for_each(|(position, attempt, file)| {
            let decoder = self.crews.decoder(*position);
            let is_own = decoder != rank && self.crews.readers(*position).contains(&rank);
            match is_own && epoch.loads(*position, *attempt)? {
                true => Err(bad_input!("rank {rank} can read {file}, and rank {decoder} cannot. Give all ranks the same files")),
                false => Ok(()),
            }
        });
        self.ranks.agree("the files that failed", confirmed)
    }
}

fn to_tensor(frames: &Pixels) -> Result<Tensor> {
    Ok(match frames {
        Pixels::Bytes(bytes) => Tensor::f_from_slice(bytes)?,
        Pixels::Normalised(values) => Tensor::f_from_slice(values)?,
    })
}

fn from_tensor(frames: Tensor) -> Result<Pixels> {
    Ok(match frames.f_kind()? {
        Kind::Uint8 => Pixels::Bytes(frames.try_into()?),
        _ => Pixels::Normalised(frames.try_into()?),
    })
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

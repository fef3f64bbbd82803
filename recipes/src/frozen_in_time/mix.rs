//! Says which of several training loaders gives each update of an epoch.
//!
//! They take turns, as in the original trainer, and each has turns in proportion to its weight. The
//! epoch ends when the one whose turn it is has run out.

use std::ops::Range;

use anyhow::Result;
use baton_trainer::{Inputs, Job};

use super::config::FrozenInTimeConfig;

pub struct Mix {
    loaders: usize,
    /// Each turn has its loader and its positions in that loader's own epoch. A lone loader has one turn,
    /// with all of its updates.
    turns: Vec<(usize, Range<usize>)>,
}

impl Mix {
    /// Takes the number of items of each of the job's training loaders.
    pub fn of(job: &Job, sizes: &[usize]) -> Result<Self> {
        let settings = FrozenInTimeConfig::of(job)?;
        let loaders = settings.training.iter().zip(sizes);
        let loaders = loaders.map(|(it, &items)| {
            (items, it.update_samples.min(it.batch_size * job.pipeline.micro_batches), it.weight)
        });
        Ok(Self::new(&Vec::from_iter(loaders), settings.max_samples_per_epoch))
    }

    /// Each loader has its items, the samples in one of its updates, and its weight.
    fn new(loaders: &[(usize, usize, f64)], mut samples_left: usize) -> Self {
        if let [(items, ..)] = *loaders {
            return Self { loaders: 1, turns: vec![(0, 0..items.min(samples_left))] };
        }
        let (mut taken, mut turns) = (vec![0_usize; loaders.len()], Vec::new());
        loop {
            // A loader's turns lie in the middles of equal stretches, whose length its weight divides.
            let due = |loader: usize| (taken[loader] as f64 + 0.5) / loaders[loader].2;
            let next = (0..loaders.len()).min_by(|&a, &b| due(a).total_cmp(&due(b))).unwrap_or(0);
            let (items, update, _) = loaders[next];
            let start = taken[next] * update;
            let positions = start..items.min(start + update.min(samples_left));
            if positions.is_empty() {
                return Self { loaders: loaders.len(), turns };
            }
            (taken[next], samples_left) = (taken[next] + 1, samples_left - positions.len());
            turns.push((next, positions));
        }
    }

    /// Counts an epoch's positions.
    pub fn samples(&self) -> usize {
        self.turns.iter().map(|(_, positions)| positions.len()).sum()
    }

    /// Counts an epoch's updates, if there are several loaders.
    pub fn turns(&self) -> Option<u64> {
        (self.loaders > 1).then_some(self.turns.len() as u64)
    }

    /// Yields the epoch's updates from position `from` on. `of_loader` yields those of one loader's
    /// positions.
    pub fn updates<'a, Own: Iterator<Item = Result<Inputs>> + 'a>(
        &self,
        mut from: usize,
        of_loader: impl Fn(usize, Range<usize>) -> Result<Own>,
    ) -> Result<Box<dyn Iterator<Item = Result<Inputs>> + 'a>> {
        if self.loaders == 1 {
            return Ok(Box::new(of_loader(0, from..self.samples())?));
        }
        let mut rest = &self.turns[..];
        while let [(_, positions), later @ ..] = rest
            && positions.len() <= from
        {
            (from, rest) = (from - positions.len(), later);
        }
        let positions_of = |loader| {
            let own = rest.iter().filter(|turn| turn.0 == loader).map(|turn| turn.1.clone());
            own.reduce(|first, last| first.start..last.end).unwrap_or_default()
        };
        let own = (0..self.loaders).map(|loader| of_loader(loader, positions_of(loader)));
        let mut own = own.collect::<Result<Vec<_>>>()?;
        let order = Vec::from_iter(rest.iter().map(|turn| turn.0));
        Ok(Box::new(order.into_iter().map_while(move |loader| {
            Some(own[loader].next()?.map(|mut inputs| {
                // A resume with another batch size may fall within a turn, which is then taken whole.
                inputs.positions -= std::mem::take(&mut from);
                inputs
            }))
        })))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loaders_alternate_by_weight_until_one_runs_out_or_the_epoch_is_full() {
        let turns = |loaders: &[_], most| Mix::new(loaders, most).turns;
        let equal = [(5, 3, 1.0), (99, 2, 1.0)];
        assert_eq!(turns(&equal, 99), [(0, 0..3), (1, 0..2), (0, 3..5), (1, 2..4)]);
        assert_eq!(turns(&equal, 6), [(0, 0..3), (1, 0..2), (0, 3..4)]);
        let order = turns(&[(99, 1, 0.25), (99, 1, 0.75)], 8).into_iter().map(|turn| turn.0);
        assert_eq!(Vec::from_iter(order), [1, 0, 1, 1, 1, 0, 1, 1]);
    }

    #[test]
    fn updates_cover_the_rest_of_the_epoch_from_any_position() {
        let mix = Mix::new(&[(7, 3, 1.0), (99, 2, 2.0)], usize::MAX);
        let of_loader = |loader: usize, positions: Range<usize>| {
            let sizes =
                Vec::from_iter(Vec::from_iter(positions).chunks([3, 2][loader]).map(<[_]>::len));
            Ok(sizes.into_iter().map(|size| {
                let mut inputs = Inputs::default();
                inputs.positions = size;
                Ok(inputs)
            }))
        };
        for from in 0..=mix.samples() {
            let updates = mix.updates(from, of_loader).unwrap();
            assert_eq!(
                from + updates.map(|it| it.unwrap().positions).sum::<usize>(),
                mix.samples()
            );
        }
    }
}

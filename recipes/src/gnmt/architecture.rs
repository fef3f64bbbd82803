//! Describes GNMT without sentences or weights, which is all that planning and benchmarking need.

use std::ops::RangeInclusive;

use anyhow::Result;
use baton_runtime::Model;
use baton_stages::gnmt;
use baton_trainer::setup::scatter;
use baton_trainer::{Example, Job, Workload};

use super::config::{GnmtConfig, Vocabularies};
use crate::gnmt::parallel::Vocabulary;

pub struct Architecture {
    pub sizes: gnmt::Config,
}

/// Describes the micro-batches that a workload stands for. Lengths are in pieces, without the marks.
#[derive(Clone)]
pub struct Shapes {
    pub micro_batches: usize,
    pub rows: usize,
    /// These are the longest lengths of a source and of a target.
    pub longest: [usize; 2],
    /// These are the usual lengths of a source and of a target.
    pub usual: [RangeInclusive<usize>; 2],
}

impl Architecture {
    /// Reads the source's and the target's vocabulary, which set the model's last sizes, and returns
    /// them too.
    pub fn open(job: &Job, gnmt: &GnmtConfig) -> Result<(Self, [Vocabulary; 2])> {
        let (vocabularies, multiple) = match &gnmt.vocabularies {
            Vocabularies::Reversal(reversal) => ([(); 2].map(|()| reversal.vocabulary()), 1),
            Vocabularies::Files { files, pads_to_eight } => {
                let [source, target] = files.each_ref().map(|(key, path)| {
                    Vocabulary::read(path, &gnmt.training.data.delimiter)
                        .map_err(|error| job.fault(key, error))
                });
                ([source?, target?], if *pads_to_eight { 8 } else { 1 })
            }
        };
        let mut sizes = gnmt.model.clone();
        [sizes.encoder.vocabulary, sizes.decoder.vocabulary] =
            vocabularies.each_ref().map(|side| side.size().next_multiple_of(multiple) as i64);
        Ok((Self { sizes }, vocabularies))
    }

    pub fn model(&self) -> Result<Model> {
        Ok(gnmt::model(&self.sizes)?)
    }

    /// Describes the work of [`gnmt::TRAIN`] or [`gnmt::SCORE`]. The second also stands for decoding,
    /// whose steps cannot be measured apart from the state that they keep.
    pub fn workload(&self, graph: &str, shapes: Shapes) -> Workload {
        let Shapes { micro_batches, rows, longest, usual } = shapes;
        let ids = [&self.sizes.encoder, &self.sizes.decoder].map(|stack| stack.vocabulary as usize);
        let generate = move |example: Example| {
            let sentence = |row: usize, side: usize| {
                let (index, length) = match example {
                    Example::Largest => (row, longest[side]),
                    Example::Typical(number) => {
                        let (index, usual) = (number * rows + row, usual[side].clone());
                        (index, usual.start() + scatter(index, usual.clone().count()))
                    }
                };
                (0..length).map(|at| scatter(index * length + at, ids[side]) as u32).collect()
            };
            let pairs: Vec<_> = (0..rows).map(|row| [sentence(row, 0), sentence(row, 1)]).collect();
            Ok(gnmt::batch(&pairs)?)
        };
        // Each token takes a few indices.
        let input_bytes = (32 * rows * (longest[0] + longest[1])) as u64;
        Workload::new(graph, [micro_batches, rows], input_bytes, generate)
    }
}

//! Describes GNMT without sentences or weights, which is all that planning and benchmarking need.

use std::ops::RangeInclusive;

use anyhow::Result;
use baton_runtime::Model;
use baton_stages::gnmt::{self, Beam, Pair};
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

    /// Describes the work of [`gnmt::TRAIN`] or [`gnmt::SCORE`].
    pub fn workload(&self, graph: &str, shapes: Shapes) -> Workload {
        let (size, bytes) = ([shapes.micro_batches, shapes.rows], shapes.input_bytes());
        let sizes = self.sizes.clone();
        let generate = move |example| Ok(gnmt::batch(&shapes.pairs(&sizes, example))?);
        Workload::new(graph, size, bytes, generate)
    }

    /// Describes the largest step of a search over such sources.
    pub fn decoding(&self, shapes: Shapes, beam: Beam) -> Workload {
        let (size, bytes) = ([shapes.micro_batches, shapes.rows], shapes.input_bytes());
        let sizes = self.sizes.clone();
        let generate = move |example| {
            let sources = shapes.pairs(&sizes, example).into_iter().map(|[source, _]| source);
            Ok(gnmt::widest_step(&sizes, &Vec::from_iter(sources), beam))
        };
        Workload::new(gnmt::FIRST_STEP, size, bytes, generate)
    }
}

impl Shapes {
    /// Makes up a micro-batch's sentences.
    fn pairs(&self, sizes: &gnmt::Config, example: Example) -> Vec<Pair> {
        let ids = [&sizes.encoder, &sizes.decoder].map(|stack| stack.vocabulary as usize);
        let sentence = |row: usize, side: usize| {
            let (index, length) = match example {
                Example::Largest => (row, self.longest[side]),
                Example::Typical(number) => {
                    let (index, usual) = (number * self.rows + row, self.usual[side].clone());
                    (index, usual.start() + scatter(index, usual.clone().count()))
                }
            };
            (0..length).map(|at| scatter(index * length + at, ids[side]) as u32).collect()
        };
        (0..self.rows).map(|row| [sentence(row, 0), sentence(row, 1)]).collect()
    }

    /// Each token takes a few indices.
    fn input_bytes(&self) -> u64 {
        (32 * self.rows * (self.longest[0] + self.longest[1])) as u64
    }
}

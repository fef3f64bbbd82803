//! Runs many sources through the decoding loop, for validation and for `baton translate`.

use std::cmp::Reverse;

use anyhow::Result;
use baton_runtime::Pipeline;
use baton_stages::gnmt::{self, Beam, Translation};
use indicatif::ProgressBar;

use crate::signals;

pub struct Translator<'a> {
    pub sizes: &'a gnmt::Config,
    pub beam: Beam,
    /// Of a micro-batch.
    pub rows: usize,
    /// How many are in the pipeline together.
    pub micro_batches: usize,
}

impl Translator<'_> {
    /// One translation for each source, in order. Sources of like length share a micro-batch, so
    /// that its searches end together. Only the sources and `rows` decide which do.
    pub fn translate(
        &self,
        pipeline: &mut Pipeline,
        sources: Vec<Vec<u32>>,
        bar: &ProgressBar,
    ) -> Result<Vec<Translation>> {
        let mut numbered: Vec<_> = sources.into_iter().enumerate().collect();
        numbered.sort_by_key(|(_, source)| Reverse(source.len()));
        let (places, sources): (Vec<_>, Vec<_>) = numbered.into_iter().unzip();
        let mut found = Vec::new();
        for call in sources.chunks(self.rows * self.micro_batches) {
            let micro_batches: Vec<_> = call.chunks(self.rows).collect();
            found.extend(gnmt::translate(
                pipeline,
                self.sizes,
                &micro_batches,
                self.beam,
                heed_signals,
            )?);
            bar.inc(call.len() as u64);
        }
        let mut numbered: Vec<_> = places.into_iter().zip(found).collect();
        numbered.sort_by_key(|&(place, _)| place);
        Ok(numbered.into_iter().map(|(_, translation)| translation).collect())
    }
}

/// Ends a validation that a signal has come in, at the same point on all ranks.
pub fn heed_signals() -> Result<()> {
    signals::share()?;
    Ok(signals::check()?)
}

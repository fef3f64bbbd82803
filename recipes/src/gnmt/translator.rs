//! Runs many sources through the decoding loop, for validation and for `baton translate`.

use std::cmp::Reverse;

use anyhow::Result;
use baton_runtime::Pipeline;
use baton_stages::gnmt::{self, Beam, Translation};
use baton_trainer::Session;
use indicatif::ProgressBar;

pub struct Translator<'a> {
    pub session: &'a Session,
    pub sizes: &'a gnmt::Config,
    pub beam: Beam,
    /// A micro-batch has this many rows.
    pub rows: usize,
    /// This many micro-batches are in the pipeline together.
    pub micro_batches: usize,
}

impl Translator<'_> {
    /// Returns one translation for each source, in order. Sources of like length share a micro-batch,
    /// so that its searches end together. Only the sources and `rows` decide which do.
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
            found.extend(gnmt::translate(pipeline, self.sizes, &micro_batches, self.beam, || {
                self.session.check_for_stop()
            })?);
            bar.inc(call.len() as u64);
        }
        let mut numbered: Vec<_> = places.into_iter().zip(found).collect();
        numbered.sort_by_key(|&(place, _)| place);
        Ok(numbered.into_iter().map(|(_, translation)| translation).collect())
    }
}

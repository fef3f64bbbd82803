//! Translation as a host loop. Each step sends one token per hypothesis through the decoder, whose
//! layers keep their state on their own devices, and only the likeliest next tokens come back.

use baton_runtime::{Batch, Error, Pipeline};
use tch::Tensor;

use super::beam::{Beam, Search, Translation};
use super::packing::{TARGET_IDS, TARGET_STEPS, with_sources};
use super::{Config, START, values_and_ids};

/// This names the graph that encodes the sources, and decodes from `<S>`.
#[doc(hidden)]
pub const FIRST_STEP: &str = "first_step";
pub const NEXT_STEP: &str = "next_step";

/// This field `[sentences, hypotheses]` has the row of the step before that each row goes on from.
pub const PARENTS: &str = "parents";
/// This field `[sentences]` has the sentences' places among those of the step before.
pub const SURVIVORS: &str = "survivors";
/// Only this field's length counts. Measured costs are told apart by shapes, and not by values.
pub const CANDIDATE_COUNT: &str = "candidate_count";
/// Both outputs are `[rows, candidate count]`, from the likeliest.
pub const CANDIDATES: [&str; 2] = ["log_probabilities", "tokens"];

/// Translates micro-batches of sources side by side, and gives one result for each source, in order.
///
/// A translation has at most twice the tokens of its source with both marks. It does not depend on
/// the other sources, but for rounding. `before_step` can end the work early with its error.
pub fn translate<E: From<Error>>(
    pipeline: &mut Pipeline,
    config: &Config,
    micro_batches: &[&[Vec<u32>]],
    beam: Beam,
    mut before_step: impl FnMut() -> Result<(), E>,
) -> Result<Vec<Translation>, E> {
    if beam.width == 0 || !(0.0..f64::INFINITY).contains(&beam.length_penalty) {
        let fault = "a beam needs a width from 1 and a length penalty from 0";
        return Err(Error::Invalid(format!("{fault}, not {beam:?}")).into());
    }
    if micro_batches.iter().any(|sources| sources.is_empty()) {
        return Err(Error::Invalid("a micro-batch needs at least one source".to_owned()).into());
    }
    let mut decodings: Vec<_> =
        micro_batches.iter().map(|sources| Decoding::new(config, sources, beam)).collect();
    let first = |(decoding, sources): (&Decoding, &&[Vec<u32>])| decoding.first_batch(sources);
    let mut batches: Vec<_> = decodings.iter().zip(micro_batches).map(first).collect();
    let mut graph = FIRST_STEP;
    pipeline.forget()?;
    while !batches.is_empty() {
        before_step()?;
        for (decoding, output) in decodings.iter_mut().zip(pipeline.forward(graph, &batches)?) {
            decoding.advance(&output)?;
        }
        // State is kept by a micro-batch's index, so one that is done stays, with no rows, until
        // all after it are done too.
        let running = decodings.iter().rposition(|decoding| !decoding.is_done());
        let running = &mut decodings[..running.map_or(0, |last| last + 1)];
        (graph, batches) = (NEXT_STEP, running.iter_mut().map(Decoding::next_batch).collect());
    }
    pipeline.forget()?;
    Ok(decodings
        .into_iter()
        .flat_map(|decoding| decoding.searches)
        .map(Search::into_best)
        .collect())
}

/// Builds a micro-batch for [`FIRST_STEP`] in which every sentence has a full beam. No step of a
/// translation of these sources takes more memory.
#[doc(hidden)]
pub fn widest_step(config: &Config, sources: &[Vec<u32>], beam: Beam) -> Batch {
    Decoding { hypotheses: beam.width, ..Decoding::new(config, sources, beam) }.first_batch(sources)
}

/// This holds one micro-batch's searches, and how they lie in the rows of the current step.
struct Decoding {
    searches: Vec<Search>,
    /// These searches have rows.
    present: Vec<usize>,
    /// Each search that is present has this many rows.
    hypotheses: usize,
    candidates: usize,
}

impl Decoding {
    fn new(config: &Config, sources: &[Vec<u32>], beam: Beam) -> Self {
        let search = |source: &Vec<u32>| Search::new(beam, 2 * (source.len() + 2));
        Self {
            searches: sources.iter().map(search).collect(),
            present: (0..sources.len()).collect(),
            hypotheses: 1,
            candidates: beam.candidates().min(config.decoder.vocabulary as usize),
        }
    }

    fn is_done(&self) -> bool {
        self.searches.iter().all(Search::is_done)
    }

    fn first_batch(&self, sources: &[Vec<u32>]) -> Batch {
        let sources: Vec<_> = sources.iter().map(Vec::as_slice).collect();
        let rows = sources.len() * self.hypotheses;
        with_sources(self.batch(&vec![START.into(); rows], &vec![0; rows]), &sources)
    }

    /// Builds the next step's batch. It leaves out the searches that are done, and as many rows as none
    /// of the others needs.
    fn next_batch(&mut self) -> Batch {
        let search = |place: usize| &self.searches[self.present[place]];
        let survivors: Vec<_> =
            (0..self.present.len()).filter(|&place| !search(place).is_done()).collect();
        let most = survivors.iter().map(|&place| search(place).open().count()).max().unwrap_or(1);
        let (mut tokens, mut parents) = (Vec::new(), Vec::new());
        for &place in &survivors {
            let open: Vec<_> = search(place).open().collect();
            // Spare rows repeat a hypothesis, and nothing reads their result.
            for hypothesis in open.iter().cycle().take(most) {
                tokens.extend(hypothesis.so_far.tokens.last().map(|&token| i64::from(token)));
                parents.push((place * self.hypotheses + hypothesis.parent) as i64);
            }
        }
        self.present = survivors.iter().map(|&place| self.present[place]).collect();
        self.hypotheses = most;
        let survivors: Vec<_> = survivors.into_iter().map(|place| place as i64).collect();
        self.batch(&tokens, &parents).with(SURVIVORS, Tensor::from_slice(&survivors))
    }

    /// Builds a step's batch. A step is planned with the measured costs of the [`widest_step`], or else
    /// from the layers' estimates, which take a row for a whole sentence. So it counts as one row, and
    /// all steps share a plan.
    fn batch(&self, tokens: &[i64], parents: &[i64]) -> Batch {
        let grid = [self.present.len() as i64, self.hypotheses as i64];
        Batch::new(1)
            .with(TARGET_IDS, Tensor::from_slice(tokens))
            .with(TARGET_STEPS, Tensor::from_slice(&[tokens.len() as i64]))
            .with(PARENTS, Tensor::from_slice(parents).view(grid))
            .with(CANDIDATE_COUNT, Tensor::from_slice(&vec![0_u8; self.candidates]))
    }

    fn advance(&mut self, output: &Batch) -> Result<(), Error> {
        let (log_probabilities, tokens) = values_and_ids(output, CANDIDATES)?;
        let (hypotheses, candidates) = (self.hypotheses, self.candidates);
        for (place, &search) in self.present.iter().enumerate() {
            self.searches[search].advance(|open| {
                let first = (place * hypotheses + open) * candidates;
                (first..first + candidates).map(|at| (tokens[at], log_probabilities[at]))
            });
        }
        Ok(())
    }
}

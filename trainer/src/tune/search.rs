//! Tries numbers of replicas, sizes of micro-batch and placements.

use std::cmp::Reverse;

use anyhow::Result;
use baton_runtime::Plan;
use serde_json::Value;

use crate::job::Job;
use crate::plan::idle_share;
use crate::setup::{Setup, Size};

/// The search for a placement takes seconds, so only this many of the best pipelines get it.
const REFINED_CANDIDATES: usize = 3;
/// A candidate that loses less of its time than this is not worth improving.
const NEGLIGIBLE_SHARE: f64 = 0.02;
/// Other bits have to be worth this factor in time.
const PRICE_OF_OTHER_BITS: f64 = 1.02;
/// So has a pipeline over GPUs. Its plan counts on every pass taking its usual time, and a replica's does not.
const PRICE_OF_A_PIPELINE: f64 = 1.05;

/// Holds the best split that was found for one size of micro-batch and one number of replicas.
pub struct Candidate {
    pub document: Value,
    pub setup: Setup,
    pub plans: Vec<Plan>,
    /// This is the time of an update, as planned or else as measured.
    pub seconds: f64,
    pub was_run: bool,
    pub has_same_bits: bool,
}

pub struct Search<'a> {
    pub job: &'a Job,
    /// This is the job as it was given.
    pub original: &'a Setup,
    /// The job's config had this many replicas, even if these devices cannot share them.
    pub original_replicas: usize,
    pub replica_counts: Vec<usize>,
}

impl Candidate {
    /// Returns the time with its prices. The lowest wins.
    pub fn score(&self) -> f64 {
        let is_tight = self.stages() > 1 && self.setup.origin.is_of_a_gpu && !self.was_run;
        let bits = if self.has_same_bits { 1.0 } else { PRICE_OF_OTHER_BITS };
        self.seconds * bits * if is_tight { PRICE_OF_A_PIPELINE } else { 1.0 }
    }

    /// Returns about the share of its time that goes to waiting and to recomputing.
    fn lost_share(&self) -> f64 {
        let plan = &self.plans[0];
        1.0 - (1.0 - idle_share(plan)) / (1.0 + plan.recomputed_share() / 3.0)
    }

    pub fn stages(&self) -> usize {
        self.setup.split.devices.len() / self.setup.split.replicas
    }
}

impl Search<'_> {
    /// Returns the candidates that fit, the best first. With `recuts`, it also tries other sizes.
    pub fn candidates(&self, first: Size, recuts: bool) -> Result<Vec<Candidate>> {
        let (mut candidates, mut known, mut next) = (Vec::new(), Vec::new(), vec![first.clone()]);
        if recuts {
            next.extend(first.neighbours(self.job, &[])?);
        }
        while !next.is_empty() {
            // Many small micro-batches take long to plan, and help only against waiting or recomputing.
            next.sort_by_key(|size| Reverse(size.work().rows));
            for size in &next {
                known.push(size.work().rows);
                let best =
                    candidates.iter().min_by(|a: &&Candidate, b| a.score().total_cmp(&b.score()));
                if size.work().rows < first.work().rows
                    && best.is_some_and(|best| best.lost_share() < NEGLIGIBLE_SHARE)
                {
                    continue;
                }
                // A replica without a micro-batch would only wait.
                let most = size.work().micro_batches.max(self.replica_counts[0]);
                for &replicas in self.replica_counts.iter().filter(|&&replicas| replicas <= most) {
                    candidates.extend(self.candidate(size, size.setup.laid_out_anew(replicas)?)?);
                }
            }
            candidates.sort_by(|a, b| a.score().total_cmp(&b.score()));
            // Estimates take no time, so the search follows the best size. Until one fits, that is the least.
            let best_rows = candidates.first().map(|best| best.setup.workloads[0].rows);
            let best_rows = best_rows.or(known.iter().copied().min());
            let best = next.iter().find(|size| Some(size.work().rows) == best_rows);
            next = match best
                .filter(|_| recuts && (self.original.origin.is_estimated || candidates.is_empty()))
            {
                Some(best) => best.neighbours(self.job, &known)?,
                None => Vec::new(),
            };
        }
        let mut best = candidates.first().map_or(0.0, Candidate::score);
        for candidate in candidates.iter_mut().filter(|it| it.stages() > 1).take(REFINED_CANDIDATES)
        {
            if candidate.score() * (1.0 - candidate.lost_share() + NEGLIGIBLE_SHARE) < best {
                self.refine(candidate)?;
                best = best.min(candidate.score());
            }
        }
        // The config's own placement may have more logical devices than any that the search tries.
        let own = &self.original.split;
        if self.replica_counts.contains(&own.replicas) {
            let setup =
                first.setup.laid_out_anew(own.replicas)?.with_placement(own.placement.clone());
            candidates.extend(self.candidate(&first, setup)?);
        }
        candidates.sort_by(|a, b| a.score().total_cmp(&b.score()));
        let mut seen = std::collections::BTreeSet::new();
        candidates.retain(|it| seen.insert((it.setup.workloads[0].rows, it.setup.split.replicas)));
        Ok(candidates)
    }

    /// Tells whether any number of replicas fits. Fewer replicas have more memory each, so they come first.
    pub fn fits(&self, size: &Size) -> Result<bool> {
        for &replicas in &self.replica_counts {
            if size.setup.laid_out_anew(replicas)?.fitting_plans()?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn candidate(
        &self,
        Size { document, .. }: &Size,
        mut setup: Setup,
    ) -> Result<Option<Candidate>> {
        let has_same_bits = setup.split.replicas == self.original_replicas
            && setup.workloads[0].rows == self.original.workloads[0].rows;
        let plans = setup.fitting_plans()?;
        Ok(plans.map(|plans| Candidate {
            document: document.clone(),
            seconds: plans[0].seconds(),
            setup,
            plans,
            was_run: false,
            has_same_bits,
        }))
    }

    /// Gives the candidate the fastest placement that the runtime finds.
    fn refine(&self, candidate: &mut Candidate) -> Result<()> {
        let (setup, work) = (&candidate.setup, &candidate.setup.workloads[0]);
        let budgets = |placement: &_| setup.signed_budgets(placement);
        for placement in
            setup.split.tune(&setup.model, &work.graph, work.micro_batches, work.rows, budgets)?
        {
            let mut setup = candidate.setup.with_placement(placement);
            // Validation has to fit too.
            let Some(plans) = setup.fitting_plans()? else { continue };
            if plans[0].seconds() < candidate.seconds {
                (candidate.seconds, candidate.setup, candidate.plans) =
                    (plans[0].seconds(), setup, plans);
            }
            break;
        }
        Ok(())
    }
}

//! Fits a measured split to the memory: its budgets, and its placement if the config leaves that open.

use anyhow::Result;
use baton_runtime::{Error, Placement, Plan, Recompute};
use bytesize::ByteSize;
use tracing::{info, warn};

use super::memory::Need;
use super::{Setup, machine, predicted_bytes, refusal};
use crate::task::Workload;

/// Past this many micro-batches a search takes seconds, so equal parts that fit are not improved on.
const MOST_MICRO_BATCHES_TO_COMPARE: usize = 4096;

impl Setup {
    /// Fits the split and returns its plans, one for each workload, or a refusal that says what would fit.
    pub fn checked_plans(&mut self) -> Result<Vec<Plan>> {
        let Some(plans) = self.fit()? else { return Err(refusal::explain(self)?) };
        self.check_memory(&plans)?;
        let share = plans[0].recomputed_share();
        if share > 0.0 {
            let lift = refusal::lift_of_recomputation(self, share)?;
            let lift = lift.map(|set| format!(". {set} lifts that")).unwrap_or_default();
            info!("{:.0}% of the forward passes run twice, to save memory{lift}", 100.0 * share);
        }
        Ok(plans)
    }

    /// Does the same without a word, and returns `None` in place of a refusal.
    pub fn fitting_plans(&mut self) -> Result<Option<Vec<Plan>>> {
        Ok(self.fit()?.filter(|plans| self.check_memory(plans).is_ok()))
    }

    /// Returns this setup with that many replicas, whose layers are balanced over a logical device for
    /// each physical one. It has no proportions, and recomputes only as it must.
    pub fn laid_out_anew(&self, replicas: usize) -> Result<Self> {
        let stages = self.split.devices.len() / replicas;
        let mut setup =
            self.with_placement(Placement::balanced_by(&self.model, &self.split.costs, stages)?);
        (setup.split.replicas, setup.split.recompute) = (replicas, Recompute::Auto);
        setup.memory.proportions.clear();
        setup.may_move_layers = true;
        Ok(setup)
    }

    pub fn with_placement(&self, placement: Placement) -> Self {
        let mut setup = self.clone();
        (setup.split.placement, setup.memory.needs, setup.may_move_layers) =
            (placement, None, false);
        setup
    }

    /// Returns the total of a device that runs the whole model alone, if the smallest one can without
    /// recomputing.
    pub fn bytes_on_one_device(&self) -> Result<Option<u64>> {
        let mut alone = self.laid_out_anew(self.split.devices.len())?;
        alone.memory.hardware.keep_the_smallest();
        (alone.split.devices, alone.split.replicas) = (alone.memory.hardware.devices.clone(), 1);
        (alone.split.recompute, alone.may_move_layers) = (Recompute::Never, false);
        alone.fitting_plans()?.map(|plans| Ok(alone.totals(&plans)?[0].total_bytes)).transpose()
    }

    /// Returns the budgets that a search counts on for a placement, which are below zero where even its
    /// weights do not fit. Shared memory is cut into equal parts.
    pub fn signed_budgets(&self, placement: &Placement) -> Vec<i64> {
        let Self { model, split, memory, .. } = &self.with_placement(placement.clone());
        memory.allowances(model, split).into_iter().flatten().map(|it| it.budget()).collect()
    }

    /// Returns each logical device's temporary bytes in the leanest plans and in the fastest.
    pub fn needs(&self) -> Result<Vec<Need>> {
        let mut unlimited = self.clone();
        unlimited.split.budgets = None;
        let most = predicted_bytes(&unlimited.plans()?.expect("there is no limit"));
        Ok(self
            .least_budgets()?
            .into_iter()
            .zip(most)
            .map(|(least, most)| Need { least, most })
            .collect())
    }

    pub(super) fn least_budgets(&self) -> Result<Vec<u64>> {
        let mut all = vec![0; self.split.placement.device_count()];
        for Workload { graph, micro_batches, rows, .. } in &self.workloads {
            let least = self.split.least_budgets(&self.model, graph, *micro_batches, *rows)?;
            all.iter_mut().zip(least).for_each(|(all, least)| *all = least.max(*all));
        }
        Ok(all)
    }

    /// Warns where a plan's figures may not be what they are taken for. `is_for_renting` says that the
    /// reader surely has GPUs in mind.
    pub fn warn_of_limits(&self, plans: &[Plan], is_for_renting: bool) -> Result<()> {
        if self.split.costs.is_spoiled() {
            warn!(
                "other programs kept this machine busy while the layers were timed. The times are rough, and are not kept"
            );
        }
        let (totals, is_on_cards) = (self.totals(plans)?, self.memory.is_on_cards());
        let size_of = |limit: u64| match self.memory.device_memory {
            Some(size) if !is_on_cards => size.min(limit),
            _ => limit,
        };
        let past = totals.iter().filter(|it| it.total_bytes > size_of(it.limit_bytes));
        let past = past.max_by_key(|it| it.total_bytes);
        if let Some(device) = past {
            warn!(
                "physical device {} takes {} in all, which is past a card of {}. --device-memory is for each \
                 logical device, and --gpu-memory for each card",
                device.index,
                ByteSize(device.total_bytes),
                ByteSize(size_of(device.limit_bytes))
            );
        }
        let cards = self.split.devices.len();
        if is_on_cards && totals.len() < cards {
            warn!(
                "the config's placement uses only {} of the {cards} cards, and the figures are for those. \
                 --replicas or `baton tune` puts the others to work",
                totals.len()
            );
        }
        let has_the_cores = totals.len() * self.options.threads <= machine::cores();
        if !self.origin.is_of_a_gpu
            && (is_for_renting || is_on_cards || past.is_some() || !has_the_cores)
        {
            warn!(
                "these are CPU figures, in {}, and say little of a GPU's time or memory. For cards, give --gpu NAME or --costs FILE",
                self.origin.precision
            );
        }
        Ok(())
    }

    fn fit(&mut self) -> Result<Option<Vec<Plan>>> {
        if let Some(plans) = self.share_memory()? {
            return Ok(Some(plans));
        }
        if !self.may_move_layers {
            return Ok(None);
        }
        let workloads = self.workloads.iter().map(|it| (&*it.graph, it.micro_batches, it.rows));
        let budgets = |placement: &Placement| self.signed_budgets(placement);
        let found =
            self.split.fitting_placement(&self.model, &Vec::from_iter(workloads), budgets)?;
        let Some(placement) = found else { return Ok(None) };
        self.split.placement = placement;
        self.share_memory()
    }

    /// Sets the budgets. Memory that logical devices share goes by need, once equal parts are tight.
    pub(super) fn share_memory(&mut self) -> Result<Option<Vec<Plan>>> {
        let equal = self.plans_by(None)?;
        let is_roomy = equal.as_ref().is_some_and(|plans| {
            let mut devices =
                predicted_bytes(plans).into_iter().zip(self.split.budgets.iter().flatten());
            devices.all(|(peak, budget)| peak <= budget / 2)
                && plans.iter().all(|plan| plan.recomputed_share() == 0.0)
        });
        let will_do = equal.is_some()
            && self.workloads.iter().any(|it| it.micro_batches > MOST_MICRO_BATCHES_TO_COMPARE);
        if is_roomy || will_do || !self.memory.is_shared(&self.model, &self.split)? {
            return Ok(equal);
        }
        let equal_budgets = self.split.budgets.clone();
        let by_need = self.plans_by(Some(self.needs()?))?;
        let seconds = |plans: &Option<Vec<Plan>>| {
            plans.as_ref().map_or(f64::INFINITY, |plans| plans[0].seconds())
        };
        if seconds(&equal) >= seconds(&by_need) {
            return Ok(by_need);
        }
        (self.memory.needs, self.split.budgets) = (None, equal_budgets);
        Ok(equal)
    }

    fn plans_by(&mut self, needs: Option<Vec<Need>>) -> Result<Option<Vec<Plan>>> {
        self.memory.needs = needs;
        self.split.budgets = Some(self.memory.budgets(&self.model, &self.split)?);
        let allowances = self.memory.allowances(&self.model, &self.split)?;
        if allowances.iter().any(|it| it.budget() < 0) { Ok(None) } else { self.plans() }
    }

    /// Makes one plan for each workload, unless one does not fit the budgets.
    fn plans(&self) -> Result<Option<Vec<Plan>>> {
        let plan = |work: &Workload| {
            Plan::new(&self.model, &self.split, &work.graph, work.micro_batches, work.rows)
        };
        match self.workloads.iter().map(plan).collect() {
            Err(Error::DoesNotFit { .. }) => Ok(None),
            plans => Ok(Some(plans?)),
        }
    }

    fn check_memory(&self, plans: &[Plan]) -> Result<()> {
        match self.holds_to_the_memory {
            true => self.memory.check_machine(&self.model, &self.split, &predicted_bytes(plans)),
            false => Ok(()),
        }
    }
}

//! Seeded random nets under random splits. `BATON_TEST_SEEDS=1000..5000` picks other seeds.

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use baton_runtime::{
    Batch, Error, Options, Plan, Profiler, Recompute, Schedule, Split, UpdateReport,
};
use rand::Rng;

use crate::support::draw::Draw;
use crate::support::*;

/// Runs every case, and then names the seeds of those that failed.
pub fn for_each_seed(default: Range<u64>, mut case: impl FnMut(u64)) {
    let seeds = std::env::var("BATON_TEST_SEEDS").map_or(default, |range| {
        let (start, end) = range.split_once("..").expect("a range such as 0..100");
        start.parse().unwrap()..end.parse().unwrap()
    });
    let fails = |&seed: &u64| catch_unwind(AssertUnwindSafe(|| case(seed))).is_err();
    let failed: Vec<_> = seeds.filter(fails).take(10).collect();
    assert!(failed.is_empty(), "the seeds {failed:?} fail");
}

/// Draws a net, a split that fits, and three updates of ragged micro-batches.
pub fn problem(seed: u64) -> (Net, Split, Vec<Vec<Batch>>) {
    let mut draw = Draw::new(seed);
    let net = draw.net(9);
    let mut split = draw.split(&net, 5);
    let count = draw.random.random_range(1..=8);
    if draw.random.random_bool(0.75) {
        let model = net.model(&Arc::default());
        draw.tighten(&mut split, |split| Plan::new(&model, split, "train", count, 1));
    }
    let update = |number: u64| {
        let rows: Vec<_> = (0..count).map(|_| draw.random.random_range(1..=4)).collect();
        batches(3 * seed + number, &rows)
    };
    let updates = (0..3).map(update).collect();
    (net, split, updates)
}

/// Returns, for each layer that ran twice, how it did, and whether for every micro-batch.
fn second_passes(report: &UpdateReport, micro_batches: usize) -> Vec<(&'static str, bool)> {
    let again =
        report.timeline.iter().filter(|span| ["recompute", "replay"].contains(&span.action));
    let count = |layer| again.clone().filter(|span| &span.layer == layer).count();
    again.clone().map(|span| (span.action, count(&span.layer) == micro_batches)).collect()
}

#[test]
fn every_split_gives_the_loss_and_gradients_of_plain_autograd() {
    let mut seen = BTreeSet::new();
    for_each_seed(0..300, |seed| {
        let (net, split, updates) = problem(seed);
        let options = changed(Options::default(), |options| options.traced_updates = u64::MAX);
        let mut rig = Rig::with_options(&net, split, &options);
        for batches in &updates[..2] {
            seen.extend(second_passes(&rig.check_update(batches), batches.len()));
        }
    });
    let all = [("recompute", false), ("recompute", true), ("replay", false), ("replay", true)];
    assert_eq!(seen, all.into());
}

#[test]
fn every_split_gives_the_outputs_of_the_plain_model() {
    for_each_seed(1000..1050, |seed| {
        let (net, split, updates) = problem(seed);
        let split = changed(split, |split| split.budgets = None);
        Rig::new(&net, split).check_evaluation(&updates[0]);
    });
}

#[test]
fn every_split_gives_the_same_bits_with_dropout_and_clipping() {
    for_each_seed(2000..2150, |seed| {
        let (net, split, updates) = problem(seed);
        let options = changed(Options::default(), |options| options.seed = seed);
        let run = |split| {
            let mut rig = Rig::with_options(&net, split, &options);
            rig.optimizer.max_gradient_norm = Some(0.05);
            let reports = rig.train(updates.clone()).unwrap();
            let figures =
                |report: &UpdateReport| [report.loss, report.gradient_norm].map(f64::to_bits);
            (reports.iter().map(figures).collect::<Vec<_>>(), bits(&rig.weights()))
        };
        assert_eq!(run(split), run(net.unsplit()));
    });
}

#[test]
fn the_planner_keeps_to_the_budgets_or_says_that_nothing_fits() {
    let mut outcomes = BTreeSet::new();
    for_each_seed(11820..11850, |seed| {
        let _watchdog = Watchdog::start();
        let mut draw = Draw::new(seed);
        let net = draw.net(30);
        let (model, mut split) = (net.model(&Arc::default()), draw.split(&net, 10));
        let count = draw.random.random_range(1..=16);
        let budgets = draw.budgets(&Plan::new(&model, &split, "train", count, 1).unwrap());
        split.budgets = Some(budgets.clone());
        let seconds = |choice: (Schedule, Recompute)| {
            let split = changed(split.clone(), |split| (split.schedule, split.recompute) = choice);
            match Plan::new(&model, &split, "train", count, 1) {
                Ok(plan) => {
                    assert!(
                        plan.peak_bytes().iter().zip(&budgets).all(|(peak, most)| peak <= most)
                    );
                    plan.seconds()
                }
                Err(Error::DoesNotFit { device, needed, budget }) => {
                    assert!(needed > budget && budget == budgets[device]);
                    f64::INFINITY
                }
                Err(other) => panic!("{other}"),
            }
        };
        let [auto, named @ ..] = SCHEDULES.map(|schedule| seconds((schedule, split.recompute)));
        assert!(named.iter().all(|&named| auto <= named), "{auto} against {named:?}");
        let modes = [Recompute::Auto, Recompute::Always, Recompute::Never, Recompute::Replay];
        let [auto_fits, named @ ..] = modes.map(|mode| seconds((split.schedule, mode)).is_finite());
        assert!(auto_fits || named == [false; 3], "only {named:?} fit");
        outcomes.insert(auto.is_finite());
    });
    assert_eq!(outcomes.len(), 2, "some budgets should fit, and some not");
}

#[test]
fn with_measured_costs_no_device_allocates_more_than_its_plan_says() {
    for_each_seed(3000..3150, |seed| {
        let mut draw = Draw::new(seed);
        let net = draw.net(9);
        let (model, mut split) = (Arc::new(net.model(&Arc::default())), draw.split(&net, 5));
        let count = draw.random.random_range(1..=8);
        let largest = indexed(&batches(seed, &[4])).remove(0);
        let profiler = Profiler::new(tch::Device::Cpu, Options::default());
        split.costs = profiler.measure(&model, "train", [largest.clone(), largest], count).unwrap();
        draw.tighten(&mut split, |split| Plan::new(&model, split, "train", count, 4));

        let mut rig = Rig::new(&net, split);
        let rows: Vec<_> = (0..count).map(|_| draw.random.random_range(3..=4)).collect();
        rig.train([batches(seed, &vec![4; count]), batches(seed, &rows)]).unwrap();
        let predicted = rig.pipeline.predicted_bytes();
        let peaks = rig.pipeline.peak_bytes();
        assert!(
            peaks.iter().zip(&predicted).all(|(peak, most)| peak <= most),
            "{peaks:?} {predicted:?}"
        );
        assert!(peaks.iter().any(|&peak| peak > 0));
    });
}

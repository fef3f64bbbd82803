//! The code that a GPU takes, CUDA graphs included, with the CPU's numbers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use baton_runtime::{Batch, Options, Plan, Profiler, Recompute, Split};
use rand::Rng;
use tch::{Device, Kind, Tensor};

use crate::random_graphs::for_each_seed;
use crate::support::draw::Draw;
use crate::support::*;

const PLAINLY: &str = "without a CUDA graph";

/// Trains, with a forward run between the updates. Returns how many passes were replayed, once all
/// results have been found equal to those without graphs.
#[track_caller]
fn replays(net: &Net, split: &Split, options: &Options, updates: &[Vec<Batch>]) -> u64 {
    let net = net.clone().without_notes();
    let [plain, replayed] = [false, true].map(|cuda_graphs| {
        let split = changed(split.clone(), |split| split.cuda_graphs = cuda_graphs);
        let (mut rig, mut results) = (Rig::with_options(&net, split, options), Tensors::new());
        rig.optimizer.max_gradient_norm = Some(0.05);
        for (call, updates) in updates.chunks(2).enumerate() {
            let reports = rig.train(updates.to_vec()).unwrap();
            let losses: Vec<_> = reports.iter().map(|report| report.loss as f32).collect();
            results.insert(format!("losses {call}"), Tensor::from_slice(&losses));
            let name = net.layers.last().unwrap().outputs.last().unwrap();
            for (index, outputs) in rig.evaluate(&updates[0]).unwrap().iter().enumerate() {
                let output = outputs.field(name).unwrap().to_kind(Kind::Float);
                results.insert(format!("output {call} {index}"), output);
            }
        }
        results.extend(rig.weights());
        (bits(&results), rig.pipeline.replayed_passes())
    });
    assert!(plain.0 == replayed.0, "replay gives other bits");
    assert_eq!(plain.1, 0);
    replayed.1
}

fn even_updates() -> Vec<Vec<Batch>> {
    (0..4).map(|seed| batches(seed, &[3; 4])).collect()
}

/// Builds a net of a dense layer, then `odd`, then another dense layer.
fn around(odd: Node) -> Net {
    let layers = vec![dense("first", "x -> x"), odd, dense("last", "x -> x")];
    Net::summed(layers, squared_error("x y"))
}

#[test]
fn without_graphs_it_passes_the_tests_of_numbers_and_memory() {
    let of_shared_generator = "disturb_no_random_numbers";
    let modules = ["random_graphs::every", "random_graphs::with", "same_bits::", "replicas::"];
    rehearse(
        &[&modules[..], &["dataflow::", "optimizers::", "--skip", of_shared_generator]].concat(),
    );
}

#[test]
fn replay_gives_the_bits_of_launching_for_any_net_and_split() {
    as_on_a_gpu(|| {
        let mut replayed = 0;
        let refusals = warnings_with(PLAINLY, || {
            for_each_seed(4000..4100, |seed| {
                let mut draw = Draw::new(seed);
                let net = draw.net(7);
                let split = replicated(&draw.split(&net, 4), 1 + usize::from(seed % 3 == 0));
                let count = draw.random.random_range(1..=5);
                let update = |number: u64| {
                    let rows: Vec<_> =
                        (0..count).map(|_| draw.random.random_range(2..=3)).collect();
                    batches(4 * seed + number, &rows)
                };
                let updates: Vec<_> = (0..4).map(update).collect();
                replayed += replays(&net, &split, &Options::default(), &updates);
            });
        });
        assert!(replayed > 5000, "only {replayed} passes were replayed");
        // Some layers drop or detach an input.
        assert!(refusals.iter().all(|line| line.contains("gets no gradient")), "{refusals:#?}");
    });
}

#[test]
fn every_pass_is_replayed_from_the_second_sight_of_its_shape_on() {
    as_on_a_gpu(|| {
        let net = chain(2, 0.5);
        for compute in [Kind::Float, Kind::BFloat16] {
            let options = changed(Options::default(), |options| options.compute = compute);
            for (recompute, passes) in [(Recompute::Never, 3), (Recompute::Always, 4)] {
                let split = changed(net.split(&[0, 1]), |split| split.recompute = recompute);
                // Two layers and the loss in 16 micro-batches, and the layers in 8 forward runs.
                let (first, evaluated) = (if passes == 3 { 3 } else { 1 }, 2 * (8 - 1));
                let trained = 3 * (16 * passes - first);
                assert_eq!(replays(&net, &split, &options, &even_updates()), trained + evaluated);
            }
        }
    });
}

#[test]
fn a_layer_whose_first_replay_differs_runs_plainly_and_one_line_says_so() {
    as_on_a_gpu(|| {
        // No graph holds what the host writes into a tensor.
        let odd = Node::new("odd", "x -> x", |ops, inputs| {
            vec![ops.linear(&inputs[0], "weight", None) * Tensor::from_slice(&[2.0_f32])]
        });
        let net = around(odd.with("weight", &[WIDTH, WIDTH]));
        let said = warnings_with(PLAINLY, || {
            assert!(replays(&net, &net.unsplit(), &Options::default(), &even_updates()) > 0);
        });
        assert_eq!(said.len(), 1, "{said:?}");
        assert_mentions(&said[0], &["odd[0]", "its first replay differs from the plain pass"]);
    });
}

#[test]
fn a_layer_that_reads_values_runs_plainly_and_one_line_says_so() {
    as_on_a_gpu(|| {
        let net = around(Node::new("odd", "x -> x", |_, inputs| {
            vec![&inputs[0] / inputs[0].abs().max().double_value(&[])]
        }));
        let said = warnings_with(PLAINLY, || {
            assert!(
                replays(&net, &net.split(&[0, 1, 0]), &Options::default(), &even_updates()) > 0
            );
        });
        assert_eq!(said.len(), 1, "{said:?}");
        assert_mentions(&said[0], &["odd[0]", "it reads a tensor's values on the host"]);
    });
}

#[test]
fn a_layer_that_keeps_tensors_runs_plainly_and_keeps_each_once() {
    as_on_a_gpu(|| {
        let said = warnings_with(PLAINLY, || crate::generation::check_running_sums(true));
        assert!(!said.is_empty());
        said.iter().for_each(|line| assert_mentions(line, &["it keeps tensors between calls"]));
    });
}

#[test]
fn a_replayed_layer_no_longer_runs_its_own_code() {
    as_on_a_gpu(|| {
        static CALLS: AtomicUsize = AtomicUsize::new(0);
        let counted = Node::new("counted", "x -> x", |_, inputs| {
            CALLS.fetch_add(1, Ordering::Relaxed);
            vec![inputs[0].sin()]
        });
        let net = around(counted).without_notes();
        let split = changed(net.unsplit(), |split| split.cuda_graphs = true);
        Rig::new(&net, split).train(even_updates()).unwrap();
        // At first sight, then for the comparison and for the capture.
        assert_eq!(CALLS.load(Ordering::Relaxed), 3);
    });
}

#[test]
fn graphs_take_only_the_memory_that_the_budgets_leave() {
    as_on_a_gpu(|| {
        let net = chain(2, 0.5).without_notes();
        let (model, mut split) = (Arc::new(net.model(&Arc::default())), net.split(&[0, 1]));
        let example = indexed(&batches(0, &[3])).remove(0);
        let profiler = Profiler::new(Device::Cpu, Options::default());
        split.costs = profiler.measure(&model, "train", [example.clone(), example], 4).unwrap();
        let peaks =
            |split: &Split| Plan::new(&model, split, "train", 4, 3).unwrap().peak_bytes().to_vec();
        let plain = peaks(&split);
        split.cuda_graphs = true;
        let budgets = vec![plain[0] + 1000, 1 << 30];
        split.budgets = Some(budgets.clone());
        let predicted = peaks(&split);
        assert!(predicted[0] == budgets[0] && (plain[1] + 1..budgets[1]).contains(&predicted[1]));

        let mut rig = Rig::new(&net, split);
        let said = warnings_with(PLAINLY, || drop(rig.train(even_updates()).unwrap()));
        assert_eq!(said.len(), 1, "{said:?}");
        assert_mentions(&said[0], &["logical device 0", "no room"]);
        assert_eq!(rig.pipeline.replayed_passes(), 2 * 3 * 15);
        assert!(rig.pipeline.peak_bytes().iter().zip(predicted).all(|(&peak, most)| peak <= most));
    });
}

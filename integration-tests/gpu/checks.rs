//! Holds the checks of `gpu-check`. Each takes the device, so that `make test` rehearses them on the
//! CPU.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use baton_runtime::{
    Options, Pipeline, Placement, Plan, ProcessGroup, Profiler, Recompute, Rendezvous, Split,
};
use baton_stages::frozen_in_time;
use baton_stages::frozen_in_time::Negatives;
use baton_torch_ext::device::counts_launches;
use tch::{Device, Kind, Tensor};

use crate::golden_model::{self as golden, assert_close, expected, micro_batches, tiny, train};

/// A check is a description and the function that runs it.
pub type Check = (&'static str, fn(Device));

pub const ALL: [Check; 11] = [
    ("the golden numbers in f32", golden_numbers),
    ("the golden gradients in f16", |device| half_precision(device, Kind::Half, 2e-2)),
    ("the golden gradients in bf16", |device| half_precision(device, Kind::BFloat16, 1e-1)),
    ("the golden numbers with CUDA graphs", with_graphs),
    ("eight logical devices on one", eight_logical_devices),
    ("a pipeline with the CPU", |device| two_devices([Device::Cpu, device])),
    ("a pipeline with the CPU, in two ranks", two_ranks_with_the_cpu),
    ("a replica on the CPU", replicas),
    ("clips of many tokens", many_tokens),
    ("budgets", |device| budgets(device, device)),
    ("budgets, in a pipeline with the CPU", |device| budgets(Device::Cpu, device)),
];

const LOSSES: [(Negatives, &str); 2] =
    [(Negatives::MicroBatch, "micro_batch"), (Negatives::Batch, "batch")];

fn split(logical: usize, devices: &[Device]) -> Split {
    let model = frozen_in_time::model(&tiny(Negatives::Batch)).unwrap();
    Split::new(Placement::balanced(&model, logical).unwrap(), devices.to_vec())
}

/// Checks the first gradients and the losses of six updates, for both kinds of negatives. It returns
/// how many passes were replayed.
fn check_training(split: &Split, group: &ProcessGroup) -> u64 {
    let mut replayed = 0;
    for (negatives, key) in LOSSES {
        let mut pipeline = golden::pipeline(&tiny(negatives), split.clone(), Kind::Float, group);
        let first = train(&mut pipeline, 1, 3);
        let gradients = pipeline.gradients().unwrap();
        assert_eq!(gradients.len(), if group.rank() == 0 { 102 } else { 0 });
        for (name, gradient) in gradients {
            assert_close(&gradient, &expected(&format!("{key}/grad/{name}")), &name);
        }
        let losses = Tensor::cat(&[first.view([1]), train(&mut pipeline, 5, 3)], 0);
        assert_close(&losses, &expected(&format!("{key}/adamw_losses")), key);
        replayed += pipeline.replayed_passes();
    }
    replayed
}

fn golden_numbers(device: Device) {
    let (split, group) = (split(1, &[device]), ProcessGroup::default());
    let pipeline = golden::pipeline(&tiny(Negatives::Batch), split.clone(), Kind::Float, &group);
    golden::check_embeddings(pipeline);
    check_training(&split, &group);
}

fn half_precision(device: Device, compute: Kind, share: f64) {
    let config = tiny(Negatives::Batch);
    let pipeline =
        golden::pipeline(&config, split(1, &[device]), compute, &ProcessGroup::default());
    golden::check_half_precision(pipeline, share);
}

fn with_graphs(device: Device) {
    for (logical, recompute) in [(1, Recompute::Never), (4, Recompute::Always)] {
        let mut split = split(logical, &[device]);
        (split.cuda_graphs, split.recompute) = (true, recompute);
        let replayed = check_training(&split, &ProcessGroup::default());
        assert_eq!(replayed > 0, counts_launches(device), "{replayed} passes were replayed");
    }
}

fn eight_logical_devices(device: Device) {
    for recompute in [Recompute::Never, Recompute::Always, Recompute::Replay] {
        let mut split = split(8, &[device]);
        split.recompute = recompute;
        check_training(&split, &ProcessGroup::default());
    }
}

/// Trains with four logical devices on two, so that tensors cross in both directions.
pub fn two_devices(devices: [Device; 2]) {
    check_training(&split(4, &devices), &ProcessGroup::default());
}

/// Runs the check of [`two_devices`] as one of two ranks. Two that have GPUs must be processes, since
/// NCCL can deadlock between the threads of one.
pub fn as_rank(mut rendezvous: Rendezvous, devices: [Device; 2]) {
    rendezvous.timeout = Duration::from_secs(60);
    let group = ProcessGroup::join(rendezvous).unwrap();
    check_training(&split(4, &devices), &group);
    group.finish().unwrap();
}

/// Gloo carries all that has a CPU at one end, so these ranks can be threads.
fn two_ranks_with_the_cpu(device: Device) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::scope(|scope| {
        for (rank, listener) in [Some(listener), None].into_iter().enumerate() {
            let mut rendezvous = Rendezvous::new(rank, 2, "127.0.0.1", port);
            rendezvous.listener = listener;
            scope.spawn(move || as_rank(rendezvous, [Device::Cpu, device]));
        }
    });
}

fn replicas(device: Device) {
    let mut split = split(1, &[device, Device::Cpu]);
    split.replicas = 2;
    check_training(&split, &ProcessGroup::default());
}

/// Beyond 256 tokens a GPU attends group by group, which the golden clips are too small for.
fn many_tokens(device: Device) {
    let mut config = tiny(Negatives::Batch);
    (config.video.image_size, config.video.patch_size) = (24, 2);
    let [expected, got] = [Device::Cpu, device].map(|device| {
        let model = frozen_in_time::model(&config).unwrap();
        let split = Split::new(Placement::balanced(&model, 1).unwrap(), vec![device]);
        let mut pipeline = Pipeline::new(model, split, &Options::default()).unwrap();
        let loss = train(&mut pipeline, 1, 3).double_value(&[]);
        assert!(loss > 0.0 || !golden::has_numbers());
        pipeline.gradients().unwrap()
    });
    expected.iter().for_each(|(name, expected)| assert_close(&got[name], expected, name));
}

/// With three quarters of what keeping everything takes, the plan recomputes and the peaks obey.
/// Costs are measured on `device`, and so hold only there.
fn budgets(first: Device, device: Device) {
    let devices = if first == device { vec![device] } else { vec![first, device] };
    let (config, mut split) = (tiny(Negatives::Batch), split(2, &devices));
    let (model, batches) =
        (Arc::new(frozen_in_time::model(&config).unwrap()), micro_batches(12, 2));
    let tokens = |batch: &&baton_runtime::Batch| batch.field("token_ids").unwrap().numel();
    let largest = batches.iter().max_by_key(tokens).unwrap();
    let examples = [largest.clone(), largest.clone()];
    split.costs = Profiler::new(device, Options::default())
        .measure(&model, frozen_in_time::TRAIN, examples, 12)
        .unwrap();
    let plan = |split: &Split| Plan::new(&model, split, frozen_in_time::TRAIN, 12, 1).unwrap();
    let budgets: Vec<u64> = plan(&split).peak_bytes().iter().map(|peak| peak * 3 / 4).collect();
    split.budgets = Some(budgets.clone());
    assert!(plan(&split).recomputed_share() > 0.0);

    let mut pipeline = golden::pipeline(&config, split, Kind::Float, &ProcessGroup::default());
    assert_close(&train(&mut pipeline, 6, 12), &expected("batch/adamw_losses"), "the losses");
    for (&peak, budget) in pipeline.peak_bytes().iter().zip(budgets).skip(devices.len() - 1) {
        assert!((budget / 4..=budget).contains(&peak), "a peak of {peak} in a budget of {budget}");
    }
}

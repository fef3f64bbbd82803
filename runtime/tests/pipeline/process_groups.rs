//! Pipelines that span ranks. Each rank is a thread here, and all talk over Gloo on loopback, which
//! is used as NCCL must be: in order, with no tags and no buffer.

use std::net::TcpListener;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use baton_runtime::{Batch, Error, Options, Pipeline, ProcessGroup, Rendezvous, Result, Split};
use tch::{Device, Kind, Tensor};

use crate::failures::{PLACE, faulty, updates_with_a_fault};
use crate::random_graphs::problem;
use crate::support::*;

const PATIENT: Duration = Duration::from_secs(100);
/// The ranks must also meet within this, on a machine that is busy with other tests.
const IMPATIENT: Duration = Duration::from_secs(4);

/// Runs `body` for the first `present` ranks of a process group of `size`.
fn some_ranks<T: Send>(
    present: usize,
    size: usize,
    timeout: Duration,
    body: impl Fn(Result<ProcessGroup>) -> T + Sync,
) -> Vec<T> {
    let _watchdog = Watchdog::start();
    let mut listener = Some(TcpListener::bind("127.0.0.1:0").unwrap());
    let port = listener.as_ref().unwrap().local_addr().unwrap().port();
    thread::scope(|scope| {
        let start = |rank| {
            let mut rendezvous = Rendezvous::new(rank, size, "127.0.0.1", port);
            (rendezvous.listener, rendezvous.timeout) = (listener.take(), timeout);
            scope.spawn(|| body(ProcessGroup::join(rendezvous)))
        };
        let threads: Vec<_> = (0..present).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn ranks<T: Send>(size: usize, body: impl Fn(&ProcessGroup) -> T + Sync) -> Vec<T> {
    some_ranks(size, size, PATIENT, |group| {
        let group = group.unwrap();
        let result = body(&group);
        group.finish().unwrap();
        result
    })
}

/// Builds one rank's rig. The ranks drive about equal numbers of devices.
pub fn rig(net: &Net, split: Split, options: &Options, group: &ProcessGroup) -> Rig {
    let up_to = |rank: usize| split.devices.len() * rank / group.size();
    let own = up_to(group.rank() + 1) - up_to(group.rank());
    Rig::in_group(net, split, options, group, own)
}

#[test]
fn ranks_give_the_bits_of_one_process_for_any_graph_split_and_number_of_replicas() {
    let compared = ranks(3, |group| {
        let mut compared = 0;
        for seed in 7000..7040 {
            let (net, mut split, updates) = problem(seed);
            split.devices.truncate(split.placement.device_count());
            let split = replicated(&split, 1 + seed as usize % 3);
            let used =
                split.folding(&net.model(&Arc::default())).unwrap().into_iter().max().unwrap() + 1;
            if used * split.replicas != split.devices.len() || split.devices.len() < 3 {
                continue;
            }
            let run = |mut rig: Rig| {
                rig.optimizer.max_gradient_norm = Some(0.05);
                let reports = rig.train(updates.clone()).unwrap();
                let losses: Vec<_> = reports.iter().map(|report| report.loss.to_bits()).collect();
                let name = &net.layers.last().unwrap().outputs[0];
                let outputs = rig.evaluate(&updates[0]).unwrap();
                let outputs =
                    outputs.iter().map(|output| output.field(name).unwrap().to_kind(Kind::Float));
                let outputs = (0..).map(|index: u8| index.to_string()).zip(outputs).collect();
                (losses, bits(&outputs), bits(&rig.weights()))
            };
            let got = run(rig(&net, split.clone(), &Options::default(), group));
            let mut expected = run(Rig::new(&net, replicated(&net.unsplit(), split.replicas)));
            expected.2.retain(|_, _| group.rank() == 0);
            assert_eq!(got, expected, "seed {seed}");
            compared += 1;
        }
        compared
    });
    assert!(compared[0] >= 20, "{compared:?}");
}

#[test]
fn a_rank_needs_only_the_fields_that_its_layers_read() {
    let net = two_towers(0.1);
    let split = replicated(&net.split(&[0, 0, 1, 1]), 2);
    let reads = ranks(4, |group| {
        let mut rig = rig(&net, split.clone(), &Options::default(), group);
        let reads = ["ids", "x"].map(|field| rig.pipeline.reads("train", field).unwrap());
        let only_read = |(index, batch): (usize, Batch)| {
            let read = ["ids", "x"].into_iter().zip(&reads).filter(|(_, reads)| reads[index % 2]);
            read.fold(Batch::new(batch.rows()), |only, (field, _)| {
                only.with(field, batch.field(field).unwrap().copy())
            })
        };
        let whole = batches(0, &[2, 3, 1]);
        let expected = Rig::new(&net, split.clone()).update(&whole).unwrap().loss;
        let parts: Vec<_> = whole.into_iter().enumerate().map(only_read).collect();
        assert_eq!(rig.update(&parts).unwrap().loss, expected);
        reads.concat()
    });
    let (y, n) = (true, false);
    assert_eq!(reads, [[y, n, n, n], [n, n, y, n], [n, y, n, n], [n, n, n, y]]);
}

#[test]
fn a_failure_reaches_every_rank_and_leaves_the_last_whole_update() {
    let faults: [fn(&Tensor) -> Vec<Tensor>; 2] =
        [|_| panic!("out of cheese"), |x| vec![x * f64::NAN]];
    let options = changed(Options::default(), |options| options.check_finite = true);
    ranks(4, |group| {
        // Among replicas, the others are left waiting in a collective.
        for (net, replicas) in faults.into_iter().flat_map(|it| [1, 2, 4].map(|n| (faulty(it), n)))
        {
            let mut split = replicated(&net.split(&[0, 1, 2, 3]), replicas);
            split.devices.truncate(4);
            let mut rig = rig(&net, split, &options, group);
            assert_mentions(&message(rig.train(updates_with_a_fault())), &[PLACE]);
            let mut healthy = Rig::new(&net, replicated(&net.unsplit(), replicas));
            healthy.train(updates_with_a_fault().take(2)).unwrap();
            let weights = bits(&rig.weights());
            assert!(group.rank() > 0 || weights == bits(&healthy.weights()));
        }
    });
}

#[test]
fn a_rank_that_leaves_or_stalls_is_named_by_the_others() {
    let net = chain(3, 0.0);
    let ways = [(false, PATIENT, "rank 1 has left"), (true, IMPATIENT, "rank 1 has stalled")];
    let splits = [net.split(&[0, 1, 2]), replicated(&net.unsplit(), 3)];
    for ((stalls, timeout, expected), split) in
        splits.iter().flat_map(|it| ways.map(|way| (way, it)))
    {
        let together = Barrier::new(3);
        some_ranks(3, 3, timeout, |group| {
            let group = group.unwrap();
            let mut rig = rig(&net, split.clone(), &Options::default(), &group);
            rig.train(updates(0..2)).unwrap();
            together.wait();
            if group.rank() != 1 {
                assert_mentions(&message(rig.train(updates(2..4))), &[expected]);
            } else if !stalls {
                drop((rig, group));
            }
            together.wait();
        });
    }
}

#[test]
fn a_rank_that_never_arrives_is_named() {
    for refusal in some_ranks(2, 3, IMPATIENT, message) {
        assert_mentions(&refusal, &["rank 2 never arrived"]);
    }
}

#[test]
fn ranks_that_disagree_or_would_be_idle_refuse_to_start() {
    let net = chain(2, 0.0);
    let refusal = |split: Split, seed, group: &ProcessGroup, own| {
        let options = changed(Options::default(), |options| options.seed = seed);
        message(Pipeline::in_group(net.model(&Arc::default()), split, &options, group, own))
    };
    ranks(2, |group| {
        let split = net.split(&[0, 1]);
        assert_mentions(
            &refusal(split.clone(), group.rank() as u64, group, 1),
            &["rank 1 has another"],
        );
        assert_mentions(&refusal(split, 0, group, 2), &["drive 4 devices"]);
        let narrow = changed(net.unsplit(), |split| split.devices = vec![Device::Cpu; 2]);
        assert_mentions(&refusal(narrow, 0, group, 1), &["rank 1 would have no layer"]);
    });
}

#[test]
fn exchanges_carry_values_of_any_size_and_fail_when_out_of_step_or_told_to() {
    ranks(3, |group| {
        for length in [0, 400, 460, 470, 480, 100_000] {
            let text = |rank: usize| rank.to_string().repeat(length);
            assert_eq!(group.exchange("text", text(group.rank())).unwrap(), [0, 1, 2].map(text));
        }
    });
    some_ranks(2, 2, PATIENT, |group| {
        let group = group.unwrap();
        assert_mentions(
            &message(group.exchange(["this", "that"][group.rank()], ())),
            &["out of step"],
        );
    });
    some_ranks(2, 2, PATIENT, |group| match group.unwrap() {
        group if group.rank() == 0 => group.fail(Error::Invalid("no such file".to_owned())),
        group => {
            assert!(matches!(group.finish(), Err(Error::Invalid(text)) if text == "no such file"))
        }
    });
}

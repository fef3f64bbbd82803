//! Tests the ranks' use of NCCL: its order, its cost, its settings and its failures.

use super::{Machine, NO_GRAPHS, Outcome};
use crate::support::{Finished, repository};

/// Returns the options for that many ranks, as replicas of that many stages.
fn ranks(replicas: u64, stages: u64) -> String {
    format!(
        "--set pipeline.pipelined_layers=null --set pipeline.num_devices={stages} {NO_GRAPHS} \
         --replicas {replicas} --processes {}",
        replicas * stages
    )
}

fn errors(stderr: &str) -> Vec<&str> {
    stderr.lines().filter(|line| line.starts_with("error: ")).collect()
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn the_replay_catches_a_planted_deadlock() {
    let machine = Machine::new(4).with_nccl();
    let Outcome { logs, .. } = machine.succeeds(&format!("bench TINY {} --updates 1", ranks(2, 2)));
    // One GPU makes a transfer before the collective that its peers make first, or the other way round.
    for gpu in 0..4 {
        let mut spoilt = logs.clone();
        let launches = spoilt.0[gpu].make_contiguous();
        let is = |at: usize, kind: &str| launches[at][0].kind == kind;
        let first = (0..launches.len()).position(|at| is(at, "all-to-all")).unwrap();
        let transfer = (0..first).position(|at| is(at, "send") || is(at, "receive")).unwrap();
        launches[transfer..=first].rotate_right(1);
        assert!(spoilt.replay().is_err_and(|error| error.contains("deadlock")));
    }

    let script = repository("integration-tests/dry-gpu/crossed_sends.py");
    let python = Machine { binary: super::python().into(), ..Machine::new(2) };
    let (finished, _, logs) = python.launch(&format!("{} store", script.display()));
    assert_eq!(finished.status, Some(0), "{}", finished.stderr);
    let deadlock = logs.replay().unwrap_err();
    assert_eq!(deadlock.matches("\"send\"").count(), 2, "{deadlock}");
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn the_longest_chain_of_waits_does_not_grow_with_the_replicas() {
    let chain = |replicas: u64| {
        let batch = format!("--set pipeline.training.gradientAccumulation={}", 2 * replicas);
        let command = format!("bench TINY {} {batch} --updates 1", ranks(replicas, 1));
        let Outcome { logs, counts, .. } = Machine::new(replicas).with_nccl().succeeds(&command);
        let communicators = counts.of("communicators");
        assert!(communicators >= replicas as i64 && counts.of("nccl_collectives") > 0);
        for setting in ["maxCTAs", "NCCL_LAUNCH_ORDER_IMPLICIT=1", "NCCL_SOCKET_IFNAME=lo"] {
            assert_eq!(counts.of(&format!("communicators with {setting}")), communicators);
        }
        logs.replay().unwrap()
    };
    assert_eq!(chain(8), chain(2));
}

#[test]
#[ignore = "full size"]
fn full_size_eight_replicas_add_few_launches() {
    for processes in [false, true] {
        let launches = |replicas: u64| {
            let arguments = format!(
                "configs/bench-base.json --set arch.precision=bf16 --tokens 32..32 {} \
                 --set pipeline.training.gradientAccumulation={}",
                ranks(replicas, 1).split(" --processes").next().unwrap(),
                2 * replicas
            );
            let spread =
                format!("--{} {replicas}", if processes { "processes" } else { "devices" });
            let spread = if replicas == 1 { "" } else { &spread };
            let machine = Machine::new(replicas).with_nccl();
            let counts = machine.per_update_of_bench(&format!("{arguments} {spread}"));
            let transfers = counts.of("nccl_collectives") + counts.of("copies_between_gpus");
            (counts.launches() + transfers) / replicas as i64
        };
        let (alone, among_eight) = (launches(1), launches(8));
        println!("processes: {processes}, {alone} launches alone, {among_eight} among eight");
        assert!(among_eight - alone <= 600);
    }
}

/// The transfer that never ends is in a later update, and a GPU's thread waits for it until it is aborted.
#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn an_error_of_nccl_keeps_its_cause_and_its_rank_and_the_ranks_save() {
    for (fault, cause) in [
        ("DRY_GPU_REFUSING_RANK", "the dry link is down"),
        ("DRY_GPU_BROKEN_RANK", "the dry link broke"),
    ] {
        for (replicas, stages) in [(1, 2), (2, 1)] {
            let train = format!("train TINY {}", ranks(replicas, stages));
            let machine = Machine::new(2).with_nccl();
            let Outcome { logs, .. } =
                machine.succeeds(&format!("{train} --max-updates 1 --out one"));
            let transfers = logs.0[0].len() as u64;
            let machine = machine.with("DRY_GPU_STUCK_TRANSFER", transfers).with(fault, 1);
            // torchrun sets this, under which libtorch would end a rank in the middle of a slow save.
            let machine = machine.with("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1);
            let (Finished { status, stderr, .. }, counts) =
                machine.run(&format!("{train} --out run"));
            let [error] = errors(&stderr)[..] else { panic!("{stderr}") };
            assert!(
                error.contains("failed on GPU 1 of rank 1") && error.contains(cause),
                "{stderr}"
            );
            assert!(
                status == Some(1) && stderr.contains("The updates so far are kept in"),
                "{stderr}"
            );
            for row in ["aborted", "with TORCH_NCCL_ASYNC_ERROR_HANDLING=0"] {
                assert_eq!(counts.of(&format!("communicators {row}")), counts.of("communicators"));
            }
        }
    }
}

#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn a_lost_rank_aborts_the_communicators() {
    let machine = Machine::new(3).with_nccl().with("DRY_GPU_STUCK_TRANSFER", 3);
    let command = format!("train TINY {} --out run", ranks(3, 1));
    let (Finished { status, stderr, .. }, counts) =
        machine.with("DRY_GPU_DYING_RANK", 2).run(&command);
    let [error] = errors(&stderr)[..] else { panic!("{stderr}") };
    assert!(status == Some(1) && error.contains("rank 2 is lost"), "{stderr}");
    assert!(counts.of("communicators") > 0);
    assert_eq!(counts.of("communicators aborted"), counts.of("communicators"));
}

/// With replicas a stage has two communicators, on a GPU that has room for one.
#[test]
#[ignore = "needs BATON_ORACLE_PYTHON"]
fn the_budgets_leave_room_for_nccl() {
    let machine = Machine::new(4).with_nccl().with("DRY_GPU_MIB", 580);
    machine.succeeds(&format!("bench TINY {} --updates 1", ranks(1, 2)));
    let (Finished { status, stderr, .. }, counts) =
        machine.run(&format!("bench TINY {} --updates 1", ranks(2, 2)));
    assert_eq!((status, counts.of("communicators")), (Some(2), 0), "{stderr}");
    assert!(stderr.contains("that NCCL is taken to need"), "{stderr}");
}

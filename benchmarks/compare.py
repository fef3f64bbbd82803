"""Runs Baton and PyTorch in turn on the same workloads, and prints how they compare.

    python compare.py [--full] [WORKLOAD:CASE[,CASE...] ...]

A workload is `small` or `base`. A case is a mode of `bench.py`, or one of these:
`ceiling` (Baton's share of the matrix-product ceiling), `scaling` (160 micro-batches against 16),
`files` (`baton train` on video files against `baton bench`), `replicas` (two of Baton's against `ddp`),
`tuned` (what `baton tune` writes, against each layout), `budget` (whole-batch negatives in
GradCache's memory).
A ratio is always of two runs in one round, since a machine's speed may drift.
"""

import argparse
import json
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from operations import training_flops
from runs import CAPTION_TOKENS, MICRO_BATCHES, ROOT, Figures, Runs

SCHEDULES = ["GPipe", "1F1B", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble"]
# Each task, with Baton's options for it and the peer's modes that do the same.
TASKS = {
    "training": ([], [*SCHEDULES, "ddp", "single"]),
    "whole-batch negatives": (["--set=loss.args.negatives=batch"], ["gradcache"]),
    "inference": (["--inference"], ["infer2", "infer"]),
}
MODES = [mode for _, modes in TASKS.values() for mode in modes]
CHECKS = ["ceiling", "scaling", "files", "replicas", "tuned", "budget"]

QUICK = {
    "small": ["1F1B", "ddp"],
    "base": ["ZBVZeroBubble", "ddp", "ceiling"],
}
FULL = {
    "small": [*MODES, "scaling", "tuned"],
    "base": [*MODES, "ceiling", "files", "replicas", "tuned", "budget"],
}
# With this for each device, `base` takes about the memory of GradCache.
GRADCACHE_MEMORY = "--device-memory=2000MiB"
# Timed ones.
UPDATES = {"small": 5, "base": 1}


@dataclass(frozen=True)
class Row:
    """Baton beside one other run or limit."""

    task: str
    other: str
    # In samples a second: Baton's, then the other's.
    speeds: tuple[float, float]
    peaks_mib: tuple[float, float] | None = None


def replicas_against_ddp(runs: Runs) -> Iterator[Row]:
    """Both sides have a copy of the model on each core. DDP runs between Baton's two ways."""
    as_threads = runs.baton("--replicas=2")
    peer = runs.peer("ddp")
    as_ranks = runs.baton("--replicas=2", "--processes=2", devices=1)
    for way, baton in (("threads", as_threads), ("processes", as_ranks)):
        # The peak of a process says nothing of several.
        yield replace(beside(f"two replicas as {way}", "ddp", baton, peer), peaks_mib=None)


def tuned_against_layouts(runs: Runs) -> Iterator[Row]:
    """One device would leave a core idle, so these are all that could win."""
    stages = runs.baton()
    tuned, choice = runs.tuned()
    for layout, other in (("two stages", stages), ("two replicas", runs.baton("--replicas=2"))):
        yield beside(f"tuned ({choice})", layout, tuned, other)


def budget_against_gradcache(runs: Runs) -> Iterator[Row]:
    baton = runs.baton("--set=loss.args.negatives=batch", GRADCACHE_MEMORY)
    yield beside("whole-batch negatives, in a budget", "gradcache", baton, runs.peer("gradcache"))


def beside(task: str, name: str, ours: Figures, other: Figures) -> Row:
    if other.parameters != ours.parameters:
        raise SystemExit(f"the models differ: {ours} beside {other}")
    speeds = (ours.samples_per_second, other.samples_per_second)
    return Row(task, name, speeds, (ours.peak_mib, other.peak_mib))


# These cases run Baton in ways of their own.
APART = {
    "replicas": replicas_against_ddp,
    "tuned": tuned_against_layouts,
    "budget": budget_against_gradcache,
}


def one_round(runs: Runs, cases: list[str]) -> Iterator[Row]:
    for case in filter(APART.__contains__, cases):
        yield from APART[case](runs)
    cases = [case for case in cases if case not in APART]
    for task, (options, modes) in TASKS.items():
        modes = [mode for mode in modes if mode in cases]
        checks = [check for check in CHECKS if check in cases and task == "training"]
        if not modes and not checks:
            continue
        # Baton runs in the middle, so that no peer is far from it in time.
        peers = {mode: runs.peer(mode) for mode in modes[: len(modes) // 2]}
        before = runs.ceiling() if "ceiling" in checks else 0.0
        baton = runs.baton(*options)
        speed = baton.samples_per_second
        if "ceiling" in checks:
            ceiling = (before + runs.ceiling()) / 2
            configs = (json.loads(path.read_text()) for path in (runs.config, runs.text_config))
            flops = training_flops(next(configs), next(configs), CAPTION_TOKENS)
            other = f"the ceiling, at {flops / 1e9:.3g} GFLOP a sample"
            yield Row(task, other, (speed, ceiling / flops))
        if "scaling" in checks:
            many = runs.baton(f"--set=pipeline.training.gradientAccumulation={10 * MICRO_BATCHES}")
            yield Row(
                f"{10 * MICRO_BATCHES} micro-batches",
                f"Baton with {MICRO_BATCHES}",
                (many.samples_per_second, speed),
                (many.peak_mib, baton.peak_mib),
            )
        if "files" in checks:
            yield Row("training on files", "`baton bench`", (runs.baton_on_files(clips()), speed))
        peers |= {mode: runs.peer(mode) for mode in modes[len(modes) // 2 :]}
        for mode, peer in peers.items():
            yield beside(task, mode, baton, peer)


def clips() -> list[Path]:
    """Those of the loader's benchmark, in WebVid's shape."""
    import loader  # late, since it brings PyTorch, whose memory a child process would start with

    folder = ROOT / "target/bench-loader"
    folder.mkdir(parents=True, exist_ok=True)
    paths = {folder / f"{kilobits}k.mp4": kilobits for kilobits in loader.KILOBITS}
    for path, kilobits in paths.items():
        if not path.exists():
            loader.make_clip(path, kilobits)
    return list(paths)


def summary(pairs: list[tuple[float, float]], form: str) -> str:
    """Three cells: the medians of both sides, and that of their ratios with its range."""
    ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    ratios = [first / second for first, second in pairs]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{ours:{form}} | {theirs:{form}} | {statistics.median(ratios):.2f}{spread}"


def print_table(workload: str, rows: list[Row]) -> None:
    by_pair = defaultdict(list)
    for row in rows:
        by_pair[row.task, row.other].append(row)
    print(f"\n| {workload} | Against | Samples/s | Other's | Ratio | Peak MiB | Other's | Ratio |")
    print("|---" * 8 + "|")
    for (task, other), rounds in by_pair.items():
        speeds = [row.speeds for row in rounds]
        peaks = [row.peaks_mib for row in rounds if row.peaks_mib]
        cells = [summary(speeds, ".2f" if speeds[0][0] < 20 else ".0f")]
        cells.append(summary(peaks, ".0f") if peaks else " | | ")
        print(f"| {task} | {other} | {' | '.join(cells)} |", flush=True)


def selection(text: str) -> tuple[str, list[str]]:
    workload, _, listed = text.partition(":")
    if workload not in FULL:
        raise argparse.ArgumentTypeError(
            f"the workloads are {' and '.join(FULL)}, not {workload!r}"
        )
    for case in listed.split(","):
        if case not in MODES + CHECKS:
            raise argparse.ArgumentTypeError(f"{case!r} is none of {', '.join(MODES + CHECKS)}")
    return workload, listed.split(",")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", type=selection, help="default: ten minutes' worth")
    parser.add_argument("--full", action="store_true", help="every case, in three rounds")
    parser.add_argument("--compile", action="store_true", help="torch.compile the peer's blocks")
    parser.add_argument("--rounds", type=positive, help="turns that each side takes")
    parser.add_argument("--updates", type=positive, help="timed in a turn, after one that warms up")
    parser.add_argument("--micro-batch", type=positive, default=4, help="rows in a micro-batch")
    parser.add_argument("--baton", type=Path, default=ROOT / "target/release/baton")
    options = parser.parse_args()
    default = FULL if options.full else QUICK
    chosen = options.cases or list(default.items())
    if not options.baton.is_file():
        parser.error(f"there is no {options.baton}; `make build` makes it")
    # Children inherit this, so both sides have the same two cores and no others.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    for workload, cases in chosen:
        updates = options.updates or UPDATES[workload]
        runs = Runs(
            options.baton.resolve(), workload, updates, options.micro_batch, options.compile
        )
        rows = []
        for _ in range(options.rounds or (3 if options.full else 1)):
            for row in one_round(runs, cases):
                print(
                    f"{workload}, {row.task}, {row.other}: {row.speeds[0] / row.speeds[1]:.2f}",
                    file=sys.stderr,
                )
                rows.append(row)
        print_table(workload, rows)


if __name__ == "__main__":
    main()

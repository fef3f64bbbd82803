"""Times one case in a process of its own. Each is timed once, whichever steps ask for it."""

import shutil
from dataclasses import asdict, dataclass

from gpu_runs import BATCH, Baton, Peer

from . import configs
from .card_memory import Gauge
from .graphs import plain_layers
from .machine import Kind
from .results import Outcome
from .scratch import BATON, Failure, NotHere, OutOfTime, Scratch, require

Case = Baton | Peer


@dataclass(frozen=True)
class Timing:
    samples_per_second: float
    parameters: int
    # By each side's own account: weights, their training state, the peak and the graphs' pools.
    tensor_bytes: int | None
    card_bytes: int | None

    def __str__(self) -> str:
        milliseconds = 1e3 * BATCH / self.samples_per_second
        parts = [f"{self.samples_per_second:,.0f} samples/s", f"{milliseconds:,.1f} ms a batch"]
        sizes = {"of the card": self.card_bytes, "of tensors": self.tensor_bytes}
        parts += [f"{size >> 20:,} MiB {what}" for what, size in sizes.items() if size]
        return ", ".join(parts)


TIMED: dict[Case, Timing | Exception] = {}


def timing(scratch: Scratch, case: Case) -> Timing:
    if case not in TIMED:
        try:
            TIMED[case] = measure(scratch, case)
        except (Failure, NotHere, OutOfTime) as fault:
            TIMED[case] = type(fault)(f"{case} was not timed: {fault}")
            raise
    found = TIMED[case]
    if isinstance(found, Exception):
        raise found
    return found


def measure(scratch: Scratch, case: Case) -> Timing:
    machine, folder = scratch.machine, scratch.folder / "model"
    shutil.rmtree(folder, ignore_errors=True)
    workload, updates = configs.full_model(machine, folder), 20 if machine.kind is Kind.CARD else 2
    gauge = Gauge(scratch)
    if isinstance(case, Baton):
        process = scratch.start(case.command(BATON, workload, updates), **case.environment())
    else:
        process = scratch.start(case.command(workload, updates, machine.kind is Kind.DRY))
    card_bytes = gauge.peak_bytes(process)
    if isinstance(case, Peer) and "OutOfMemoryError" in scratch.finish(process).printed("err"):
        raise NotHere("it does not fit this card")
    report = scratch.report(process)
    if isinstance(case, Baton):
        require(bool(report["replayed_passes"]) == case.graphs, "graphs were not as asked")
        peaks = sum(device["peak_bytes"] for device in report["devices"])
        report["tensor_bytes"] = report["resident_bytes"] + peaks
    return Timing(
        report["samples_per_second"], report["parameters"], report["tensor_bytes"], card_bytes
    )


def timed_step(scratch: Scratch, case: Case) -> str:
    found = timing(scratch, case)
    scratch.outcome, scratch.figures = Outcome.MEASURED, asdict(found)
    return f"{found}{plain_layers(scratch)}"

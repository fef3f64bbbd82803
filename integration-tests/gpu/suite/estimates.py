"""Prints what `baton plan --gpu` estimates for the card, beside what was measured on it."""

import shutil

from gpu_runs import BATCH, Baton

from . import configs
from .machine import Card, Kind
from .results import Outcome
from .scratch import BATON, NotHere, Scratch
from .timing import timing

# Each data sheet, with words that the driver's name for its card has. The first that fits counts.
SHEETS = {
    "h200": ["H200"],
    "h100-pcie": ["H100", "PCIe"],
    "h100": ["H100"],
    "a100-80gb": ["A100", "80GB"],
    "a100-40gb": ["A100"],
    "l40s": ["L40S"],
    "l4": ["L4"],
    "a10": ["A10"],
    "t4": ["T4"],
    "rtx4090": ["4090"],
    "rtx3090": ["3090"],
}


def sheet_of(card: Card) -> str:
    words = card.name.replace("-", " ").split()
    for sheet, marks in SHEETS.items():
        if all(mark in words for mark in marks):
            return sheet
    raise NotHere(f"Baton has no data sheet for {card.name}")


def beside_measured(scratch: Scratch, case: Baton) -> str:
    machine, folder = scratch.machine, scratch.folder / "estimated"
    sheet = sheet_of(machine.card) if machine.card and machine.kind is Kind.CARD else "h100"
    measured = timing(scratch, case)
    shutil.rmtree(folder, ignore_errors=True)
    command = case.estimate_command(BATON, configs.full_model(machine, folder), sheet)
    plan = scratch.succeed(scratch.start(command)).json()
    seconds = plan["update_seconds"], BATCH / measured.samples_per_second
    sizes = plan["physical_devices"][0]["total_bytes"], measured.tensor_bytes or 0
    scratch.figures = {"sheet": sheet, "seconds": seconds, "bytes": sizes}
    scratch.outcome = Outcome.MEASURED if machine.kind is Kind.CARD else Outcome.NOT_CHECKED
    return (
        f"{1e3 * seconds[0]:,.1f} ms estimated for the {sheet}, {1e3 * seconds[1]:,.1f} ms measured; "
        f"{sizes[0] >> 20:,} MiB estimated, {sizes[1] >> 20:,} MiB of tensors measured"
    )

"""The checks of `gpu-check`. Each has a process, since one CUDA error spoils all later calls."""

import subprocess
from functools import partial

from .machine import BUNDLE, Machine
from .runner import Section, Step
from .scratch import Process, Scratch, gpu_check, require

# The exit status of `gpu-check` on a device that computes nothing.
WITHOUT_NUMBERS = 3


def device(machine: Machine, gpu: int = 0) -> str:
    return str(gpu) if machine.card else "cpu"


def require_passed(scratch: Scratch, check: Process) -> None:
    require(scratch.finish(check).status in (0, WITHOUT_NUMBERS), check.ending())
    scratch.require_of_numbers(check.status == 0, "the GPU computes nothing")


def programs_start(scratch: Scratch) -> str:
    scratch.succeed(scratch.start([gpu_check(), "list"]))
    checks = {check["name"]: check["found"] for check in scratch.baton("doctor")["checks"]}
    loaded = scratch.finish(scratch.start_baton("doctor", LD_DEBUG="libs")).printed("err")
    for library in (BUNDLE / "lib").iterdir():
        require(f"calling init: {library}" in loaded, f"the bundle's {library.name} is not loaded")
    return f"libtorch {checks['libtorch']}; FFmpeg {checks['FFmpeg']}"


def named(scratch: Scratch, name: str) -> None:
    require_passed(scratch, scratch.start([gpu_check(), "check", name, device(scratch.machine)]))


def operations(scratch: Scratch) -> None:
    scratch.need_gpus(1)
    require_passed(scratch, scratch.start([gpu_check(), "operations", "0"]))


def two_gpus(scratch: Scratch) -> None:
    scratch.need_gpus(2)
    require_passed(scratch, scratch.start([gpu_check(), "pair", "0", "1"]))


def steps(machine: Machine) -> dict[str, Step]:
    # If it cannot start, the first step fails and says why.
    listing = subprocess.run(
        [gpu_check(), "list"],
        env=machine.environment(),
        capture_output=True,
        text=True,
        check=False,
    )
    return {
        "the programs start, with the bundle's FFmpeg": programs_start,
        "CUDA's own operations agree with their plain paths": operations,
        **{name: partial(named, name=name) for name in listing.stdout.splitlines()},
        "the golden numbers on two GPUs in one process": two_gpus,
    }


SECTION = Section("library", "the golden numbers, budgets and CUDA's own kernels", steps, 12, 180)

"""Plain PyTorch models through `import baton`."""

import shutil
import sys
from functools import partial

from .machine import BUNDLE, Machine
from .runner import Section, Step
from .scratch import Scratch, require


def trains(scratch: Scratch, model: str) -> str:
    shutil.unpack_archive(BUNDLE / "python.tar.xz", scratch.folder)
    device = "cuda:0" if scratch.machine.card else "cpu"
    command = [sys.executable, str(BUNDLE / "pytorch_model.py"), model, device]
    ended = scratch.succeed(scratch.start(command, PYTHONPATH=str(scratch.folder)))
    # Batch norm alone has a reason to do without graphs.
    for line in ended.printed("err").splitlines():
        require("without a CUDA graph" not in line or "changes a buffer" in line, line)
    found = ended.json()
    require(found["within_predictions"], "a peak of memory is above its prediction")
    errors = f"the loss is off by {found['loss_error']:.0e}, and the gradients by {found['gradient_error']:.0e}"
    # Eager PyTorch runs on the CPU, whose kernels add in another order.
    scratch.require_of_numbers(
        found["loss_error"] < 1e-5 and found["gradient_error"] < 1e-4, errors
    )
    scratch.require_of_numbers(found["same_bits"], "the splits end with other weights")
    return errors if scratch.has_numbers else ""


def steps(_: Machine) -> dict[str, Step]:
    return {
        f"as in eager PyTorch, and alike under any split: {model}": partial(trains, model=model)
        for model in ("language", "towers")
    }


SECTION = Section("python", "PyTorch models through `import baton`", steps, 2, 300)

"""Runs the steps of a section within its time, and goes on whatever becomes of each."""

import shutil
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from .machine import Machine
from .results import Outcome, Results, Row
from .scratch import Failure, NotHere, OutOfTime, Peak, Scratch

# With the start and the table, a command of one section ends within nine minutes.
SECTION_SECONDS = 500

# It returns what there is to say, or raises.
Step = Callable[[Scratch], str | None]


@dataclass(frozen=True)
class Section:
    name: str
    about: str
    steps: Callable[[Machine], dict[str, Step]]
    # How many steps may run at once, if the machine has room for them.
    width: int
    # So that one that hangs leaves time for the rest.
    step_seconds: int


class Runner:
    def __init__(self, machine: Machine, results: Results, folder: Path, seconds: float) -> None:
        self.machine, self.results, self.folder = machine, results, folder
        self.deadline = time.monotonic() + seconds
        self.stopped = threading.Event()

    def stop(self) -> None:
        self.stopped.set()

    def run(self, section: Section, only: str) -> None:
        deadline = min(self.deadline, time.monotonic() + SECTION_SECONDS)
        steps = {name: step for name, step in section.steps(self.machine).items() if only in name}
        with ThreadPoolExecutor(min(section.width, self.machine.most_processes)) as pool:
            done = pool.map(lambda name: self.step(section, name, steps[name], deadline), steps)
            peaks = [(name, peak) for name, own in zip(steps, done, strict=True) for peak in own]
        if peaks:
            self.results.add(peaks_row(section, peaks))

    def step(self, section: Section, name: str, step: Step, deadline: float) -> list[Peak]:
        began = time.monotonic()
        scratch = Scratch(
            self.machine,
            Path(tempfile.mkdtemp(dir=self.folder)),
            min(deadline, began + section.step_seconds),
            self.stopped,
            lambda text: self.results.log(f"\n==== {section.name}, {name}\n{text}"),
        )
        try:
            with closing(scratch):
                detail = step(scratch) or ""
            outcome = scratch.outcome
        except NotHere as reason:
            outcome, detail = Outcome.NOT_RUN, str(reason)
        except OutOfTime as reason:
            outcome, detail = Outcome.UNFINISHED, str(reason)
        except Failure as fault:
            outcome, detail = Outcome.FAILED, str(fault)
        except Exception as error:  # noqa: BLE001
            outcome, detail = Outcome.FAILED, f"{error!r}\n{traceback.format_exc()}"
        shutil.rmtree(scratch.folder, ignore_errors=True)
        seconds = round(time.monotonic() - began, 1)
        self.results.add(Row(section.name, name, outcome, seconds, detail, scratch.figures))
        return scratch.peaks


def peaks_row(section: Section, peaks: list[tuple[str, Peak]]) -> Row:
    """It has a row of its own, so that a wrong prediction hides no other result."""
    step = "no peak of memory is above its prediction"
    over = [(name, peak) for name, peak in peaks if peak.excess > 0]
    if not over:
        return Row(section.name, step, Outcome.PASSED, 0, f"{len(peaks)} peaks")
    name, worst = max(over, key=lambda pair: pair[1].excess)
    detail = (
        f"{len(over)} of {len(peaks)} are. The worst is {worst.excess:,} bytes above "
        f"{worst.predicted:,}, on device {worst.device} in {name!r}"
    )
    figures: dict[str, object] = {"over": [vars(peak) for _, peak in over]}
    return Row(section.name, step, Outcome.FAILED, 0, detail, figures)

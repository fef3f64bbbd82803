"""One step's folder and processes, and the faults that any of its commands can show."""

import atexit
import json
import lzma
import re
import shutil
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from .machine import BUNDLE, Kind, Machine
from .results import Outcome

BATON = BUNDLE / "bin/baton"
POLL_SECONDS = 0.02
LOGGED_CHARACTERS = 12_000


@cache
def gpu_check() -> Path:
    """Unpacks that program, which is compressed to keep the bundle small. It looks for `../lib`."""
    folder = Path(tempfile.mkdtemp(prefix="baton-gpu-check-"))
    atexit.register(shutil.rmtree, folder)
    (folder / "lib").symlink_to(BUNDLE / "lib")
    program = folder / "bin/gpu-check"
    program.parent.mkdir()
    program.write_bytes(lzma.decompress((BUNDLE / "bin/gpu-check.xz").read_bytes()))
    program.chmod(0o755)
    return program


class Failure(Exception):
    pass


class OutOfTime(Exception):
    pass


class NotHere(Exception):
    """This machine lacks what the step is about."""


def require(holds: object, fault: str) -> None:
    if not holds:
        raise Failure(fault)


@dataclass(frozen=True)
class Peak:
    """Of one logical device's temporary memory in one command, in bytes."""

    command: str
    device: int
    predicted: int
    excess: int


class Process:
    """It prints to files, so nothing has to read while it runs."""

    def __init__(
        self, command: list[str], folder: Path, number: int, environment: dict[str, str]
    ) -> None:
        self.line = " ".join(command).replace(f"{BUNDLE}/bin/", "").replace(f"{BUNDLE}/", "")
        self.files = folder / f"process-{number}"
        self.files.mkdir()
        with (self.files / "out").open("w") as out, (self.files / "err").open("w") as err:
            self.child = subprocess.Popen(
                command,
                cwd=folder,
                env=environment
                | {
                    "DRY_GPU_REPORT": f"{self.files}/counts",
                    "NCCL_DEBUG_FILE": f"{self.files}/nccl",
                },
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )
        self.began = time.monotonic()
        self.is_logged = False

    @property
    def status(self) -> int | None:
        """Below zero after a signal, and `None` while it runs."""
        return self.child.poll()

    def printed(self, name: str) -> str:
        """`out`, `err`, or the log of `nccl`."""
        file = self.files / name
        return file.read_text(errors="replace") if file.exists() else ""

    def json(self) -> dict[str, Any]:
        lines = [line for line in self.printed("out").splitlines() if line.startswith("{")]
        require(lines, f"no JSON came from {self.line}")
        return json.loads(lines[-1])

    def counts(self) -> Counter[str]:
        """What dry GPUs have counted."""
        sums = Counter[str]()
        for report in self.files.glob("counts.*.tsv"):
            for line in report.read_text().splitlines():
                name, amount = line.rsplit("\t", 1)
                sums[name] += int(amount)
        return sums

    def ending(self) -> str:
        """Its last words come first, since a table shows only the start."""
        lines = self.printed("err").strip().splitlines()
        starts = [n for n, line in enumerate(lines) if re.search("[Ee]rror:|panicked", line)]
        words = "\n".join(lines[starts[0] :] if starts else lines[-3:])[:1500]
        return f"status {self.status}: {words}\n(from {self.line})"

    def faults(self) -> list[str]:
        """Those that do not change the exit status."""
        warnings = [
            line
            for line in self.printed("err").splitlines()
            if "disagrees with" in line or ("without a CUDA graph" in line and "differs" in line)
        ]
        return warnings + [name for name in self.counts() if name.startswith("fault")]

    def record(self) -> str:
        nccl = [line for line in self.printed("nccl").splitlines() if " WARN " in line]
        parts = [self.printed("err"), self.printed("out"), "\n".join(nccl)]
        seconds = time.monotonic() - self.began
        head = f"$ {self.line}\nstatus {self.status} after {seconds:.1f} s"
        return "\n".join([head, *(part.strip()[-LOGGED_CHARACTERS:] for part in parts if part)])


class Scratch:
    def __init__(
        self,
        machine: Machine,
        folder: Path,
        deadline: float,
        stopped: threading.Event,
        log: Callable[[str], None],
    ) -> None:
        self.machine, self.folder, self.deadline = machine, folder, deadline
        self.stopped, self.log = stopped, log
        # What the step comes to, unless it raises.
        self.outcome = Outcome.PASSED
        self.figures: dict[str, object] = {}
        self.peaks: list[Peak] = []
        self.processes: list[Process] = []
        self.environment = machine.environment() | {
            "FIXTURES": str(BUNDLE / "integration-tests/fixtures"),
            # Layer costs that one step measured on a busy card stay out of another's plans.
            "XDG_CACHE_HOME": str(folder),
            "TORCHINDUCTOR_CACHE_DIR": str(folder.with_name("inductor")),
            "TRITON_CACHE_DIR": str(folder.with_name("triton")),
        }

    def close(self) -> None:
        """Leaves no process of the step running, and all of them in the log."""
        for process in self.processes:
            process.child.kill()
        for process in self.processes:
            try:
                process.child.wait(10)
            except subprocess.TimeoutExpired:
                self.log(f"Process {process.child.pid} outlives its SIGKILL")
            self.log_once(process)

    @property
    def has_numbers(self) -> bool:
        return self.machine.kind is not Kind.DRY

    def require_of_numbers(self, holds: object, fault: str) -> None:
        """Dry GPUs give only zeros, which prove nothing whether they agree or not."""
        if self.has_numbers:
            require(holds, fault)
        else:
            self.outcome = Outcome.NOT_CHECKED

    def need_gpus(self, count: int) -> None:
        if self.machine.gpus < count:
            raise NotHere("it needs a GPU" if count == 1 else f"it needs {count} GPUs")

    def start(self, command: Sequence[str | Path], **environment: str) -> Process:
        self.check_time("it never started")
        words, number = list(map(str, command)), len(self.processes)
        self.processes.append(Process(words, self.folder, number, self.environment | environment))
        return self.processes[-1]

    def check_time(self, state: str) -> None:
        if self.stopped.is_set():
            raise OutOfTime(f"a signal stopped the run; {state}")
        if time.monotonic() > self.deadline:
            raise OutOfTime(f"the time was up; {state}")

    def wait_until(self, holds: Callable[[], object], what: str) -> None:
        while not holds():
            self.check_time(f"it was waiting for {what}")
            time.sleep(POLL_SECONDS)

    def finish(self, process: Process) -> Process:
        """Whatever its exit status."""
        self.wait_until(lambda: process.status is not None, process.line)
        self.log_once(process)
        faults = process.faults()
        require(not faults, f"{'; '.join(faults)}\n(from {process.line})")
        return process

    def succeed(self, process: Process) -> Process:
        require(self.finish(process).status == 0, process.ending())
        return process

    def report(self, process: Process) -> dict[str, Any]:
        """The JSON of a `baton` command that must succeed."""
        report = self.succeed(process).json()
        for device in report.get("devices", []):
            if device.get("peak_bytes") is not None:
                predicted = device["predicted_bytes"]
                excess = device["peak_bytes"] - predicted
                self.peaks.append(Peak(process.line, device["index"], predicted, excess))
        return report

    def start_baton(self, line: str, **environment: str) -> Process:
        """No word of `line` has a space, and `$BUNDLE` in one is the bundle's folder."""
        words = [word.replace("$BUNDLE", str(BUNDLE)) for word in line.split()]
        return self.start([BATON, *words, "--json"], **environment)

    def baton(self, line: str) -> dict[str, Any]:
        return self.report(self.start_baton(line))

    def start_on_device(self, line: str, **environment: str) -> Process:
        device = f"--accelerator {self.machine.accelerator} --devices 1"
        return self.start_baton(f"{line} {device}", **environment)

    def on_device(self, line: str, **environment: str) -> dict[str, Any]:
        return self.report(self.start_on_device(line, **environment))

    def log_once(self, process: Process) -> None:
        if not process.is_logged:
            process.is_logged = True
            self.log(process.record())

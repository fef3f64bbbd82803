"""What the bundle runs on: a card, dry GPUs or the CPU."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

BUNDLE = Path(__file__).resolve().parents[1]
TORCH_VERSION = "2.11."

# It has a process of its own, so that this one holds none of the card's memory.
PROBE = """
import json, os, sys, torch
found = {"torch": torch.__version__, "lib": os.path.join(torch.__path__[0], "lib")}
found["cuda"] = torch.version.cuda
if sys.argv[1] == "cuda" and torch.cuda.is_available():
    card = torch.cuda.get_device_properties(0)
    found["card"] = {
        "name": card.name,
        "uuid": f"GPU-{card.uuid}",
        "count": torch.cuda.device_count(),
        "generation": card.major,
        "total_bytes": card.total_memory,
    }
print(json.dumps(found))
"""


class Unusable(Exception):
    pass


class Kind(Enum):
    CARD = "on a card"
    DRY = "on dry GPUs"
    CPU = "on the CPU"


@dataclass(frozen=True)
class Card:
    """The first GPU."""

    name: str
    uuid: str
    # Of all that are visible.
    count: int
    # The major number of its compute capability.
    generation: int
    total_bytes: int


@dataclass(frozen=True)
class Machine:
    card: Card | None
    torch: str
    torch_libraries: str
    # Whether a small model stands in for the full one.
    small: bool

    @staticmethod
    def find(cpu: bool, small: bool) -> "Machine":
        command = [sys.executable, "-c", PROBE, "cpu" if cpu else "cuda"]
        try:
            probe = subprocess.run(
                command, capture_output=True, text=True, timeout=180, check=False
            )
        except subprocess.TimeoutExpired:
            raise Unusable("torch did not start within three minutes") from None
        if probe.returncode:
            raise Unusable(f"{sys.executable} cannot use torch:\n{probe.stderr[-1500:]}")
        found = json.loads(probe.stdout.splitlines()[-1])
        if not (found["torch"].startswith(TORCH_VERSION) and found["cuda"]):
            raise Unusable(f"this needs torch {TORCH_VERSION}0 with CUDA, not {found['torch']}")
        if not cpu and "card" not in found:
            raise Unusable("torch finds no GPU. --cpu rehearses without one")
        card = None if cpu else Card(**found["card"])
        return Machine(card, found["torch"], found["lib"], small or cpu)

    @property
    def kind(self) -> Kind:
        if self.card is None:
            return Kind.CPU
        return Kind.DRY if "dry" in self.card.name.lower() else Kind.CARD

    @property
    def accelerator(self) -> str:
        return "cuda" if self.card else "cpu"

    @property
    def gpus(self) -> int:
        return self.card.count if self.card else 0

    @property
    def most_processes(self) -> int:
        """Of tiny models at once. Each takes a core, and a CUDA context of under 2 GiB."""
        room = self.card.total_bytes >> 31 if self.card else 12
        return max(1, min(len(os.sched_getaffinity(0)), room, 12))

    def environment(self) -> dict[str, str]:
        """For every process that the bundle starts."""
        folders = [str(BUNDLE / "lib"), self.torch_libraries, os.environ.get("LD_LIBRARY_PATH")]
        own = {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders)), "HF_HUB_OFFLINE": "1"}
        if self.kind is Kind.CPU:
            own |= {"BATON_REHEARSE_GPU": "1", "CUDA_VISIBLE_DEVICES": ""}
        elif self.kind is Kind.DRY:
            # They have no cuDNN, which attention prefers once it need not be deterministic.
            own["TORCH_CUDNN_SDPA_DEPRIORITIZED"] = "1"
        return {**os.environ, **own}

    def describe(self) -> str:
        place = "the CPU"
        if self.card:
            place = f"{self.card.count} x {self.card.name} of {self.card.total_bytes >> 20:,} MiB"
        version = (BUNDLE / "VERSION").read_text().strip()
        cores = len(os.sched_getaffinity(0))
        small = ", with a small model for the full one" * self.small
        return f"Baton {version} on {place}, with {cores} cores and torch {self.torch}{small}"

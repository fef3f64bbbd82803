"""The commands that time Baton and the peer on one GPU, in bf16, on the published batch."""

import json
import sys
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from operations import training_flops
from runs import CAPTION_TOKENS, ROOT

PUBLISHED_ROWS = 14
BATCH = 15 * PUBLISHED_ROWS
PEER = Path(__file__).resolve().with_name("gpu_peer.py")


class Task(Enum):
    # A loss over each run of 14 pairs, whatever the size of a micro-batch.
    PUBLISHED = "published"
    WHOLE_BATCH = "whole-batch"
    INFERENCE = "inference"

    def describe(self, rows: int) -> str:
        words = {Task.WHOLE_BATCH: ", whole-batch negatives", Task.INFERENCE: ", inference"}
        return f"{BATCH // rows} x {rows}{words.get(self, '')}"


@dataclass(frozen=True)
class Workload:
    """A config of Baton's, from which both sides take the model's sizes."""

    config: Path
    # `cpu` rehearses the commands, in f32.
    accelerator: str = "cuda"

    def documents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The config, and that of its text model."""
        config = json.loads(self.config.read_text())
        text = ROOT / config["arch"]["args"]["text_params"]["model"] / "config.json"
        return config, json.loads(text.read_text())

    def training_flops(self) -> float:
        return training_flops(*self.documents(), CAPTION_TOKENS)

    def peer_command(self) -> list[str]:
        return [sys.executable, str(PEER), str(self.config), f"--accelerator={self.accelerator}"]

    def ceiling_command(self) -> list[str]:
        return [*self.peer_command(), "--ceiling"]


@dataclass(frozen=True)
class Baton:
    rows: int
    task: Task = Task.PUBLISHED
    graphs: bool = False
    deterministic: bool = True
    recomputes: bool = False

    def __str__(self) -> str:
        name = f"Baton, {self.task.describe(self.rows)}" + ", recomputed" * self.recomputes
        return f"{name}, graphs {'on' if self.graphs else 'off'}"

    def environment(self) -> dict[str, str]:
        return {} if self.deterministic else {"BATON_DETERMINISTIC": "0"}

    def command(self, program: Path, workload: Workload, updates: int) -> list[str]:
        inference = ["--inference"] * (self.task is Task.INFERENCE)
        return [
            str(program),
            "bench",
            *self.arguments(workload),
            f"--updates={updates}",
            *inference,
        ]

    def estimate_command(self, program: Path, workload: Workload, gpu: str) -> list[str]:
        return [str(program), "plan", *self.arguments(workload), f"--gpu={gpu}"]

    def arguments(self, workload: Workload) -> list[str]:
        published = "micro_batch" if self.rows == PUBLISHED_ROWS else PUBLISHED_ROWS
        settings = {
            "arch.precision": "bf16" if workload.accelerator == "cuda" else '"32.32"',
            "loss.args.negatives": "batch" if self.task is Task.WHOLE_BATCH else published,
            "data_loader.training.batch_size": self.rows,
            "pipeline.training.gradientAccumulation": BATCH // self.rows,
            "pipeline.inference.batches_per_step": BATCH // self.rows,
            "pipeline.recompute": "always" if self.recomputes else "auto",
            "pipeline.cuda_graphs": json.dumps(self.graphs),
        }
        return [
            *(str(workload.config), "--json"),
            *(f"--accelerator={workload.accelerator}", "--devices=1"),
            f"--caption-tokens={CAPTION_TOKENS[0]}..{CAPTION_TOKENS[-1]}",
            *(f"--set={key}={value}" for key, value in settings.items()),
        ]


@dataclass(frozen=True)
class Peer:
    rows: int
    task: Task = Task.PUBLISHED
    compiled: bool = False
    cudnn: bool = True

    def __str__(self) -> str:
        name = "compiled PyTorch" if self.compiled else "eager PyTorch"
        if self.task is Task.WHOLE_BATCH and self.rows < BATCH:
            name = "GradCache"
        return f"{name}, {self.task.describe(self.rows)}" + ", without cuDNN" * (not self.cudnn)

    def command(self, workload: Workload, updates: int, dry: bool = False) -> list[str]:
        """Dry GPUs have no cuDNN and cannot load Triton's kernels, so there the compiler only
        records CUDA graphs."""
        backend = "cudagraphs" if dry else "inductor"
        return [
            *workload.peer_command(),
            *(f"--task={self.task.value}", f"--rows={self.rows}", f"--updates={updates}"),
            *[f"--compile={backend}"] * self.compiled,
            *["--no-cudnn"] * (dry or not self.cudnn),
        ]

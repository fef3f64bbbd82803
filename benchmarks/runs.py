"""Runs Baton or the peer once, each in a process of its own, and reads its figures."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# As in the peer's batches.
CAPTION_TOKENS = range(8, 33)
TOKENS = f"--caption-tokens={CAPTION_TOKENS[0]}..{CAPTION_TOKENS[-1]}"
MICRO_BATCHES = 16


@dataclass(frozen=True)
class Figures:
    samples_per_second: float
    # Of the processes' resident memory.
    peak_mib: float
    parameters: int


@dataclass(frozen=True)
class Runs:
    """One workload under the settings that both sides share."""

    binary: Path
    workload: str
    updates: int
    micro_batch: int
    compile: bool

    @property
    def config(self) -> Path:
        return ROOT / f"configs/bench-{self.workload}.json"

    @property
    def text_config(self) -> Path:
        return ROOT / f"benchmarks/text/{self.workload}/config.json"

    def peer(self, mode: str) -> Figures:
        report = self.peer_report(mode)
        return Figures(report["samples_per_second"], report["peak_mib"], report["parameters"])

    def ceiling(self) -> float:
        """PyTorch's speed on one large matrix product, in FLOP/s."""
        return 1e9 * self.peer_report("gemm")["gflops"]

    def peer_report(self, mode: str) -> dict[str, Any]:
        command = [sys.executable, "benchmarks/bench.py", self.workload, mode]
        command += [f"--updates={self.updates}", f"--micro-batch={self.micro_batch}"]
        return run(command + ["--compile"] * self.compile)[0]

    def baton(self, *options: str, devices: int = 2) -> Figures:
        command = [*self.command("bench", devices), TOKENS, f"--updates={self.updates}", *options]
        report, peak = run(command)
        return Figures(report["samples_per_second"], peak / 2**20, report["parameters"])

    def tuned(self) -> tuple[Figures, str]:
        """Times the config that `baton tune` writes, and names its choice."""
        with tempfile.TemporaryDirectory() as folder:
            config = f"{folder}/tuned.json"
            choice = run([*self.command("tune"), TOKENS, f"--out={config}"])[0]["after"]
            bench = [str(self.binary), "bench", config, "--json", *machine(2), TOKENS]
            report, peak = run([*bench, f"--updates={self.updates}"])
        name = f"replicas: {choice['replicas']}, rows: {choice['micro_batch']}"
        return Figures(report["samples_per_second"], peak / 2**20, report["parameters"]), name

    def baton_on_files(self, clips: list[Path]) -> float:
        """Samples a second in `baton train`, after its first update.

        The run is stopped long before its end, so the loader is at work during every timed update.
        """
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_dataset(folder, clips, (self.updates + 16) * MICRO_BATCHES * self.micro_batch)
            shutil.copy(self.text_config, folder)
            settings = {
                "arch.args.text_params.model": name,
                "data_loader.training.dataset_name": "Manifest",
                "data_loader.training.data_dir": name,
                "data_loader.training.manifest": "clips.csv",
            }
            command = [*self.command("train"), f"--out={folder / 'run'}"]
            command += [f"--set={key}={value}" for key, value in settings.items()]
            journal, lines = folder / "run/metrics.jsonl", list[str]()
            with subprocess.Popen(command, cwd=ROOT) as training:
                try:
                    while len(lines) <= self.updates:
                        if training.poll() is not None:
                            raise SystemExit("`baton train` ended early")
                        time.sleep(0.5)
                        lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
                finally:
                    training.kill()
        return statistics.median(json.loads(line)["samples_per_second"] for line in lines[1:])

    def command(self, name: str, devices: int = 2) -> list[str]:
        rows = f"--set=data_loader.training.batch_size={self.micro_batch}"
        return [str(self.binary), name, str(self.config), "--json", rows, *machine(devices)]


def machine(devices: int) -> list[str]:
    return ["--accelerator=cpu", f"--devices={devices}", "--threads=1"]


def run(command: list[str]) -> tuple[dict[str, Any], int]:
    """The JSON that a command prints, and its peak of resident memory in bytes."""
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=log) as process:
            assert process.stdout
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(f"{log.read()}failed: {' '.join(command)}")
    return json.loads(output), 1024 * usage.ru_maxrss


def write_dataset(folder: Path, clips: list[Path], samples: int) -> None:
    """A manifest with a link to one of the clips for each sample, and a tokenizer for it."""
    rows = ["path,caption"]
    for sample in range(samples):
        (folder / f"{sample}.mp4").symlink_to(clips[sample % len(clips)])
        # The tokenizer adds a token at each end.
        words = CAPTION_TOKENS[sample % len(CAPTION_TOKENS)] - 2
        rows.append(f"{sample}.mp4,{' '.join('a' * words)}")
    (folder / "clips.csv").write_text("\n".join(rows))
    shutil.copy(ROOT / "integration-tests/fixtures/golden/text/tokenizer.json", folder)

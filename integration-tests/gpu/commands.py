"""Runs the `baton` command on a GPU with every model, on generated data.

Each model trains unsplit, and again in three legs under other splits. The two must end with the
same bytes. This needs no package, and the command may be built without FFmpeg.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "integration-tests/fixtures"
SPLITS = [
    "--set pipeline.num_devices=1",
    "--set pipeline.num_devices=4 --schedule gpipe --set pipeline.recompute=always",
    "--set pipeline.num_devices=2 --schedule 1f1b --set pipeline.batches_per_step=1",
    "--set pipeline.num_devices=3 --schedule zero-bubble --set pipeline.recompute=never",
]


def settings(prefix: str = "", **values: object) -> str:
    return "".join(f" --set {prefix}{key}={value}" for key, value in values.items())


FROZEN = (
    "tiny.json"
    + settings("data_loader.training.", dataset_name="synthetic", data_dir="null", manifest="null")
    + settings("data_loader.inference.", dataset_name="synthetic", data_dir="null", manifest="null")
    + settings("pipeline.", pipelined_layers="null")
    + settings("trainer.", epochs=9)
)
# 393 tokens a clip, and heads of 64: the shapes at which attention has its fused kernels.
LARGE_CLIPS = (
    FROZEN
    + settings("arch.args.video_params.", img_size=224, patch_size=16, embed_dim=256, num_heads=4)
    + settings("data_loader.inference.tsfm_params.", center_crop=224)
)
BERT = "bert-tiny.json" + settings("bert_model_config.", hidden_dropout_prob=0.1)
BERT += settings("bert_model_config.", attention_probs_dropout_prob=0.1)
GNMT = "gnmt-tiny.json" + settings("decoder_params.", decoder_dp_input_keep_prob=0.8)
MODELS = {
    "FrozenInTime in f32": FROZEN,
    "FrozenInTime in f16": FROZEN
    + settings("arch.", precision="16.16")
    + settings("optimizer.args.", loss_scaling="dynamic"),
    "FrozenInTime on large clips in f32": LARGE_CLIPS,
    "FrozenInTime on large clips in bf16": LARGE_CLIPS + settings("arch.", precision="bf16"),
    "BERT in f32": BERT,
    "BERT in bf16 with LAMB": BERT
    + settings("deepspeed.", bf16='{"enabled":true}', optimizer='{"type":"Lamb"}'),
    "GNMT in f32": GNMT,
    "GNMT in f16": GNMT + settings(dtype="mixed", loss_scaling="Backoff"),
    "the auto-encoder in f32": "diffusion-tiny.json --model diffusion_auto_encoder",
    "the auto-encoder in bf16": "diffusion-tiny.json --model diffusion_auto_encoder"
    + settings("diffusion_auto_encoder.train.", precision="bf16"),
    "the diffusion transformer in f32": "diffusion-tiny.json --model transformer_ardm",
    "the diffusion transformer in bf16": "diffusion-tiny.json --model transformer_ardm"
    + settings("transformer_ardm.train.", precision="bf16"),
}


class Failure(Exception):
    pass


def require(holds: bool, fault: str) -> None:
    if not holds:
        raise Failure(fault)


@dataclass(frozen=True)
class Scratch:
    """A folder with the tiny configs, in which commands run."""

    binary: Path
    accelerator: str
    folder: Path

    def run(self, line: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self.binary, *line.split(), "--json"],
            cwd=self.folder,
            env={**os.environ, "FIXTURES": str(FIXTURES)},
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )

    def json(self, line: str) -> dict[str, Any]:
        finished = self.run(line)
        require(finished.returncode == 0, f"baton {line}\n{finished.stderr[-1500:]}")
        return json.loads(finished.stdout)

    def on_device(self, line: str) -> dict[str, Any]:
        return self.json(f"{line} --accelerator {self.accelerator} --devices 1")

    def export(self, run: str) -> bytes:
        self.json(f"export {run} --out {run}.safetensors")
        return (self.folder / f"{run}.safetensors").read_bytes()


def same_bytes(scratch: Scratch, model: str) -> None:
    whole = scratch.on_device(f"train {model} {SPLITS[0]} --out whole --max-updates 24")
    for leg, split in enumerate(SPLITS[1:], 1):
        last = scratch.on_device(
            f"train {model} {split} --out legs --resume --max-updates {8 * leg}"
        )
    require(whole["updates"] == last["updates"] == 24, f"the runs ended early: {whole}")
    log = (scratch.folder / "whole/metrics.jsonl").read_text().splitlines()
    require(any(json.loads(line).get("skipped") is False for line in log), "no update was applied")
    require(scratch.export("whole") == scratch.export("legs"), "the weights differ")
    require(whole["metrics"] == last["metrics"], f"{whole['metrics']} against {last['metrics']}")


def gnmt_learns(scratch: Scratch) -> None:
    scratch.on_device("train gnmt-tiny.json --out run")
    (scratch.folder / "digits").write_text("3 1 4 1 5 9 2 6\n2 7 1 8\n")
    scratch.on_device("translate run digits --out reversed")
    text = (scratch.folder / "reversed").read_text()
    require(text == "6 2 9 5 1 4 1 3\n8 1 7 2\n", f"it translates to {text!r}")


def bert_learns(scratch: Scratch) -> None:
    trained = scratch.on_device("train bert-tiny.json --out run")["metrics"]["length_48"]
    require(trained["loss"] < 1.5, f"it reaches {trained}")
    on_cpu = scratch.json("eval run --accelerator cpu")["metrics"]["length_48"]
    require(abs(on_cpu["loss"] - trained["loss"]) < 1e-4, f"{trained}, but on the CPU {on_cpu}")


def samples_alike(scratch: Scratch) -> None:
    scratch.on_device(
        "train diffusion-tiny.json --model transformer_ardm --out run --max-updates 8"
    )
    for index, split in enumerate(SPLITS[:2]):
        scratch.on_device(f"sample run {split} --out {index}.safetensors")
    first, second = ((scratch.folder / f"{index}.safetensors").read_bytes() for index in (0, 1))
    require(first == second, "the samples differ")


Check = Callable[[Scratch], None]
CHECKS: dict[str, Check] = {
    "GNMT learns to reverse strings, and translates": gnmt_learns,
    "BERT learns its corpus, and scores alike on the CPU": bert_learns,
    "a sample is the same under two splits": samples_alike,
    **{f"the same bytes: {name}": partial(same_bytes, model=it) for name, it in MODELS.items()},
}


def passes(name: str, check: Check, binary: Path, accelerator: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        for config in [*ROOT.glob("configs/*-tiny.json"), FIXTURES / "tiny.json"]:
            shutil.copy(config, folder)
        try:
            check(Scratch(binary, accelerator, Path(folder)))
        except (Failure, subprocess.TimeoutExpired) as failure:
            print(f"FAILED  {name}: {failure}", flush=True)
            return False
    print(f"ok      {name}", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baton", type=Path)
    parser.add_argument("--only", default="", help="the checks with this in their name")
    parser.add_argument("--accelerator", default="cuda", help="`cpu` rehearses the checks")
    options = parser.parse_args()
    chosen = {name: check for name, check in CHECKS.items() if options.only in name}
    if not chosen:
        parser.error(f"no check has {options.only!r} in its name")
    check = partial(passes, binary=options.baton.resolve(), accelerator=options.accelerator)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(check, chosen, chosen.values()))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()

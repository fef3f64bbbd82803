"""Whether two runs have ended alike."""

import filecmp
import json
from pathlib import Path
from typing import Any

from .scratch import Scratch, require

Summary = dict[str, Any]


def logged_updates(run: Path) -> list[dict[str, Any]]:
    """The run may still be writing."""
    log = run / "metrics.jsonl"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [line for line in map(json.loads, lines) if "lr" in line]


def updates_of(scratch: Scratch, summary: Summary) -> list[dict[str, Any]]:
    return logged_updates(scratch.folder / summary["run_dir"])


def same_file(scratch: Scratch, first: str, second: str) -> bool:
    return filecmp.cmp(scratch.folder / first, scratch.folder / second, shallow=False)


def weights_file(scratch: Scratch, summary: Summary) -> str:
    """An export of a sharded checkpoint has the bytes that a lone process saves."""
    checkpoint = summary["checkpoint"]
    if not (scratch.folder / checkpoint / "shards.json").exists():
        return f"{checkpoint}/weights.safetensors"
    exported = f"{summary['run_dir']}.safetensors"
    scratch.baton(f"export {checkpoint} --out {exported}")
    return exported


def same_weights(scratch: Scratch, first: Summary, second: Summary) -> bool:
    return same_file(scratch, weights_file(scratch, first), weights_file(scratch, second))


def require_same_ending(scratch: Scratch, first: Summary, second: Summary, updates: int) -> None:
    """Of two JSON summaries of `baton train`: every update's figures, the weights and the scores."""
    counts = [first["updates"], second["updates"]]
    require(counts == [updates, updates], f"the runs took {counts} updates, not {updates}")
    logs = updates_of(scratch, first), updates_of(scratch, second)
    learned = any(not line["skipped"] and line["grad_norm"] for line in logs[0])
    scratch.require_of_numbers(learned, "no update was applied")
    for one, other in zip(*logs, strict=True):
        for key in ("loss", "grad_norm"):
            fault = f"update {one['update']} has a {key} of {one[key]} against {other[key]}"
            scratch.require_of_numbers(one[key] == other[key], fault)
    scratch.require_of_numbers(same_weights(scratch, first, second), "the weights differ")
    fault = f"the scores are {first['metrics']} against {second['metrics']}"
    scratch.require_of_numbers(first["metrics"] == second["metrics"], fault)

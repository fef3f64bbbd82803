"""The keyword arguments that `Pipeline` and `plan` share, and what they become for the trainer."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import torch

from ._optimizers import Optimizer
from ._placement import Placement

AUTOCASTS = {"f32": None, "bf16": torch.bfloat16, "f16": torch.float16}

_PIPELINE_KEYS = (
    *("device_memory", "available_memory_proportion", "schedule", "recompute", "cuda_graphs"),
    *("executable_cache_dir", "timeout_seconds"),
)


class Options(TypedDict, total=False):
    """docs/python.md describes each."""

    optimizer: Optimizer
    micro_batches: int
    precision: Literal["f32", "bf16", "f16"]
    seed: int
    whole_batch_loss: bool
    blocks: Sequence[str]
    varying: Mapping[str, Sequence[int]]
    pipelined_layers: Placement | None
    devices: int | Sequence[str | torch.device]
    replicas: int
    threads: int
    device_memory: int | str
    available_memory_proportion: Mapping[int, float] | Mapping[str, float]
    schedule: Literal["auto", "gpipe", "1f1b", "zero-bubble"]
    recompute: Literal["auto", "always", "never"]
    cuda_graphs: bool | Literal["auto"]
    deterministic: bool
    executable_cache_dir: str
    timeout_seconds: int


def check_options(options: Options) -> None:
    for key in options.keys() - Options.__annotations__.keys():
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"there is no argument `{key}`. These may be given: {known}")
    if options.get("precision", "f32") not in AUTOCASTS:
        raise ValueError(f"`precision` is one of {list(AUTOCASTS)}, not {options['precision']!r}")
    if "optimizer" in options and not isinstance(options["optimizer"], Optimizer):
        raise TypeError(
            "`optimizer` is `baton.AdamW`, `baton.LAMB` or `baton.SGD`, which take the arguments of "
            "their namesakes in `torch.optim`"
        )
    given: Mapping[str, Any] = options
    for key in ("replicas", "threads", "devices"):
        count = given.get(key, 1)
        is_a_list = key == "devices" and isinstance(count, list | tuple) and count
        if not is_a_list and not (isinstance(count, int) and 0 < count < 2**16):
            raise ValueError(f"`{key}` is a whole number from 1, not {count!r}")


def machine(options: Options) -> tuple[dict[str, Any], list[int]]:
    """Returns what `src/setting.rs` reads, and the GPUs that this process may use."""
    devices = options.get("devices")
    if devices is None or isinstance(devices, int):
        text = None if devices is None else str(devices)
        gpus = _default_gpus(devices) if torch.cuda.is_available() else []
    else:
        listed = [torch.device(device) for device in devices]
        if {device.type for device in listed} not in ({"cpu"}, {"cuda"}):
            raise ValueError(f'`devices` lists only GPUs or only "cpu", not {list(devices)}')
        gpus = [device.index or 0 for device in listed if device.type == "cuda"]
        text = "".join(f"{gpu}," for gpu in gpus) or str(len(listed))
    chosen = {"replicas": options.get("replicas", 1), "threads": options.get("threads")}
    # The trainer refuses a GPU that is not there.
    present = [gpu for gpu in gpus if gpu < torch.cuda.device_count()]
    return {**chosen, "on_gpus": bool(gpus), "devices": text}, present


def _default_gpus(count: int | None) -> list[int]:
    """Follows the trainer: a rank takes the next GPUs of its machine, unless it sees only its own."""
    visible = torch.cuda.device_count()
    local_rank = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID"))
    ranks = os.environ.get("WORLD_SIZE", os.environ.get("SLURM_STEP_NUM_TASKS", "1"))
    count = count or (visible if ranks == "1" else 1)
    first = 0 if visible <= count or ranks == "1" else int(local_rank or 0) * count
    return list(range(first, first + count))


def config(options: Options, layers: dict[str, list[int]] | None, count: int) -> dict[str, Any]:
    """Returns the trainer's config, for updates of `count` micro-batches."""
    given: Mapping[str, Any] = options
    pipeline = {key: given[key] for key in _PIPELINE_KEYS if given.get(key) is not None}
    pipeline |= {
        "gradientAccumulation": count,
        # The layers were captured in this precision.
        "force_precision": True,
        # A mask of minus infinity may cross an edge.
        "enableFloatingPointExceptions": False,
    }
    if layers is not None:
        pipeline["pipelined_layers"] = layers
    precision = options.get("precision", "f32")
    return {"seed": options.get("seed", 0), "precision": precision, "pipeline": pipeline}

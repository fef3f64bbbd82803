"""Times FrozenInTime in PyTorch on one GPU, in bf16, and prints one JSON line.

The batch has 210 pairs. With whole-batch negatives and several micro-batches, this is GradCache.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import torch
from gpu_model import Feed, OnBytes, sizes_of
from gpu_runs import BATCH, PUBLISHED_ROWS, Task, Workload
from updates import Update, accumulate, grad_cache, infer

# The compiler's graphs run plainly once, are recorded at the second pass, and then replay.
WARM_UPS = 3


def median_seconds(work: Callable[[], object], repeats: int, device: torch.device) -> float:
    """Between the ends of two calls. On a GPU the host may be a call ahead, as it is in training."""
    if device.type == "cpu":
        times = []
        for _ in range(repeats + 1):
            work()
            times.append(time.perf_counter())
        return statistics.median(end - start for start, end in pairwise(times))
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for index, end in enumerate(ends):
        work()
        end.record()
        if index:
            ends[index - 1].synchronize()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(ends)) / 1e3


def ceiling(device: torch.device) -> float:
    """FLOP/s on one large product. Random numbers draw the power that real ones do."""
    side, kind = (8192, torch.bfloat16) if device.type == "cuda" else (1024, torch.float32)
    left, right, out = (torch.randn(side, side, device=device, dtype=kind) for _ in range(3))
    return 2 * side**3 / median_seconds(lambda: torch.mm(left, right, out=out), 30, device)


def tensor_bytes() -> int:
    """The allocator's peak. A replay allocates nothing, so the rest of the graphs' pools is added."""
    segments = torch.cuda.memory_snapshot()
    pools = [segment for segment in segments if tuple(segment["segment_pool_id"]) != (0, 0)]
    unseen = sum(segment["total_size"] - segment["allocated_size"] for segment in pools)
    return torch.cuda.max_memory_allocated() + unseen


def prepare(options: argparse.Namespace, device: torch.device) -> tuple[OnBytes, Update]:
    config, text = Workload(options.config).documents()
    sizes, task = sizes_of(config, text), Task(options.task)
    frames = config["data_loader"]["training"]["video_params"]["num_frames"]
    torch.backends.cuda.enable_cudnn_sdp(not options.no_cudnn)
    with device:
        pairs = BATCH if task is Task.WHOLE_BATCH else PUBLISHED_ROWS
        model = OnBytes(sizes, pairs, cudnn=not options.no_cudnn)
    parts = Feed(
        sizes, frames, options.rows, device, bool(options.compile), task is not Task.INFERENCE
    )
    if task is Task.INFERENCE:
        return model, infer(model, parts)
    if task is Task.WHOLE_BATCH and len(parts) > 1:
        return model, grad_cache(model, parts)
    if options.compile:
        mode = "reduce-overhead" if options.compile == "inductor" else None
        model.compile(backend=options.compile, mode=mode, fullgraph=True, dynamic=False)
    return model, accumulate(model, parts, replays=bool(options.compile))


def measure(options: argparse.Namespace, device: torch.device) -> dict[str, object]:
    model, update = prepare(options, device)
    on_gpu = device.type == "cuda"
    for _ in range(WARM_UPS):
        update()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = median_seconds(update, options.updates, device)
    memory = tensor_bytes() if on_gpu else None
    if on_gpu and options.compile and torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]:
        raise SystemExit("error: the compiler did without CUDA graphs, so this is not its best")
    if not math.isfinite(model.logit_scale.item()):
        raise SystemExit("error: the weights are no longer finite")
    return {
        "samples_per_second": BATCH / seconds,
        "update_seconds": seconds,
        "tensor_bytes": memory,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("config", type=Path, help="one of Baton's, which has the sizes")
    add("--task", choices=[task.value for task in Task], default=Task.PUBLISHED.value)
    sizes = [rows for rows in range(1, BATCH + 1) if BATCH % rows == 0]
    add("--rows", type=int, choices=sizes, default=PUBLISHED_ROWS, help="of a micro-batch")
    add("--updates", type=int, default=20, help="timed, after those that warm up")
    add("--compile", choices=("inductor", "cudagraphs"), help="the backend of torch.compile")
    add("--no-cudnn", action="store_true", help="libtorch's own kernels, and no convolution")
    add("--ceiling", action="store_true", help="times one large matrix product instead")
    add("--accelerator", choices=("cuda", "cpu"), default="cuda", help="`cpu` rehearses, in f32")
    options = parser.parse_args()
    if options.task == Task.PUBLISHED.value and options.rows % PUBLISHED_ROWS:
        parser.error(f"the published loss needs --rows to be a multiple of {PUBLISHED_ROWS}")
    if options.compile and options.task != Task.PUBLISHED.value:
        parser.error("--compile is for the published task")
    torch.manual_seed(0)
    device = torch.device(options.accelerator)
    print(json.dumps({"flops": ceiling(device)} if options.ceiling else measure(options, device)))


if __name__ == "__main__":
    main()

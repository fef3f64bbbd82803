"""Times a Llama of `transformers` on two CPU cores, under Baton and under PyTorch's pipelines.

    python llama.py [--widths 512 128] [--updates N] [--modes baton 1F1B ...]

Baton takes the model as it is. For `torch.distributed.pipelining` it is staged and balanced by hand,
with a fused optimizer and one process a core. `DeepSpeed` is a further mode, if that is installed.
"""

import argparse
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

BLOCKS, VOCABULARY, TOKENS, MICRO_BATCHES, RATE = 8, 4096, 128, 16, 1e-4
SCHEDULES = ("GPipe", "1F1B", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble")
# Each stage has so many blocks. At width 128 the head costs about two of them.
CUTS = {
    512: {"two": (4, 4), "interleaved": (2, 2, 2, 2), "v": (2, 2, 2, 2)},
    128: {"two": (5, 3), "interleaved": (3, 2, 2, 1), "v": (2, 3, 2, 1)},
}

# An update returns the loss, on a rank that has it.
Update = Callable[[], float | None]


def llama(width: int) -> hf.LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": VOCABULARY}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=BLOCKS, num_attention_heads=width // 64)
    return hf.LlamaForCausalLM(config)


def with_baton(width: int, ids: Tensor) -> Update:
    import baton

    batch = {"input_ids": ids, "labels": ids}
    options: Any = {"devices": ["cpu"] * 2, "threads": 1, "micro_batches": MICRO_BATCHES}
    pipe = baton.Pipeline(llama(width), batch, optimizer=baton.AdamW(lr=RATE), **options)
    return lambda: pipe.step(batch).loss


class Stage(nn.Module):
    def __init__(self, model: hf.LlamaForCausalLM, cuts: tuple[int, ...], index: int) -> None:
        super().__init__()
        self.blocks = model.model.layers[sum(cuts[:index]) : sum(cuts[: index + 1])]
        self.stem = model.model.embed_tokens if index == 0 else nn.Identity()
        is_last = index == len(cuts) - 1
        self.head = nn.Sequential(*([model.model.norm, model.lm_head] if is_last else []))
        self.rotations = model.model.rotary_emb(torch.empty(0), torch.arange(TOKENS)[None])

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = block(x, position_embeddings=self.rotations)
        return self.head(x)


def next_token_loss(logits: Tensor, ids: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), F.pad(ids[:, 1:], (0, 1), value=-100).flatten())


def with_pipelining(width: int, ids: Tensor, mode: str) -> Update:
    from torch.distributed import pipelining

    dist.init_process_group("gloo")
    layout = "v" if mode == "ZBVZeroBubble" else "interleaved" if "Inter" in mode else "two"
    cuts, rank, model = CUTS[width][layout], dist.get_rank(), llama(width)
    owned = [rank, 3 - rank] if layout == "v" else list(range(rank, len(cuts), 2))
    modules = nn.ModuleList(Stage(model, cuts, index) for index in owned)
    stages = [
        pipelining.PipelineStage(module, index, len(cuts), torch.device("cpu"))
        for module, index in zip(modules, owned, strict=True)
    ]
    if layout == "v":  # torch 2.11's handshake sends to itself, which Gloo refuses
        for stage in stages:
            stage._get_init_p2p_neighbors_ops = list  # type: ignore[method-assign]
    kind = getattr(pipelining, f"Schedule{mode}")
    schedule = kind(stages[0] if layout == "two" else stages, MICRO_BATCHES, next_token_loss)
    optimizer = torch.optim.AdamW(modules.parameters(), RATE, fused=True)

    def update() -> float | None:
        losses: list[Tensor] = []
        target = {"target": ids, "losses": losses} if len(cuts) - 1 in owned else {}
        schedule.step(*([ids] if 0 in owned else []), **target, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        return torch.stack(losses).mean().item() if losses else None

    return update


def with_deepspeed(width: int, ids: Tensor) -> Update:
    import deepspeed

    deepspeed.init_distributed("gloo")
    stages = [
        Stage(model, CUTS[width]["two"], index) for model in [llama(width)] for index in (0, 1)
    ]
    module = deepspeed.PipelineModule(
        stages, 2, loss_fn=next_token_loss, partition_method="uniform"
    )
    optimizer = torch.optim.AdamW(module.parameters(), RATE, fused=True)
    config = {"train_batch_size": MICRO_BATCHES, "train_micro_batch_size_per_gpu": 1}
    config |= {"gradient_clipping": 0, "steps_per_print": 10**9}
    engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
    return lambda: engine.train_batch(iter([(row, row) for row in ids.split(1)])).item()


def serve(width: int, mode: str) -> None:
    """Runs an update for each line of standard input, and prints this process's figures."""
    torch.set_num_threads(1)
    ids = torch.randint(VOCABULARY, (MICRO_BATCHES, TOKENS), generator=torch.manual_seed(1))
    makers = {"baton": with_baton, "DeepSpeed": with_deepspeed}
    update = makers[mode](width, ids) if mode in makers else with_pipelining(width, ids, mode)
    for _ in sys.stdin:
        start = time.perf_counter()
        loss, seconds = update(), time.perf_counter() - start
        mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        figures = {"seconds": seconds, "mebibytes": mebibytes, "loss": loss or 0}
        os.write(1, f"\n{json.dumps(figures)}\n".encode())


def start(width: int, mode: str) -> list[Any]:
    command = [sys.executable, __file__, "--widths", str(width), "--only", mode]
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    ranks = [meeting | {"WORLD_SIZE": "2", "RANK": it, "LOCAL_RANK": it} for it in "01"]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    each = [{}] if mode == "baton" else ranks
    return [subprocess.Popen(command, env=os.environ | own, **pipes) for own in each]


def take_turn(processes: list[Any]) -> list[dict[str, float]]:
    for process in processes:
        print(file=process.stdin, flush=True)
    lines = [next(it for it in own.stdout if it.startswith('{"seconds"')) for own in processes]
    return list(map(json.loads, lines))


def compare(width: int, modes: list[str], updates: int) -> None:
    """The modes take turns, an update at a time, so that a change in the machine's speed hits all."""
    started, losses = {}, {}
    for mode in modes:
        started[mode] = start(width, mode)
        warm_up = [take_turn(started[mode]) for _ in range(2)]
        losses[mode] = max(rank["loss"] for rank in warm_up[1])
    rounds = [{mode: take_turn(started[mode]) for mode in modes} for _ in range(updates)]
    print(f"Width {width}: tokens a second, peak MiB of all processes, the second update's loss")
    for mode in modes:
        seconds = statistics.median(max(rank["seconds"] for rank in it[mode]) for it in rounds)
        speed, memory = (
            MICRO_BATCHES * TOKENS / seconds,
            sum(it["mebibytes"] for it in rounds[-1][mode]),
        )
        print(f"  {mode:24}{speed:8.0f}{memory:8.0f}{losses[mode]:10.5f}", flush=True)
    for process in (process for own in started.values() for process in own):
        process.kill()
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", choices=CUTS, default=list(CUTS))
    parser.add_argument("--modes", nargs="+", default=["baton", *SCHEDULES])
    parser.add_argument("--updates", type=int, default=7)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    args = parser.parse_args()
    for width in args.widths:
        if args.only:
            serve(width, args.only)
        else:
            compare(width, args.modes, args.updates)


if __name__ == "__main__":
    main()

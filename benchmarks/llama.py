"""Times a Llama of `transformers` on two CPU cores, under Baton and under PyTorch's pipelines.

    python llama.py [--widths 512 128] [--updates N] [--modes baton 1F1B ...]

Baton takes the model as it is. For `torch.distributed.pipelining` it is staged and balanced by hand,
with a fused optimizer and one process a core. `DeepSpeed` is a further mode, if that is installed.
"""

import argparse
import json
import os
import resource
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


def measure(width: int, mode: str, updates: int) -> None:
    """Prints this process's figures, after two updates that warm up."""
    torch.set_num_threads(1)
    ids = torch.randint(VOCABULARY, (MICRO_BATCHES, TOKENS), generator=torch.manual_seed(1))
    makers = {"baton": with_baton, "DeepSpeed": with_deepspeed}
    update = makers[mode](width, ids) if mode in makers else with_pipelining(width, ids, mode)
    loss, seconds = [update(), update()][1], []
    for _ in range(updates):
        start = time.perf_counter()
        update()
        seconds.append(time.perf_counter() - start)
    mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    figures = {"seconds": statistics.median(seconds), "mebibytes": mebibytes, "loss": loss}
    os.write(1, f"\n{json.dumps(figures)}\n".encode())


def compare(width: int, modes: list[str], updates: int) -> None:
    print(
        f"Width {width}: tokens a second, peak MiB of all processes, and the second update's loss"
    )
    for mode in modes:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher = [] if mode == "baton" else [*torchrun, "--nproc-per-node=2"]
        own = [__file__, "--widths", str(width), "--updates", str(updates), "--only", mode]
        ended = subprocess.run(
            [sys.executable, *launcher, *own], capture_output=True, text=True, check=False
        )
        if ended.returncode != 0:
            sys.exit(f"{mode} failed:\n{ended.stderr}")
        ranks = [json.loads(it) for it in ended.stdout.splitlines() if it.startswith('{"seconds"')]
        speed = MICRO_BATCHES * TOKENS / max(rank["seconds"] for rank in ranks)
        memory, loss = sum(it["mebibytes"] for it in ranks), max(it["loss"] or 0 for it in ranks)
        print(f"  {mode:24}{speed:8.0f}{memory:8.0f}{loss:10.5f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", choices=CUTS, default=list(CUTS))
    parser.add_argument("--modes", nargs="+", default=["baton", *SCHEDULES])
    parser.add_argument("--updates", type=int, default=5)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    args = parser.parse_args()
    for width in args.widths:
        if args.only:
            measure(width, args.only, args.updates)
        else:
            compare(width, args.modes, args.updates)


if __name__ == "__main__":
    main()

"""One update of the peer, or one run of its inference, on the CPU or on a GPU.

A micro-batch is taken from its sequence just before its pass, so the sequence may copy it then.
"""

import contextlib
from collections.abc import Callable, Sequence

import torch
from frozen import FrozenInTime
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor, Tensor]
Update = Callable[[], None]


def precision(batch: Batch) -> contextlib.AbstractContextManager[object]:
    """For forward passes: bf16 products on a GPU, and f32 on the CPU."""
    return torch.autocast("cuda", torch.bfloat16) if batch[2].is_cuda else contextlib.nullcontext()


def adamw(model: nn.Module) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), 3e-5, (0.98, 0.9), weight_decay=0.2, fused=True)


def accumulate(model: nn.Module, parts: Sequence[Batch], replays: bool = False) -> Update:
    """A model that `replays` CUDA graphs overwrites the gradients of its last pass, so their sums
    need tensors of their own."""
    optimizer = adamw(model)
    no_sync = getattr(model, "no_sync", contextlib.nullcontext)
    keeps_sums = replays and len(parts) > 1
    if keeps_sums:
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)

    def loss(part: Batch) -> Tensor:
        if replays:
            torch.compiler.cudagraph_mark_step_begin()
        with precision(part):
            return model(*part) / len(parts)

    def update() -> None:
        with no_sync():
            for index in range(len(parts) - 1):
                loss(parts[index]).backward()
        loss(parts[-1]).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=not keeps_sums)

    return update


def grad_cache(model: FrozenInTime, parts: Sequence[Batch]) -> Update:
    optimizer = adamw(model)

    def encode(index: int, seed: int) -> Tensor:
        ids, mask, video = part = parts[index]
        # `torch.manual_seed` would also seed every other kind of device, which takes longer.
        (torch.cuda if video.is_cuda else torch.default_generator).manual_seed(seed + index)
        with precision(part):
            return torch.stack([model.encode_text(ids, mask), model.encode_video(video)]).float()

    def update() -> None:
        seed = int(torch.randint(1 << 30, ()))
        with torch.no_grad():
            pairs = torch.cat([encode(i, seed) for i in range(len(parts))], 1)
        model.loss(*pairs.requires_grad_()).backward()
        assert pairs.grad is not None
        for i, gradient in enumerate(pairs.grad.chunk(len(parts), 1)):
            encode(i, seed).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    return update


def infer(model: FrozenInTime, parts: Sequence[Batch]) -> Update:
    model.eval()
    if model.logit_scale.is_cuda:  # cast once, where autocast would cast in every pass
        model.bfloat16()

    @torch.inference_mode()
    def update() -> None:
        results = [
            (model.encode_text(ids, mask), model.encode_video(video)) for ids, mask, video in parts
        ]
        for text, video in results:
            text.cpu()
            video.cpu()

    return update

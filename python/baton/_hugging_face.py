"""What Baton knows of Hugging Face's libraries. It imports none that the caller has not."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ._errors import CaptureError


def is_a(model: object, library: str, name: str) -> bool:
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], name))


def pretrained_models(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields the models of `transformers` in this one, with their paths, the outermost first."""
    for path, module in model.named_modules():
        if is_a(module, "transformers", "PreTrainedModel"):
            yield path, module


def prepare_for_capture(copied: nn.Module) -> None:
    """Turns off the cache of keys, which no pass reads, and checkpointing, which Baton does itself."""
    for _, model in pretrained_models(copied):
        if getattr(model.config, "use_cache", False):
            model.config.use_cache = False
        for module in model.modules():
            if getattr(module, "gradient_checkpointing", False):
                module.gradient_checkpointing = False


def rebuilt_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Returns values for the buffers on the meta device, from the model's own initialiser."""
    rebuilt, owners = {}, list(pretrained_models(model))
    for path, module in model.named_modules():
        empty = {name: it for name, it in module.named_buffers(recurse=False) if it.is_meta}
        if not empty:
            continue
        blank = copy.copy(module)
        marks = {name: _marked(buffer) for name, buffer in empty.items()}
        blank._buffers = {**module._buffers, **{name: it.clone() for name, it in marks.items()}}
        blank._parameters = {
            name: weight if weight is None else nn.Parameter(weight.detach().to("meta"))
            for name, weight in module._parameters.items()
        }
        for _, owner in [it for it in owners if path.startswith(it[0])][-1:]:
            with torch.random.fork_rng([]):
                owner._init_weights(blank)
        for name, mark in marks.items():
            value, full = blank.get_buffer(name), f"{path}.{name}".lstrip(".")
            is_saved = name not in module._non_persistent_buffers_set
            is_set = not value.is_meta and not (value == mark).any()
            if not is_set and not is_saved:
                raise CaptureError(
                    f"the buffer `{full}` is on the meta device, and no checkpoint has it. Build "
                    "the model under `accelerate.init_empty_weights()`, which keeps buffers real"
                )
            rebuilt[full] = value if is_set else torch.zeros_like(mark)
    return rebuilt


def _marked(like: Tensor) -> Tensor:
    """Returns a tensor with a value that no initialiser gives."""
    if like.dtype == torch.bool:
        return torch.full(like.shape, 2, dtype=torch.uint8)
    limits = torch.finfo(like.dtype) if like.is_floating_point() else torch.iinfo(like.dtype)
    return torch.full(like.shape, limits.max - 1, dtype=like.dtype)


def native_operator(operator: Any, arguments: list[Any]) -> Any:
    """Returns libtorch's own operator for one that is written in Python, if it takes these arguments."""
    if operator.name() == "transformers::grouped_mm_fallback":
        is_aligned = all(size % 8 == 0 for size in arguments[1].value.shape[1:])
        return torch.ops.aten._grouped_mm.default if is_aligned else operator
    return operator

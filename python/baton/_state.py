"""Finds state that Python keeps from one pass to the next, which a capture would freeze."""

import itertools
import logging
import pickle
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ._errors import CaptureError, place

_DEPTH = 3
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_ADVICE = (
    "A capture would freeze that. Keep such state in a buffer that `forward` changes in place, or "
    "pass it in the batch, and draw random numbers with torch"
)


def refuse_unless_repeatable(
    model: nn.Module, run: Callable[[], Any], result: Any, buffers: dict[str, Tensor]
) -> None:
    """`run` has just given `result`, from these `buffers`. A second pass must give it again, and leave
    every attribute as the first did. So a cache passes, and a counter does not."""
    before = _attributes(model)
    for name, buffer in model.named_buffers():
        if name in buffers and buffers[name].shape == buffer.shape:
            buffer.data = buffers[name]
    again = tensors_of(run())
    for (path, name), state in _attributes(model).items():
        if before.get((path, name)) != state:
            raise CaptureError(f"{place(path)} changes its `{name}` in every pass. {_ADVICE}")
    first = tensors_of(result)
    if len(first) != len(again) or not all(map(_are_close, first, again)):
        raise CaptureError(
            f"two passes over one batch give different results, so Python keeps some state between "
            f"them. {_ADVICE}"
        )


def tensors_of(result: Any) -> list[Tensor]:
    return [leaf.detach() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]


def _are_close(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, equal_nan=True)


def _attributes(model: nn.Module) -> dict[tuple[str, str], object]:
    return {
        (path, name): _state(value, _DEPTH)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in _OF_EVERY_MODULE
    }


def _state(value: Any, depth: int) -> object:
    """Returns what changes when the value does."""
    if isinstance(value, int | float | str | itertools.count):
        return repr(value)
    if isinstance(value, Tensor):
        return repr(value.item()) if value.numel() == 1 and not value.is_meta else None
    if type(value).__module__.startswith("numpy") and not callable(value):
        return hash(pickle.dumps(value))
    if depth == 0 or isinstance(value, nn.Module | type | ModuleType | logging.Logger):
        return None
    if not isinstance(value, list | tuple | set | deque):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return [_state(item, depth - 1) for item in value]

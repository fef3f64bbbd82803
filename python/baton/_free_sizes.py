"""Stands in, during a capture, for common calls that would fix the number of rows."""

import builtins
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ._survey import Function


@contextmanager
def symbolic_len(model: nn.Module, function: Function) -> Iterator[None]:
    """Python's `len` must give a plain number, and would fix the rows."""

    def length(sized: Any) -> Any:
        return sized.shape[0] if isinstance(sized, Tensor) and sized.dim() else builtins.len(sized)

    homes = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    homes = {home for home in homes & sys.modules.keys() if home.split(".")[0] != "torch"}
    spaces = [vars(sys.modules[home]) for home in homes] + [getattr(function, "__globals__", {})]
    changed = []
    try:
        for space in spaces:
            if "len" not in space:
                space["len"] = length
                changed.append(space)
        yield
    finally:
        for space in changed:
            del space["len"]


class SoftTargets(TorchFunctionMode):
    """libtorch's cross entropy counts the rows as a plain number if its targets are probabilities."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = kwargs or {}
        if func is not F.cross_entropy or not args[1].is_floating_point():
            return func(*args, **named)
        logits, targets = args
        smoothing, weight = named["label_smoothing"], named["weight"]
        targets = targets * (1 - smoothing) + smoothing / logits.shape[1]
        if weight is not None:
            targets = targets * weight.view(-1, *[1] * (logits.dim() - 2))
        losses = -(logits.float().log_softmax(1) * targets).sum(1)
        reduction = named["reduction"]
        return losses if reduction == "none" else getattr(losses, reduction)()

"""Passes tensors to the native library and back, through a list that each thread has."""

from collections.abc import Iterable

import torch
from torch import Tensor

from . import _native


def put(tensors: Iterable[Tensor]) -> None:
    torch.ops.baton.put.default(list(tensors))


def take() -> list[Tensor]:
    return torch.ops.baton.take.default()


def run(program: _native.Program, inputs: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    """Runs a program on this thread, under ordinary autograd."""
    put([*inputs, *weights])
    program.run(len(inputs))
    return take()

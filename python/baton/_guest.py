"""Leaves the process's torch as it was, after each call."""

import atexit
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from . import _native

# These are closed before Python ends, while their threads can still take the GIL.
open_pipelines: weakref.WeakSet[Any] = weakref.WeakSet()


@contextmanager
def plain_modes() -> Iterator[None]:
    """Sets aside the caller's `no_grad`, `inference_mode`, autocast and default device."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if torch.is_autocast_enabled("cpu"):
            stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def same_threads() -> Iterator[None]:
    """A device's thread sets its own number of kernel threads, which torch makes the default."""
    count = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(count)


@contextmanager
def on_gpus(gpus: Sequence[int], *, deterministic: bool) -> Iterator[None]:
    """Lends Baton these GPUs' generators, and sets deterministic mode, which all threads share."""
    if not gpus:
        yield
        return
    was_on = torch.are_deterministic_algorithms_enabled()
    warned = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = torch._C._get_deterministic_fill_uninitialized_memory()
    states = [torch.cuda.get_rng_state(gpu) for gpu in gpus]
    torch._C._set_deterministic_algorithms(deterministic, warn_only=False)
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    try:
        yield
    except RuntimeError as error:
        facts, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        raise ValueError(
            f"{facts} has no deterministic CUDA kernel, so no two runs would give the same bits. "
            "Use another operator, or give `deterministic=False`"
        ) from None
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=warned)
        torch._C._set_deterministic_fill_uninitialized_memory(filled)
        for gpu, state in zip(gpus, states, strict=True):
            torch.cuda.set_rng_state(state, gpu)


@atexit.register
def _leave() -> None:
    for pipeline in list(open_pipelines):
        pipeline.close()
    uncaught = getattr(sys, "last_value", None)
    _native.leave_ranks(None if uncaught is None else repr(uncaught))

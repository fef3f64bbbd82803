"""Reads a loader's epochs so that each depends on the seed and its number alone."""

import hashlib
import itertools
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset


def check_loader(loader: Any) -> int:
    """Returns the number of batches in an epoch."""
    if any(isinstance(it, DistributedSampler) and it.num_replicas > 1 for it in _parts(loader)):
        raise ValueError("every rank takes the whole batch, so use no `DistributedSampler`")
    try:
        length = len(loader)
    except TypeError:
        raise TypeError(
            "`fit` needs a loader with a length. Give its dataset a `__len__`, or call `step`"
        ) from None
    if length == 0:
        raise ValueError("the loader has no batch")
    return length


def why_inexact(loader: Any) -> str | None:
    """Returns why a resume may see other batches than an unbroken run, if it may."""
    if isinstance(loader, list | tuple):
        return None
    if not isinstance(loader, DataLoader):
        return "the loader is no DataLoader, so Baton cannot know that it repeats an epoch"
    if loader.persistent_workers:
        return "persistent workers keep their random state from epoch to epoch"
    if not loader.in_order:
        return "batches come as the workers finish them"
    if isinstance(loader.dataset, IterableDataset):
        return "the dataset is a stream, so Baton cannot know that it repeats an epoch"
    return None


def epoch_of(loader: Iterable[Any], seed: int, epoch: int, skipped: int = 0) -> Iterator[Any]:
    """Yields an epoch's batches but for the first `skipped`, which are read all the same: later ones may
    draw after them. The process's own generators are left as they are."""
    own_seed = int.from_bytes(hashlib.sha256(f"{seed} {epoch}".encode()).digest()[:4], "little")
    for part in _parts(loader):
        if isinstance(getattr(part, "generator", None), torch.Generator):
            part.generator.manual_seed(own_seed)
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)
    outer = _states()
    torch.default_generator.manual_seed(own_seed)
    random.seed(own_seed)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(own_seed)
    is_inside = True
    try:
        for batch in itertools.islice(loader, skipped, None):
            inner, is_inside = _states(), False
            _restore(outer)
            yield batch
            outer, is_inside = _states(), True
            _restore(inner)
    finally:
        if is_inside:
            _restore(outer)


def _parts(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [getattr(owner, "sampler", None) for owner in (loader, batch_sampler)]
    return [loader, getattr(loader, "dataset", None), batch_sampler, *samplers]


def _states() -> list[Any]:
    numpy = sys.modules.get("numpy.random")
    return [torch.get_rng_state(), random.getstate(), numpy and numpy.get_state()]


def _restore(states: list[Any]) -> None:
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    if states[2] is not None:
        sys.modules["numpy.random"].set_state(states[2])

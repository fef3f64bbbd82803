"""Reads a loader's epochs so that each depends only on the seed, its number and a saved state."""

import copy
import hashlib
import io
import itertools
import os
import random
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ._job import log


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


class Epochs:
    """Reads a loader's epochs. A run keeps what a stateful dataset or sampler has at the start of each.

    A resume goes back to that start and reads up to its batch again. A `StatefulDataLoader`'s own state
    would be faster, and not exact: it lacks the global generators, from which transforms draw.
    """

    def __init__(self, loader: Any, seed: int) -> None:
        self.loader, self.seed = loader, seed
        parts = {id(it): it for it in _parts(loader) if not isinstance(it, DataLoader)}.values()
        methods = ("state_dict", "load_state_dict")
        self._stateful = [it for it in parts if all(hasattr(it, name) for name in methods)]
        self._fault: str | None = None
        self._folder: Path | None = None
        self._resumes, self._writes, self._has_begun = False, False, False
        try:
            _decoded(self._state())
        except Exception as error:  # noqa: BLE001 - the loader may still be read
            self._stateful = []
            self._fault = (
                f"its state cannot be saved as tensors and plain values ({type(error).__name__})"
            )

    def keep_in(self, run: str, *, resumes: bool, writes: bool) -> None:
        """Keeps the states in a run's folder. One rank `writes` them."""
        if "://" not in run:
            self._folder, self._resumes, self._writes = Path(run, "loader"), resumes, writes
        elif self._stateful:
            self._fault = "a loader's state is not kept in a bucket"

    def why_inexact(self) -> str | None:
        """Returns why a resume may see other batches than an unbroken run, if it may."""
        loader = self.loader
        if self._fault or isinstance(loader, list | tuple):
            return self._fault
        if isinstance(loader, DataLoader):
            if loader.persistent_workers:
                return "persistent workers keep their random state from epoch to epoch"
            if not loader.in_order:
                return "batches come as the workers finish them"
            if not isinstance(loader.dataset, IterableDataset):
                return None
        stream = loader.dataset if isinstance(loader, DataLoader) else loader
        if any(part is stream for part in self._stateful):
            return None
        return "the data is a stream without a `state_dict`, so Baton cannot know that it repeats"

    def peek(self) -> Iterator[Any]:
        """Yields the first batch, if there is one, and leaves a stateful loader as it was."""
        state = self._state()
        first = list(itertools.islice(epoch_of(self.loader, self.seed, 0), 1))
        self._load(state)
        yield from first

    def read(self, epoch: int, skipped: int) -> Iterator[Any]:
        if not self._stateful:
            yield from epoch_of(self.loader, self.seed, epoch, skipped)
            return
        if not self._has_begun:
            self._begin(epoch, skipped)
        batches = epoch_of(self.loader, self.seed, epoch, skipped)
        first = list(itertools.islice(batches, 1))
        if not first:
            # A state from the end of an epoch may make a stream end that one first.
            batches = epoch_of(self.loader, self.seed, epoch, skipped)
        for count, batch in enumerate(itertools.chain(first, batches), skipped + 1):
            if count == len(self.loader):
                # The trainer asks for no more, and a stream may rewind only after its last batch.
                batch = copy.deepcopy(batch)
                next(batches, None)
                self._save(epoch + 1)
            yield batch

    def _begin(self, epoch: int, skipped: int) -> None:
        self._has_begun = True
        file = self._folder and self._folder / f"epoch-{epoch}.pt"
        if file and self._resumes and file.exists():
            self._load(file.read_bytes())
        elif file and (epoch or skipped):
            log.warning("this resume may not be exact, since %s is missing", file)
        else:
            self._save(epoch)

    def _save(self, epoch: int) -> None:
        if self._folder and self._writes:
            self._folder.mkdir(exist_ok=True)
            draft = self._folder / "state.partial"
            with draft.open("wb") as file:
                file.write(self._state())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._folder / f"epoch-{epoch}.pt")

    def _state(self) -> bytes:
        contents = io.BytesIO()
        torch.save([part.state_dict() for part in self._stateful], contents)
        return contents.getvalue()

    def _load(self, state: bytes) -> None:
        if state != self._state():
            for part, own in zip(self._stateful, _decoded(state), strict=True):
                part.load_state_dict(own)


def _decoded(state: bytes) -> list[Any]:
    """A run's folder may come from elsewhere, so no code in it is run."""
    return torch.load(io.BytesIO(state), weights_only=True)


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

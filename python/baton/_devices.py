"""A job's running devices. They can be stopped and started again without a loss."""

import json
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import _handover, _native
from ._batches import Fields, joined, largest, longest_part, micro_batches_of
from ._buffers import packed, unpacked
from ._capture import Capture
from ._guest import on_gpus, plain_modes, same_threads
from ._job import Job
from ._marks import are_alike, exact_mark, rough_mark
from ._network import EVALUATE, TRAIN, Route
from ._weights import FirstWeights


class Devices:
    def __init__(self, job: Job, first: FirstWeights) -> None:
        self.job, self.first = job, first
        self.start(self._first_stored)
        try:
            self._check_first_weights_agree()
        except BaseException:
            self.engine.close()
            raise

    def first_weight(self, name: str) -> Tensor:
        buffers = self.job.request.stand_ins.buffers
        return buffers[name] if name in buffers else self.first.read(name)

    def _first_stored(self, name: str) -> Tensor:
        _, role = self.job.network.weights[name]
        return packed(self.first_weight(name)) if role == "buffer" else self.first_weight(name)

    def _check_first_weights_agree(self) -> None:
        """Those on the meta device are left out, as each rank reads only its own from the files."""
        if self.engine.is_alone:
            return
        tensors = {**self.job.constants, **self.first.tensors, **self.job.request.stand_ins.buffers}
        marks = {name: rough_mark(it) for name, it in tensors.items() if not it.is_meta}
        leaders, *others = map(json.loads, self.engine.exchange(json.dumps(marks), None))
        for own in others:
            if name := _first_unlike(leaders, own):
                raise ValueError(
                    f"the ranks have different values for `{name}`. Call `torch.manual_seed` with "
                    "one seed before they build the model"
                )

    def start(self, read: Callable[[str], Tensor] | None) -> None:
        """Without `read`, a checkpoint must give the weights. Later starts keep the placement."""
        job = self.job
        put = None if read is None else lambda name: _handover.put([read(name)])
        with self.lent(), same_threads():
            self.engine = _native.Engine(job.setting(), put)
        self.plan = job.plan(self.engine.plan[0], json.loads(self.engine.plan[1]))
        job.layers, job.logical_devices = (
            self.plan.pipelined_layers,
            len(self.plan.figures["devices"]),
        )
        self._has_failed = False
        # Each route's layers have been measured on micro-batches of these sizes.
        self._measured: dict[str, list[list[int]]] = defaultdict(list)
        route = job.network.routes[TRAIN]
        self._measured[TRAIN].append(_sizes(route, largest(job.example), len(job.example)))

    @contextmanager
    def lent(self) -> Iterator[None]:
        deterministic = self.job.options.get("deterministic", True)
        with plain_modes(), on_gpus(self.job.gpus, deterministic=deterministic):
            yield

    @contextmanager
    def running(self) -> Iterator[_native.Engine]:
        """Yields the engine for a call. A failure stops a lone process's devices only until the next."""
        if self._has_failed and self.engine.is_alone:
            with self.paused():
                pass
        with self.lent():
            try:
                yield self.engine
            except RuntimeError:
                self._has_failed = self.engine.has_failed()
                raise

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Frees the devices for a while. Their state waits in a temporary checkpoint."""
        folder = self.set_aside()
        self.engine.close()
        try:
            yield
        finally:
            self.take_up(folder)

    def set_aside(self, shared: Path | None = None) -> Path:
        """Saves a temporary checkpoint. Several ranks need a `shared` folder for it."""

        def make() -> str | None:
            return tempfile.mkdtemp(prefix="baton-", dir=shared) if self.engine.rank == 0 else None

        folder = Path(self.together(make, "there is no temporary folder")[0], "checkpoint")
        try:
            self.save(folder)
        except BaseException:
            self.discard(folder)
            raise
        return folder

    def take_up(self, folder: Path) -> None:
        """Starts again from what was set aside."""
        try:
            self.start(None)
            self.engine.restore(folder)
        except BaseException as error:
            self.engine.close()
            raise RuntimeError(
                f"the pipeline cannot start again, and is saved in {folder}"
            ) from error
        self.discard(folder)

    def discard(self, folder: Path) -> None:
        if self.engine.rank == 0:
            shutil.rmtree(folder.parent, ignore_errors=True)

    def save(self, folder: str | os.PathLike[str]) -> None:
        self.engine.save(folder, json.dumps(self.job.fixed_buffers))

    def check_fixed_buffers(self, folder: str | os.PathLike[str]) -> None:
        """Fails if this checkpoint or run was trained with other values in a buffer that it lacks."""
        notes = json.loads(_native.saved_notes(folder))
        if isinstance(notes, str):
            saved = json.loads(notes)
        else:
            # A run's checkpoint has the config's values, under their paths.
            settings, prefix = (notes or {}).get("recipe", {}), "pytorch.buffers."
            saved = {
                key[len(prefix) :]: it for key, it in settings.items() if key.startswith(prefix)
            }
        if name := _first_unlike(saved, self.job.fixed_buffers):
            raise ValueError(
                f"{folder} was trained with other values in the buffer `{name}`. A checkpoint has only "
                "the buffers that training changes, so build the model as before, with the same seed"
            )

    def put(
        self, route: Route, micro_batches: Sequence[Fields], number: int = 0
    ) -> tuple[tuple[list[str], list[int]], float]:
        """Hands one batch over, and returns its layout and weight. A micro-batch that is larger than any
        before is measured first, so that the budgets hold for it."""
        self._check_ranks_agree(micro_batches)
        prepared, weight = route.prepared(micro_batches, number)
        sizes = [_sizes(route, fields, len(prepared)) for fields in micro_batches]
        measured = self._measured[route.name]
        for own, fields in sorted(zip(sizes, prepared, strict=True), key=lambda it: -sum(it[0])):
            if not any(all(map(int.__le__, own, known)) for known in measured):
                layout = route.put(route.to_measure(fields))
                with same_threads():
                    self.engine.measure(route.name, layout, len(prepared))
                measured.append(own)
        return route.put(prepared), weight

    def _check_ranks_agree(self, micro_batches: Sequence[Fields]) -> None:
        if self.engine.is_alone:
            return
        marks = [exact_mark(it) for fields in micro_batches for it in fields.values()]
        if len(set(self.engine.exchange(json.dumps(marks), None))) > 1:
            raise ValueError(
                "the ranks were given different batches. Every rank takes the whole batch, so seed "
                "their loaders alike, and use no `DistributedSampler`"
            )

    def agreed(
        self, batches: Iterable[Any], cut: Callable[[Any], list[Fields]]
    ) -> Iterator[list[Fields]]:
        """Yields each batch's micro-batches, once it is known that all ranks have the same."""
        remaining = map(cut, batches)
        while True:
            with self._before_an_exchange("a rank cannot read its batch"):
                parts = next(remaining, [])
            self._check_ranks_agree(parts)
            if not parts:
                return
            yield parts

    def together(self, work: Callable[[], Any], failure: str) -> list[Any]:
        """Returns every rank's result. A failure on one is a failure on all."""
        with self._before_an_exchange(failure):
            result = work()
        return [json.loads(text) for text in self.engine.exchange(json.dumps(result), None)]

    @contextmanager
    def _before_an_exchange(self, failure: str) -> Iterator[None]:
        """Tells the other ranks of an exception, at the exchange where they wait for this one."""
        try:
            yield
        except Exception as error:
            with suppress(RuntimeError):
                self.engine.exchange("", f"{failure}: {error}")
            raise

    def add_route(self, name: str, capture: Capture) -> Route:
        route = self.job.network.add_route(name, capture, self.first_weight)
        self.engine.extend(self.job.setting())
        return route

    def for_evaluation(self, batch: object, count: int) -> tuple[Route, list[Fields]]:
        """Returns the route that scores, and the batch cut for it. A loss that mixes rows needs it whole."""
        routes = self.job.network.routes
        if EVALUATE not in routes:
            example = longest_part(batch)
            self.add_route(EVALUATE, self.job.captured(self.job.request.function, example))
        if routes[EVALUATE].loss.needs_all_rows:
            return routes[EVALUATE], [joined(micro_batches_of(batch, 1))]
        return routes[EVALUATE], micro_batches_of(batch, count)

    def held_weight(self, name: str) -> Tensor | None:
        self.engine.weight(name)
        return next(iter(_handover.take()), None)

    def as_in_the_model(self, name: str, stored: Tensor) -> Tensor:
        """Undoes how the runtime stores a weight. One in bf16 gets its lost digits back from the first
        weights, unless a checkpoint has replaced it."""
        _, role = self.job.network.weights[name]
        if role == "buffer":
            return unpacked(stored, self.first_weight(name))
        if role == "frozen_bf16" and self.first.tensors[name].dtype != torch.bfloat16:
            first = self.first_weight(name).to("cpu", copy=True)
            return first if torch.equal(first.bfloat16(), stored.bfloat16()) else stored
        return stored

    def state_dict(self) -> dict[str, Tensor]:
        found = dict(zip(self.engine.gather(False), _handover.take(), strict=True))
        if self.engine.rank > 0:
            return {}
        for name in set(self.first.names.values()):
            if name in found:
                value = self.as_in_the_model(name, found[name])
            else:
                value = self.first_weight(name).to("cpu", copy=True)
            dtype = self.first.tensors[name].dtype
            found[name] = value.to(
                torch.float32 if dtype.itemsize == 2 and dtype.is_floating_point else dtype
            )
        return {key: found[name] for key, name in self.first.names.items()}


def _sizes(route: Route, fields: Fields, count: int) -> list[int]:
    sizes = [size for name in route.shapes.sizes for size in fields[name].shape]
    return [*sizes, count if route.loss.joined else 1]


def _first_unlike(marks: dict[str, str], others: dict[str, str]) -> str | None:
    return next((it for it in marks if it in others and not are_alike(marks[it], others[it])), None)

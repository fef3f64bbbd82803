"""A job's running devices. They can be stopped and started again without a loss."""

import json
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from . import _handover, _native
from ._batches import Fields, largest_of, micro_batches_of
from ._capture import Capture
from ._guest import on_gpus, plain_modes, same_threads
from ._job import Job
from ._network import EVALUATE, TRAIN, Route
from ._weights import FirstWeights

# The ranks compare this many elements of each field.
_SAMPLED = 4096


class Devices:
    def __init__(self, job: Job, first: FirstWeights) -> None:
        self.job, self.first = job, first
        self.start(self.first_weight)

    def first_weight(self, name: str) -> Tensor:
        buffers = self.job.request.stand_ins.buffers
        return buffers[name] if name in buffers else self.first.read(name)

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
        largest = max(job.example, key=lambda fields: sum(it.numel() for it in fields.values()))
        route = job.network.routes[TRAIN]
        self._measured[TRAIN].append(_sizes(route, largest, len(job.example)))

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
        folder = Path(tempfile.mkdtemp(prefix="baton-")) / "checkpoint"
        self.engine.save(folder)
        self.engine.close()
        try:
            yield
        finally:
            try:
                self.start(None)
                self.engine.restore(folder)
            except BaseException as error:
                self.engine.close()
                raise RuntimeError(
                    f"the pipeline cannot start again, and is saved in {folder}"
                ) from error
            shutil.rmtree(folder.parent)

    def put(
        self, route: Route, micro_batches: Sequence[Fields]
    ) -> tuple[tuple[list[str], list[int]], float]:
        """Hands one batch over, and returns its layout and weight. A micro-batch that is larger than any
        before is measured first, so that the budgets hold for it."""
        self._check_ranks_agree(micro_batches)
        prepared, weight = route.prepared(micro_batches)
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
        marks = [(list(it.shape), _mark(it)) for fields in micro_batches for it in fields.values()]
        if len(set(self.engine.exchange(json.dumps(marks), None))) > 1:
            raise ValueError(
                "the ranks were given different batches. Every rank takes the whole batch, so seed "
                "their loaders alike, and use no `DistributedSampler`"
            )

    def add_route(self, name: str, capture: Capture) -> Route:
        route = self.job.network.add_route(name, capture, self.first_weight)
        self.engine.extend(self.job.setting())
        return route

    def for_evaluation(self, batch: object, count: int) -> tuple[Route, list[Fields]]:
        """Returns the route that scores, and the batch cut for it. A loss that mixes rows needs it whole."""
        routes = self.job.network.routes
        if EVALUATE not in routes:
            example = largest_of(batch)
            self.add_route(EVALUATE, self.job.captured(self.job.request.function, example))
        is_whole = routes[EVALUATE].loss.needs_all_rows
        return routes[EVALUATE], micro_batches_of(batch, 1 if is_whole else count)

    def held_weight(self, name: str) -> Tensor | None:
        self.engine.weight(name)
        return next(iter(_handover.take()), None)

    def state_dict(self) -> dict[str, Tensor]:
        found = dict(zip(self.engine.gather(False), _handover.take(), strict=True))
        if self.engine.rank > 0:
            return {}
        for name in set(self.first.names.values()):
            value = found[name] if name in found else self.first_weight(name).to("cpu", copy=True)
            dtype = self.first.tensors[name].dtype
            found[name] = value.to(
                torch.float32 if dtype.itemsize == 2 and dtype.is_floating_point else dtype
            )
        return {key: found[name] for key, name in self.first.names.items()}


def _sizes(route: Route, fields: Fields, count: int) -> list[int]:
    sizes = [size for name in route.shapes.sizes for size in fields[name].shape]
    return [*sizes, count if route.loss.joined else 1]


def _mark(tensor: Tensor) -> str:
    sample = tensor.flatten()[:: max(1, tensor.numel() // _SAMPLED)]
    return str(hash(tuple(sample.double().nan_to_num().tolist())))

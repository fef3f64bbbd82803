"""The pipeline, and a plan without one."""

from __future__ import annotations

import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from . import _handover
from ._batches import Batch, Fields, fields_of, micro_batches_of
from ._devices import Devices
from ._fit import TrainerOptions, fit
from ._guest import on_gpus, open_pipelines, plain_modes, same_threads
from ._job import Job, check_arguments
from ._network import TRAIN, Route
from ._options import Options
from ._reports import Plan, Report, Run
from ._results import Results
from ._saving import save_pretrained
from ._survey import Function
from ._weights import FirstWeights

if TYPE_CHECKING:
    from typing import Self

    from typing_extensions import Unpack


def _output(model: nn.Module, batch: Any) -> Any:
    return model(**batch) if isinstance(batch, Mapping) else model(*batch)


def _own_loss(model: nn.Module, batch: Any) -> Any:
    output = _output(model, batch)
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)


class Pipeline:
    """Trains a copy of `model`, cut into layers and spread over devices. The model is not changed.

    `example` is one batch as `step` will get them, and `loss(model, batch)` gives its loss. By default
    that is `model(**batch).loss`. A model on the meta device reads its `weights` from a safetensors
    file, a folder or the Hugging Face hub, where `name@revision` picks a revision.

    Construction captures the model, compares it with eager PyTorch and measures its layers. It raises
    `CaptureError` for a model that Baton cannot run faithfully. Under `torchrun`, every process makes
    the same calls with the same batches.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Batch | Sequence[Batch],
        loss: Function = _own_loss,
        *,
        weights: str | os.PathLike[str] | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_arguments(model, options)
        with plain_modes():
            first = FirstWeights(model, weights)
            self._job = Job(model, example, loss, options, first.stored_buffers())
            self._devices = Devices(self._job, first)
        self._model = model
        self._outputs: dict[object, tuple[Route, Results]] = {}
        self._inferences = itertools.count()
        open_pipelines.add(self)

    def plan(self) -> Plan:
        """Returns the layers' devices, the predicted time and memory, and the kind of loss."""
        return self._devices.plan

    def step(self, batch: Batch | Sequence[Batch], micro_batches: int | None = None) -> Report:
        """Takes one optimizer step on the whole batch, which is cut into `micro_batches`. A list of
        batches is taken as the micro-batches themselves."""
        parts = micro_batches_of(batch, self._count(micro_batches))
        with self._devices.running() as engine:
            rate = self._job.optimizer._rate(engine.updates())
            layout, _ = self._devices.put(self._job.network.routes[TRAIN], parts)
            return Report._of(engine.step(layout, rate))

    def evaluate(self, loader: Iterable[Batch], micro_batches: int | None = None) -> float:
        """Returns the loss over all batches in evaluation mode. A mean over tokens is over all of them."""
        with self._devices.running() as engine:
            sums = []
            for number, batch in enumerate(loader):
                route, parts = self._devices.for_evaluation(batch, self._count(micro_batches))
                layout, weight = self._devices.put(route, parts, number)
                sums.append((weight, engine.evaluate(iter([(layout, 1.0)]))))
        if not any(weight for weight, _ in sums):
            raise ValueError("the loader gave nothing to evaluate")
        return sum(weight * loss for weight, loss in sums) / sum(weight for weight, _ in sums)

    def infer(
        self, batches: Iterable[Batch], batches_per_step: int = 8, output: Function = _output
    ) -> Iterator[Any]:
        """Yields `output(model, batch)` for each batch, in order, in evaluation mode and on the CPU. By
        default that is `model(**batch)`. So many batches are in the pipeline at once."""
        if not isinstance(batches_per_step, int) or batches_per_step < 1:
            raise ValueError(
                f"`batches_per_step` is a whole number from 1, not {batches_per_step!r}"
            )
        if isinstance(batches, Mapping):
            raise TypeError("`infer` takes several batches. Put a single one in a list")
        remaining = iter(batches)
        while some := [fields_of(it) for it in itertools.islice(remaining, batches_per_step)]:
            with self._devices.running() as engine:
                route, results = self._route_for(output, some[0])
                layout, _ = self._devices.put(route, some, next(self._inferences))
                engine.forward(route.name, layout, route.outputs)
                tensors, count = _handover.take(), len(route.outputs)
            for at in range(0, len(tensors), count):
                yield results.assembled(tensors[at : at + count])

    def fit(
        self,
        loader: Iterable[Batch],
        epochs: int = 1,
        out: str | os.PathLike[str] = "run",
        *,
        resume: bool = False,
        validation: Iterable[Batch] | None = None,
        micro_batches: int | None = None,
        max_updates: int | None = None,
        callbacks: Sequence[Callable[[Report], object]] = (),
        **trainer: Unpack[TrainerOptions],
    ) -> Run:
        """Trains with a step for each batch, and keeps logs and checkpoints in the folder `out`.

        A new run starts from the present weights, with a new optimizer. With `resume`, it goes on from
        the folder's newest checkpoint, if there is one. Each callback hears of each step.
        """
        length = {"epochs": epochs, "max_updates": max_updates}
        run = {"out": os.fspath(out), "resume": bool(resume), **length}
        count = self._count(micro_batches)
        return fit(self._devices, [loader, validation], count, run, callbacks, trainer)

    def tune(self) -> Plan:
        """Searches for a faster placement, and moves the pipeline to it. The results stay the same."""
        devices, job = self._devices, self._job
        with devices.running() as engine, tempfile.TemporaryDirectory() as folder:
            if not engine.is_alone:
                raise ValueError("`tune` runs in one process. Give its `pipelined_layers` to all")
            with devices.paused(), same_threads():
                job.setting().tune(Path(folder, "tuned.json"))
                tuned = json.loads(Path(folder, "tuned.json").read_text())["pipeline"]
                job.layers, job.logical_devices = tuned["pipelined_layers"], tuned["num_devices"]
                job.options.pop("available_memory_proportion", None)
        return self.plan()

    def state_dict(self) -> dict[str, Tensor]:
        """Returns a copy of the weights and buffers on the CPU, under the model's own keys. Weights are
        f32. Among several processes rank 0 gets them, and the others an empty dict."""
        return self._devices.state_dict()

    def gradients(self) -> dict[str, Tensor]:
        """Returns a copy of the last step's gradients, after clipping. Rank 0 gets them."""
        return dict(zip(self._devices.engine.gather(True), _handover.take(), strict=True))

    def peak_memory(self) -> list[tuple[int, int]]:
        """Returns each logical device's measured and predicted peak of temporary memory, in bytes."""
        return list(zip(*self._devices.engine.memory(), strict=True))

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a folder that `transformers` loads, or for a `peft` model its adapter. Each process
        writes its own weights."""
        save_pretrained(self._devices, self._model, Path(folder))

    def save_checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """Writes the weights, the optimizer's state and the count of steps to a new folder."""
        self._devices.save(folder)

    def load_checkpoint(self, folder: str | os.PathLike[str]) -> None:
        """Goes on from a checkpoint, or from the newest one of a run, under any split."""
        with self._devices.running() as engine:
            if engine.updates() > 0:
                raise ValueError(
                    "this pipeline has taken steps. Load the checkpoint into a new one"
                )
            self._devices.check_fixed_buffers(folder)
            engine.restore(folder)

    def close(self) -> None:
        """Stops the devices and frees their memory, as dropping the pipeline does."""
        self._devices.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _count(self, micro_batches: int | None) -> int:
        return self._job.count if micro_batches is None else micro_batches

    def _route_for(self, output: Function, example: Fields) -> tuple[Route, Results]:
        key = (output, *((name, it.dtype, it.dim()) for name, it in example.items()))
        if key not in self._outputs:
            capture = self._job.captured(output, example)
            capture.results.check()
            name = f"infer {len(self._outputs)}"
            self._outputs[key] = self._devices.add_route(name, capture), capture.results
        return self._outputs[key]


def plan(
    model: nn.Module,
    example: Batch | Sequence[Batch],
    loss: Function = _own_loss,
    *,
    gpu: str | None = None,
    gpu_memory: int | str | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Returns the plan that a `Pipeline` would have, and does not check the capture.

    It reads no weights, so the model may be on the meta device. There may be more `devices` than this
    machine has. With `gpu`, such as `"h100"`, they are cards of that kind, timed by their data sheet.
    """
    check_arguments(model, options)
    with plain_modes(), same_threads():
        job = Job(model, example, loss, options, None)
        cards = {"gpu": gpu, "gpu_memory": gpu_memory and str(gpu_memory)}
        with on_gpus([] if gpu else job.gpus[:1], deterministic=options.get("deterministic", True)):
            text, figures = job.setting(on={"is_alone": True, **cards}).plan()
    return job.plan(text.removeprefix("baton: "), json.loads(figures))

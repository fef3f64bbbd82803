"""A captured and checked model with its options: all that a plan, a pipeline and a run start from."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from . import _native
from ._batches import Fields, fields_of, largest, longest_part, micro_batches_of
from ._capture import Capture, Request, capture, surveyed
from ._check import Check
from ._errors import CaptureError
from ._marks import rough_mark
from ._network import TRAIN, Network, Route
from ._optimizers import AdamW
from ._options import AUTOCASTS, Options, check_options, config, machine
from ._placement import groups_of, resolved
from ._reports import Plan
from ._stand_ins import StandIns
from ._survey import Function, Survey

log = logging.getLogger("baton")

# It depends on no device, since the cut into micro-batches changes dropout and rounding.
DEFAULT_MICRO_BATCHES = 8

_LOSSES = {
    "summed": "The loss is the whole batch's: its means are sums over counts of all micro-batches.",
    "whole_batch": "The loss is the whole batch's: it mixes rows, so it runs once on all of them.",
    "micro_batch": "A term of the loss is a statistic of each micro-batch's own rows, as under gradient "
    "accumulation. `whole_batch_loss=True` makes it the whole batch's, and keeps every row's logits.",
}


class Job:
    def __init__(
        self,
        model: nn.Module,
        example: object,
        loss: Function,
        options: Options,
        buffers: dict[str, Tensor] | None,
    ) -> None:
        """`buffers` replace those on the meta device. With `None` the job is only for a plan, and the
        model is neither run nor checked."""
        self.options = options
        self.count = options.get("micro_batches", DEFAULT_MICRO_BATCHES)
        self.example = micro_batches_of(example, self.count)
        self.machine, self.gpus = machine(options)
        self.optimizer = options.get("optimizer") or AdamW()
        precision = options.get("precision", "f32")
        self.rule = self.optimizer._description(model, scales_the_loss=precision == "f16")
        _check_names(model, self.example[0], options)
        stand_ins = StandIns(model, self.rule["groups"], buffers or {})
        self.request = Request(stand_ins, loss, longest_part(example), options.get("varying", {}))
        try:
            self._capture(AUTOCASTS[precision], is_checked=buffers is not None)
        finally:
            stand_ins.release()
        # No checkpoint has these buffers, though the model's state dict does.
        saved = set(map(id, model.state_dict(keep_vars=True).values()))
        self.fixed_buffers = {
            name: rough_mark(stand_ins.buffers[name])
            for name, buffer in model.named_buffers()
            if id(buffer) in saved and name not in self.network.weights
        }
        given = options.get("pipelined_layers")
        self.layers = None if given is None else resolved(self.network, given)
        self.logical_devices: int | None = None
        if not model.training:
            log.warning("the model is in evaluation mode, so it trains without dropout")

    def _capture(self, autocast: Any, *, is_checked: bool) -> None:
        """The check is in f32, where rounding hides nothing. Half precision then takes a second capture."""
        request, is_wary = self.request, False
        seen = surveyed(request) if is_checked else Survey()
        if is_checked:
            captured = capture(request, seen)
            self.network, is_wary = self._checked(captured)
            seen.to_keep.update(captured.kept.items())
        if autocast is not None or not is_checked:
            self.request = replace(request, autocast=autocast)
            captured = capture(self.request, seen)
            self.network = self._lowered(captured, is_wary)
        self.kept = captured.kept
        constants = captured.program.constants.items()
        self.constants = {
            name.removeprefix("model."): it for name, it in constants if isinstance(it, Tensor)
        }

    def _lowered(self, captured: Capture, is_wary: bool, *, is_rowwise: bool = False) -> Network:
        joins, blocks = self.options.get("whole_batch_loss", False), self.options.get("blocks")
        return Network.for_training(
            captured, blocks, joins_statistics=joins, is_wary=is_wary, is_rowwise=is_rowwise
        )

    def _checked(self, captured: Capture) -> tuple[Network, bool]:
        """A network that rightly depends on the cut is compared with eager PyTorch on the whole batch.
        What is cut is its rowwise twin, which shows any other dependence."""
        network = self._lowered(captured, False)
        check, faults = Check(captured), []
        for is_wary in (False, True):
            network = self._lowered(captured, True) if is_wary else network
            depends = network.depends_on_the_cut()
            to_cut = self._lowered(captured, is_wary, is_rowwise=True) if depends else network
            faults.append(check.difference_when_cut(to_cut))
            if (depends or faults[-1]) and (uncut := check.difference(network)):
                raise CaptureError(
                    f"the captured model differs from the eager one: {uncut}. Look near that module "
                    "for state that Python keeps between calls, or for code that acts otherwise when "
                    "it is traced"
                )
            if faults[-1] is None:
                return network, is_wary
        raise CaptureError(
            f"the model gives another result when its batch is cut: {faults[0]}. Some operator "
            "mixes the rows and keeps their shape, as a softmax, a roll or a shuffle over the first "
            "dimension does. Move that into the data loader, or write it as a product of rows with rows"
        )

    def captured(self, function: Function, example: Fields) -> Capture:
        """Captures another function of the model, in evaluation mode."""
        varying = {name: it for name, it in self.request.varying.items() if name in example}
        request = replace(
            self.request, function=function, example=example, varying=varying, evaluates=True
        )
        try:
            return capture(request, surveyed(request))
        finally:
            request.stand_ins.release()

    def setting(
        self,
        work: Sequence[tuple[Route, Sequence[Fields]]] = (),
        *,
        more: dict[str, Any] | None = None,
        on: dict[str, Any] | None = None,
    ) -> _native.Setting:
        """`work` has each route's largest batch, cut. `more` adds to the config, and `on` to the machine."""
        work = work or [(self.network.routes[TRAIN], self.example)]
        document = config(self.options, self.layers, len(work[0][1]))
        if self.logical_devices is not None:
            document["pipeline"]["num_devices"] = self.logical_devices
        groups = sorted(set(self.rule["groups"].values()))
        block = {**self.rule, "groups": groups, "buffers": self.fixed_buffers}
        document |= {"pytorch": block, **(more or {})}
        network, programs = self.network.description()
        chosen = {**self.machine, "is_alone": False, **(on or {})}
        texts = map(json.dumps, [document, chosen, self.rule])
        setting = _native.Setting(json.dumps(network), programs, *texts)
        for route, micro_batches in work:
            prepared, _ = route.prepared(micro_batches)
            layout = route.put(route.to_measure(largest(prepared)))
            setting.add_work(route.name, layout, len(prepared))
        return setting

    def plan(self, text: str, figures: dict[str, Any]) -> Plan:
        """Adds what the capture found to the trainer's plan."""
        devices = {it: device["index"] for device in figures["devices"] for it in device["layers"]}
        layers = {
            group: [devices[f"{group}[{index}]"] for index in range(len(members))]
            for group, members in groups_of(self.network).items()
        }
        kind = self.network.routes[TRAIN].loss.kind
        notes = [_LOSSES[kind]]
        if self.network.has_batch_norm:
            notes.append(
                "Batch norm sees one micro-batch at a time, as under gradient accumulation."
            )
        notes += [f"`{path}` stays in Python: {why}." for path, why in self.kept.items()]
        return Plan(kind, layers, dict(self.kept), figures, "\n".join([text, *notes]))


def check_arguments(model: object, options: Options) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a `torch.nn.Module`, not {type(model).__name__}")
    for kind in ("OptimizedModule", "DistributedDataParallel", "DataParallel"):
        if type(model).__name__ == kind:
            raise TypeError(f"the model is wrapped in {kind}. Give the module inside it")
    check_options(options)


def _check_names(model: nn.Module, example: Fields, options: Options) -> None:
    modules = dict(model.named_modules())
    for path in options.get("blocks", ()):
        if path not in modules:
            raise ValueError(f"`blocks` is a list of modules' paths, and the model has no {path!r}")
    for name, dimensions in options.get("varying", {}).items():
        if name not in example or not all(0 < it < example[name].dim() for it in dimensions):
            shapes = {name: list(tensor.shape) for name, tensor in fields_of(example).items()}
            raise ValueError(f"`varying` has {name!r}: {dimensions}, and the example has {shapes}")

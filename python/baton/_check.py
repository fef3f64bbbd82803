"""Compares the captured layers with eager PyTorch, on a small batch of a shape that they have not seen."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _handover, _native
from ._batches import Fields, rows_of, shortened, with_rows
from ._buffers import packed, unpacked
from ._capture import Capture
from ._errors import CaptureError
from ._loss import factor_field
from ._network import NOTHING_TRAINS, TRAIN, Network
from ._survey import eagerly, first_that_runs

_ROWS = 5
# Rounding stays far below these, and a dropped or misplaced operation far above.
_LOSS_TOLERANCE = 1e-4
_TOLERANCE = 2e-3
# A gradient that should be zero is all rounding, so it is measured against the norm of all.
_FLOOR = 1e-4


@dataclass
class _Outcome:
    loss: float
    gradients: dict[str, Tensor | None]
    buffers: dict[str, Tensor]

    def difference(self, expected: "_Outcome") -> str | None:
        if not abs(self.loss - expected.loss) <= _LOSS_TOLERANCE * max(abs(expected.loss), 1):
            return f"the loss is {self.loss:.6g}, and should be {expected.loss:.6g}"
        norms = {name: _norm(it) for name, it in expected.gradients.items()}
        floor = _FLOOR * sum(norm * norm for norm in norms.values()) ** 0.5
        # The fault is nearest to the last parameter that it reaches.
        for name, gradient in reversed(expected.gradients.items()):
            other = self.gradients[name]
            error = max(norms[name], _norm(other))
            if gradient is not None and other is not None:
                error = _norm(other - gradient)
            if not error <= _TOLERANCE * norms[name] + floor:
                return f"the gradient of `{name}` is off by {error:.3g}, of {norms[name]:.3g}"
        for name, buffer in expected.buffers.items():
            other = self.buffers[name]
            is_alike = buffer.shape == other.shape
            if not is_alike or not other.double().allclose(
                buffer.double(), _TOLERANCE, _FLOOR, True
            ):
                return f"the buffer `{name}` ends with other values"
        return None


class Check:
    """Dropout keeps every element in both, and the other random operators give constants."""

    def __init__(self, capture: Capture) -> None:
        self.request = request = capture.request

        def run(fields: Fields) -> Tensor:
            capture.shapes.check(fields)
            self.model = request.runnable()
            return eagerly(self.model, request.function, fields)

        batches = shortened(with_rows(request.example, _ROWS), capture.shapes.varying(), 1)
        self.fields, loss = first_that_runs(batches, run)
        if not loss.isfinite():
            raise ValueError(
                f"in eager PyTorch, the loss of the example's first rows is {loss.item()}. Give an "
                "example whose rows have targets"
            )
        tensors = self._tensors(self.model)
        _check_reach(loss, tensors)
        self.expected = self._outcome(loss, tensors)

    def _tensors(self, model: torch.nn.Module) -> dict[str, Tensor]:
        weights = dict(model.named_parameters(remove_duplicate=False))
        return {**weights, **dict(model.named_buffers())}

    def _outcome(self, loss: Tensor, tensors: dict[str, Tensor]) -> _Outcome:
        # A backward pass that recomputes changes the buffers again, and draws random numbers.
        buffers = {name: tensors[name].detach().clone() for name in self.request.stand_ins.buffers}
        # Several names may have one tensor.
        first = {id(it): name for name, it in reversed(tensors.items()) if it.requires_grad}
        weights = {name: tensors[name] for name in reversed(first.values()) if name not in buffers}
        # Reentrant checkpointing takes no `inputs`. Without them, other leaves get gradients too.
        is_reentrant = any(it.name() == "CheckpointFunctionBackward" for it in _history(loss))
        inputs = None if is_reentrant else list(weights.values())
        _native.steadily(lambda: loss.sum().backward(inputs=inputs))
        gradients = {name: weight.grad for name, weight in weights.items()}
        for weight in weights.values():
            weight.grad = None
        return _Outcome(loss.item(), gradients, buffers)

    def _run(self, network: Network, rows: list[int]) -> _Outcome:
        """Runs the network on micro-batches of so many rows."""
        tensors = self._tensors(self.request.runnable())
        if network.is_rowwise:
            # A buffer may be of no use before it has been changed.
            tensors |= {name: it.clone() for name, it in self.expected.buffers.items()}
        cuts = zip(*(tensor.split(rows) for tensor in self.fields.values()), strict=True)
        parts = [dict(zip(self.fields, cut, strict=True)) for cut in cuts]
        changing = [name for name, (_, role) in network.weights.items() if role == "buffer"]
        stored = tensors | {name: packed(tensors[name]) for name in changing}
        loss = _native.steadily(lambda: _loss(network, parts, stored))
        tensors |= {name: unpacked(stored[name], tensors[name]) for name in changing}
        return self._outcome(loss, tensors)

    def difference(self, network: Network) -> str | None:
        """Returns the first way in which the network's results differ from eager PyTorch's."""
        return self._run(network, [_ROWS]).difference(self.expected)

    def difference_when_cut(self, network: Network) -> str | None:
        """Returns the first way in which they differ on micro-batches. Two have a single row: where the
        example's rows are repeated, one would not show a roll. A rowwise network has no eager twin, and
        is compared with itself on the whole batch."""
        expected = self._run(network, [_ROWS]) if network.is_rowwise else self.expected
        try:
            found = self._run(network, [1, 1, _ROWS - 2])
        except RuntimeError:
            # A model that cannot take a single row will fail as loudly in a step.
            found = self._run(network, [_ROWS - 2, 2])
        return found.difference(expected)


def _check_reach(loss: Tensor, tensors: dict[str, Tensor]) -> None:
    """A capture would take a parameter that the function finds elsewhere for a constant."""
    if loss.grad_fn is None:
        raise CaptureError(NOTHING_TRAINS)
    own = set(map(id, tensors.values()))
    for node in _history(loss):
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, torch.nn.Parameter) and id(leaf) not in own:
            raise CaptureError(
                f"the loss uses a parameter of the shape {list(leaf.shape)} that is not reached "
                "through its `model` argument. Use that argument, and make the parameter the model's"
            )


def _history(loss: Tensor) -> set[Any]:
    """Returns autograd's nodes."""
    seen: set[Any] = {loss.grad_fn} - {None}
    pending = list(seen)
    while pending:
        pending += (fresh := {it for it, _ in pending.pop().next_functions} - {None} - seen)
        seen |= fresh
    return seen


def _norm(tensor: Tensor | None) -> float:
    return 0.0 if tensor is None else tensor.norm().item()


def _loss(network: Network, micro_batches: list[Fields], tensors: dict[str, Tensor]) -> Tensor:
    """Runs the layers in order, under plain autograd. A rowwise loss has no micro-batch's statistics."""
    route = network.routes[TRAIN]
    all_values, _ = route.prepared(micro_batches)
    for index, term in enumerate(route.loss.terms):
        if network.is_rowwise and term.kind == "statistic":
            for values in all_values:
                values[factor_field(index)].zero_()
    rows = sum(map(rows_of, micro_batches))
    for step in route.steps:
        if route.loss.joined and step is route.steps[-1]:
            rows = 1
            all_values = [{it: torch.cat([of[it] for of in all_values]) for it in step.inputs}]
        weights = [
            tensors[name] if network.weights[name][1] == "trained" else tensors[name].detach()
            for name in network.layers[step.layer].weights
        ]
        for values in all_values:
            inputs = [
                values[name].clone(memory_format=torch.contiguous_format) for name in step.inputs
            ]
            values.update(
                zip(step.outputs, _handover.run(step.program, inputs, weights), strict=True)
            )
    return torch.stack([values["loss"] for values in all_values]).sum() / rows

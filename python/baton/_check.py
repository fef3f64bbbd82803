"""Compares the captured layers with eager PyTorch, on a small batch of a shape that they have not seen."""

from dataclasses import dataclass

import torch
from torch import Tensor

from . import _handover, _native
from ._batches import Fields, rows_of, shortened, split, with_rows
from ._capture import Capture
from ._errors import CaptureError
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
        # Several names may have one tensor.
        first = {id(it): name for name, it in reversed(tensors.items()) if it.requires_grad}
        names = list(reversed(first.values()))
        found = torch.autograd.grad(loss.sum(), [tensors[it] for it in names], allow_unused=True)
        buffers = {name: tensors[name] for name in self.request.stand_ins.buffers}
        return _Outcome(loss.item(), dict(zip(names, found, strict=True)), buffers)

    def difference(self, network: Network, micro_batches: int) -> str | None:
        """Returns the first way in which the network's results differ."""
        tensors = self._tensors(self.request.runnable())
        parts = split(self.fields, micro_batches)
        found = self._outcome(_native.steadily(lambda: _loss(network, parts, tensors)), tensors)
        expected = self.expected
        if not abs(found.loss - expected.loss) <= _LOSS_TOLERANCE * max(abs(expected.loss), 1):
            return f"the loss is {found.loss:.6g}, and eager PyTorch's is {expected.loss:.6g}"
        norms = {name: _norm(it) for name, it in expected.gradients.items()}
        floor = _FLOOR * sum(norm * norm for norm in norms.values()) ** 0.5
        # The fault is nearest to the last parameter that it reaches.
        for name, gradient in reversed(expected.gradients.items()):
            other = found.gradients[name]
            error = max(norms[name], _norm(other))
            if gradient is not None and other is not None:
                error = _norm(other - gradient)
            if not error <= _TOLERANCE * norms[name] + floor:
                return f"the gradient of `{name}` is off by {error:.3g}, of {norms[name]:.3g}"
        for name, buffer in expected.buffers.items():
            other = found.buffers[name]
            is_alike = buffer.shape == other.shape
            if not is_alike or not other.double().allclose(
                buffer.double(), _TOLERANCE, _FLOOR, True
            ):
                return f"the buffer `{name}` ends with other values"
        return None


def _check_reach(loss: Tensor, tensors: dict[str, Tensor]) -> None:
    """A capture would take a parameter that the function finds elsewhere for a constant."""
    if loss.grad_fn is None:
        raise CaptureError(NOTHING_TRAINS)
    own, seen, pending = set(map(id, tensors.values())), {loss.grad_fn}, [loss.grad_fn]
    while pending:
        node = pending.pop()
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, torch.nn.Parameter) and id(leaf) not in own:
            raise CaptureError(
                f"the loss uses a parameter of the shape {list(leaf.shape)} that is not reached "
                "through its `model` argument. Use that argument, and make the parameter the model's"
            )
        pending += (fresh := {it for it, _ in node.next_functions if it is not None} - seen)
        seen |= fresh


def _norm(tensor: Tensor | None) -> float:
    return 0.0 if tensor is None else tensor.norm().item()


def _loss(network: Network, micro_batches: list[Fields], tensors: dict[str, Tensor]) -> Tensor:
    """Runs the layers in order, under plain autograd."""
    route = network.routes[TRAIN]
    all_values, _ = route.prepared(micro_batches)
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

"""A model as the runtime has it: layers with their weights, and routes through them."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import _handover, _native
from ._batches import Fields, rows_of
from ._buffers import stored_shape
from ._capture import Capture
from ._convert import convert
from ._cut import Homes, Layer, block_lists, block_of, cut, fit_to
from ._errors import CaptureError
from ._graph import WEIGHTS, Graph, Node, aten, call, draws, gradient_inputs
from ._kept import Site
from ._loss import Loss, Rows, as_one_term, factor_field, make_exact, refuse_sorted_noise
from ._lower import BATCH_NUMBER, Lowering
from ._masks import MASK_PREFIX, MaskKind, kind_of, make_optional, mask_field
from ._shapes import Shapes, size_field
from ._writes import order_writes, uses_batch_statistics

TRAIN, EVALUATE = "train", "evaluate"
NOTHING_TRAINS = "the loss depends on no parameter that has `requires_grad`"


@dataclass
class Step:
    layer: int
    inputs: list[str]
    outputs: list[str]
    program: _native.Program


@dataclass
class Route:
    """Holds one of the runtime's graphs, and makes the fields that it reads."""

    name: str
    steps: list[Step]
    fields: list[str]
    outputs: list[str]
    shapes: Shapes
    loss: Loss
    # The host runs this on each micro-batch, for the means' counts and then the masks.
    on_host: Step
    sites: list[Site]

    def prepared(
        self, micro_batches: Sequence[Fields], number: int = 0
    ) -> tuple[list[Fields], float]:
        """Adds to each micro-batch of one batch its sizes, its masks' kinds and its terms' factors.
        Also returns the batch's weight among others: its first mean's count, or else its rows.
        Outside training, batches with another `number` draw other random numbers."""
        means = sum(term.kind == "mean" for term in self.loss.terms)
        prepared, counts, rows = [], [], list(map(rows_of, micro_batches))
        for given in micro_batches:
            self.shapes.check(given)
            fields = {**given, **self.shapes.size_fields(given), BATCH_NUMBER: torch.tensor(number)}
            found = _handover.run(
                self.on_host.program, [fields[it] for it in self.on_host.inputs], []
            )
            counts.append([float(count) for count in found[:means]])
            for index, mask in enumerate(found[means:]):
                fields[mask_field(index)] = size_field(rows_of(given), kind_of(mask))
            prepared.append(fields)
        for fields, factors in zip(prepared, self.loss.factors(counts, rows), strict=True):
            for index, factor in enumerate(factors):
                fields[factor_field(index)] = torch.tensor(factor, dtype=torch.float32)
        return prepared, sum(it[0] for it in counts) if means else sum(rows)

    def to_measure(self, prepared: Fields) -> list[Fields]:
        """Returns the micro-batch with masks and without, since either kernel may take more memory."""
        masks, rows = [it for it in prepared if it.startswith(MASK_PREFIX)], rows_of(prepared)
        general = [it for it in masks if prepared[it].shape[1] == MaskKind.GENERAL]
        return [
            prepared | dict.fromkeys(masks, size_field(rows, MaskKind.GENERAL)),
            prepared | dict.fromkeys(general, size_field(rows, MaskKind.OPEN)),
        ]

    def put(self, prepared: Sequence[Fields]) -> tuple[list[str], list[int]]:
        """Hands micro-batches over, and returns their layout."""
        _handover.put(fields[name] for fields in prepared for name in self.fields)
        return self.fields, list(map(rows_of, prepared))


@dataclass
class Network:
    # Each list of blocks has its members' paths.
    members: dict[str, list[str]]
    layers: list[Layer]
    # Each weight has its shape, and its role in `src/network.rs`.
    weights: dict[str, tuple[list[int], str]]
    has_batch_norm: bool
    # A statistic over rows counts as mixing them even if it has no gradient.
    is_wary: bool
    # The programs are only for a check: see `Lowering.is_rowwise`.
    is_rowwise: bool
    routes: dict[str, Route] = field(default_factory=dict)

    @staticmethod
    def for_training(
        capture: Capture,
        blocks: Sequence[str] | None,
        *,
        joins_statistics: bool,
        is_wary: bool,
        is_rowwise: bool,
    ) -> "Network":
        graph = _graph_of(capture, [])
        lists = block_lists(capture.model) if blocks is None else list(blocks)
        loss = _exact_loss(graph, capture, lists, joins_statistics, is_wary)
        masks = make_optional(graph, loss.joined)
        on_host = _on_host(graph, loss, masks, capture)
        graph.prune()
        layers, homes = cut(graph, lists, loss.joined or graph.outputs.values())
        weights = _roles(graph, layers, capture)
        members = {
            path: [f"{path}.{it}".lstrip(".") for it in capture.model.get_submodule(path)._modules]
            for path in lists
        }
        has_batch_norm = any(map(uses_batch_statistics, graph.nodes))
        network = Network(members, layers, weights, has_batch_norm, is_wary, is_rowwise)
        network.routes[TRAIN] = network._route(TRAIN, graph, homes, capture, loss, on_host)
        return network

    def depends_on_the_cut(self) -> bool:
        """Tells whether the micro-batches' sizes change more than rounding and random draws."""
        has_buffers = any(role == "buffer" for _, role in self.weights.values())
        return has_buffers or self.has_batch_norm or self.routes[TRAIN].loss.kind == "micro_batch"

    def add_route(self, name: str, capture: Capture, constants: Callable[[str], Tensor]) -> Route:
        """Adds a forward route over the same layers. `constants` gives the weights that none has."""
        graph = _graph_of(
            capture, [it for it, (_, role) in self.weights.items() if role == "buffer"]
        )
        loss = Loss()
        if name == EVALUATE:
            loss = _exact_loss(graph, capture, self.members, True, self.is_wary)
            loss = as_one_term(graph) if loss.joined else loss
        for key, node in graph.outputs.items():
            graph.outputs[key] = call(aten.alias.default, node)
            graph.nodes.append(graph.outputs[key])
        on_host = _on_host(graph, loss, make_optional(graph, ()), capture)
        graph.prune()
        for node in graph.nodes:
            if node.kind in WEIGHTS and node.name not in self.weights:
                if node.kind == "buffer":
                    raise CaptureError(f"the model changes `{node.name}` in evaluation mode only")
                node.kind, node.value = "constant", constants(node.name).float()
        homes = fit_to(graph, self.members, self.layers)
        self.routes[name] = self._route(name, graph, homes, capture, loss, on_host)
        return self.routes[name]

    def _route(
        self, name: str, graph: Graph, homes: Homes, capture: Capture, loss: Loss, on_host: Step
    ) -> Route:
        trains, number = name == TRAIN, Node("field", name=BATCH_NUMBER)
        lowering = Lowering(capture.shapes, capture.request.autocast, trains, self.is_rowwise)
        order = {node: index for index, node in enumerate([*graph.nodes, number])}
        members: dict[int, list[Node]] = {index: [] for index in sorted(set(homes.values()))}
        for node, index in homes.items():
            members[index].append(node)
        parts = {index: _part(own, homes, order) for index, own in members.items()}
        for nodes, inputs in parts.values():
            if not trains and any(map(draws, nodes)):
                inputs.append(number)
        names = {node: f"value:{order[node]}" for _, inputs in parts.values() for node in inputs}
        fields = {node: node.name for node in names if node.kind == "field"}
        names |= fields | {node: key for key, node in graph.outputs.items()}
        steps = []
        for index, (nodes, inputs) in parts.items():
            # The runtime places a loss with the producer of its last input.
            inputs.sort(key=lambda it: (homes.get(it, -1), order[it]))
            outputs = [node for node in members[index] if node in names]
            program = lowering.program(nodes, inputs, outputs, self.layers[index].weights)
            steps.append(
                Step(index, [names[it] for it in inputs], [names[it] for it in outputs], program)
            )
        read = list(dict.fromkeys(fields.values()))
        return Route(
            name, steps, read, [*graph.outputs], capture.shapes, loss, on_host, capture.sites
        )

    def description(self) -> tuple[dict[str, Any], list[_native.Program]]:
        """Returns what `src/network.rs` reads."""

        def graph(route: Route) -> dict[str, Any]:
            ending: Any = "whole_batch" if route.loss.joined else "sum"
            return {
                "name": route.name,
                "fields": route.fields,
                "steps": [[step.layer, step.inputs, step.outputs] for step in route.steps],
                "ending": ending if route.name == TRAIN else {"outputs": route.outputs},
            }

        layers = [
            {"group": layer.group, "weights": [[it, *self.weights[it]] for it in layer.weights]}
            for layer in self.layers
        ]
        programs = [step.program for route in self.routes.values() for step in route.steps]
        return {"layers": layers, "graphs": list(map(graph, self.routes.values()))}, programs


def _graph_of(capture: Capture, buffers: list[str]) -> Graph:
    graph = convert(capture.program, capture.model, capture.shapes, capture.request.autocast)
    order_writes(graph, buffers)
    refuse_sorted_noise(graph, capture.shapes)
    return graph


def _exact_loss(
    graph: Graph, capture: Capture, lists: Collection[str], joins_statistics: bool, is_wary: bool
) -> Loss:
    if not capture.results.is_one_tensor():
        raise CaptureError(
            "`loss` must return one tensor. A model of `transformers` gives a loss only if the batch "
            "has its `labels`"
        )
    rows = Rows(graph, capture.shapes, is_wary=is_wary)
    return make_exact(
        graph, rows, lambda it: block_of(it, lists), joins_statistics=joins_statistics
    )


def _on_host(graph: Graph, loss: Loss, masks: list[Node], capture: Capture) -> Step:
    outputs = [*(term.count for term in loss.terms if term.count), *masks]
    nodes = graph.needed_for(outputs)
    inputs = [node for node in nodes if node.kind == "field"]
    lowering = Lowering(capture.shapes, capture.request.autocast)
    program = lowering.program([it for it in nodes if it not in inputs], inputs, outputs, [])
    return Step(-1, [node.name for node in inputs], [], program)


def _part(own: list[Node], homes: Homes, order: dict[Node, int]) -> tuple[list[Node], list[Node]]:
    """Returns a layer's nodes with the copies that they need, and its inputs."""
    nodes, inputs, pending = set(own), set(), list(own)
    while pending:
        for used in pending.pop().inputs():
            if used not in nodes and (used in homes or used.kind == "field"):
                inputs.add(used)
            elif used not in nodes:
                nodes.add(used)
                pending.append(used)
    return sorted(nodes, key=order.__getitem__), list(inputs)


def _roles(graph: Graph, layers: list[Layer], capture: Capture) -> dict[str, tuple[list[int], str]]:
    """A parameter that no gradient reaches is frozen, as an optimizer of PyTorch leaves it alone. A
    frozen one is stored in bf16 if that loses nothing."""
    reached, needs_f32 = set(graph.outputs.values()), set()
    lowering = Lowering(capture.shapes, capture.request.autocast)
    for node in reversed(graph.nodes):
        if node in reached:
            reached.update(gradient_inputs(node))
        if lowering.autocast != torch.bfloat16 or not lowering.product(node):
            needs_f32.update(node.inputs())
    users = Counter(name for layer in layers for name in layer.weights)
    originals: dict[str, Tensor] = dict(capture.request.stand_ins.model.named_parameters())
    roles = {}
    for node in (it for it in graph.nodes if it.kind in WEIGHTS):
        if node.kind == "buffer" and users[node.name] > 1:
            raise CaptureError(
                f"the buffer `{node.name}` is changed, and {users[node.name]} layers use it. Give each "
                "call a module of its own, or put that module in evaluation mode"
            )
        if node.kind == "buffer" or (node.value.requires_grad and node in reached):
            role = "buffer" if node.kind == "buffer" else "trained"
        else:
            is_half = originals[node.name].dtype == torch.bfloat16 or node not in needs_f32
            role = "frozen_bf16" if is_half else "frozen"
        shape = stored_shape(node.value) if role == "buffer" else [*node.value.shape]
        roles[node.name] = shape, role
    if all(role != "trained" for _, role in roles.values()):
        raise CaptureError(NOTHING_TRAINS)
    return roles

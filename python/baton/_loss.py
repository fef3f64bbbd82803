"""Makes a loss that of the whole batch, however the batch is cut.

A loss that is a linear mix of means and sums over rows is rewritten. Each term becomes a micro-batch's
own sum times a factor, which the host works out from the counts of all micro-batches. Any other loss
runs once, on the rows of all micro-batches.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import sympy
import torch
from torch import Tensor

from ._cut import Block
from ._errors import CaptureError, place
from ._graph import Graph, Node, aten, call, draws, gradient_inputs, is_number
from ._shapes import Shapes, expression

_MEAN, _SUM = 1, 2
_BY_CLASS = (aten.cross_entropy_loss, aten.nll_loss, aten.nll_loss_nd)
_BY_ELEMENT = (
    *(aten.mse_loss, aten.l1_loss, aten.smooth_l1_loss, aten.huber_loss, aten.kl_div),
    *(aten.binary_cross_entropy, aten.binary_cross_entropy_with_logits),
)
_ADDITIONS = {aten.add: aten.add, aten.add_: aten.add, aten.sub: aten.sub, aten.sub_: aten.sub}
_SCALINGS = {aten.mul: aten.mul, aten.mul_: aten.mul, aten.div: aten.div, aten.div_: aten.div}
_UNCHANGED = (aten.to, aten.clone, aten.view, aten.reshape, aten.squeeze, aten.neg)


@dataclass
class Term:
    """A mean is over its `count` in all micro-batches. A constant and a statistic of a micro-batch's
    rows are weighted by that micro-batch's share."""

    kind: Literal["mean", "sum", "constant", "statistic"]
    count: Node | None = None


@dataclass
class Loss:
    terms: list[Term] = field(default_factory=list)
    # These nodes run on all micro-batches at once.
    joined: set[Node] = field(default_factory=set)

    @property
    def needs_all_rows(self) -> bool:
        return self.kind != "summed"

    @property
    def kind(self) -> Literal["summed", "whole_batch", "micro_batch"]:
        if any(term.kind == "statistic" for term in self.terms):
            return "micro_batch"
        return "summed" if self.terms else "whole_batch"

    def factors(self, counts: list[list[float]], rows: list[int]) -> list[list[float]]:
        """Returns each micro-batch's factors, from its means' counts. The runtime adds up the results,
        and divides them by all rows."""
        totals = [sum(of_term) for of_term in zip(*counts, strict=True)]
        weights = [it[0] for it in counts] if totals and totals[0] else rows

        def of_micro_batch(weight: float) -> list[float]:
            means = (1 / total if total else 0.0 for total in totals)
            others = {"sum": 1.0, "constant": weight / sum(weights)}
            others["statistic"] = others["constant"]
            kinds = (term.kind for term in self.terms)
            return [sum(rows) * (next(means) if it == "mean" else others[it]) for it in kinds]

        return [of_micro_batch(weight) for weight in weights]


def factor_field(term: int) -> str:
    return f"factor:{term}"


class Rows:
    """Knows where each tensor has the batch's rows, and which tensors mix them."""

    def __init__(self, graph: Graph, shapes: Shapes, *, is_wary: bool) -> None:
        """Without `is_wary`, it makes guesses that a check on a cut batch must confirm: neither a
        statistic without a gradient nor a scaling by the number of rows matters, and a flattened tensor
        has its rows in order."""
        self.graph, self.shapes, self.joins_flattened = graph, shapes, not is_wary
        self.glue = graph.glue()
        self.of_values = graph.downstream(lambda it: it.kind == "field" and it.value is not None)
        self.of_batch = graph.downstream(lambda it: it.kind == "field")
        with_gradient: set[Node] = set()
        for node in graph.nodes:
            trains = node.kind == "parameter" and node.value.requires_grad
            if trains or not with_gradient.isdisjoint(gradient_inputs(node)):
                with_gradient.add(node)
        suspects = self.of_values if is_wary else self.of_values & with_gradient
        self.mixed = graph.downstream(
            lambda it: (it in suspects and self._mixes(it)) or (is_wary and self._scales(it))
        )

    def _scales(self, node: Node) -> bool:
        """Tells whether the node multiplies or divides by a number that depends on the rows."""
        numbers = (it.value for it in node.inputs() if is_number(it) and it.value is not None)
        return node.is_a(*_SCALINGS) and any(expression(it).has(self.shapes.rows) for it in numbers)

    def _mixes(self, node: Node) -> bool:
        if not isinstance(node.value, Tensor):
            return False
        sizes = [expression(size) for size in node.value.shape]
        known = [it for it in sizes if it.has(self.shapes.rows) and self.shapes.decide(it)]
        if not known:
            # A selection by value has each row's own elements.
            return all(map(self.shapes.decide, sizes))
        return len(known) > 1 or not self.shapes.is_linear_in_rows(known[0])

    def joins(self, node: Node) -> bool:
        """Tells whether the micro-batches' tensors, one after another, are the whole batch's."""
        if not isinstance(node.value, Tensor) or node.value.dim() == 0:
            return False
        first, *others = map(expression, node.value.shape)
        is_own = all(self.shapes.decide(it) and not it.has(self.shapes.rows) for it in others)
        is_flattened = self.joins_flattened and self.shapes.is_linear_in_rows(first)
        return is_own and (first == self.shapes.rows or is_flattened)

    def joined(self) -> set[Node]:
        """Returns the nodes of a loss over the whole batch. It reads only results that join."""
        inside = self.mixed | set(self.graph.outputs.values())
        while True:
            inside = self.graph.downstream(inside.__contains__)
            crossing = {used for node in inside for used in node.inputs()} - inside - self.glue
            crossing = {node for node in crossing if node.kind not in ("parameter", "buffer")}
            misfits = {node for node in crossing if not self.joins(node)}
            if not misfits:
                return inside
            inside |= misfits


def refuse_sorted_noise(graph: Graph, shapes: Shapes) -> None:
    """That shuffles the rows, and no check would see it, since a check's random numbers are all equal."""
    for node in (it for it in graph.nodes if it.is_a(aten.sort, aten.argsort, aten.topk)):
        noise = node.arguments[0]
        sizes = noise.value.shape
        is_noise = draws(noise) and noise.operator.namespace == "aten"
        if is_noise and sizes and expression(sizes[node.named()["dim"]]) == shapes.rows:
            raise CaptureError(
                f"{place(node.module)} shuffles the rows, of which a micro-batch has only its own. "
                "Move that into the data loader"
            )


def make_exact(
    graph: Graph, rows: Rows, block_of: Callable[[Node], Block | None], *, joins_statistics: bool
) -> Loss:
    """Rewrites the graph's one output. Statistics that many blocks feed, as a balancing loss is, stay
    each micro-batch's own unless `joins_statistics`: the join would keep every row's logits."""
    (output,) = graph.outputs.values()
    if not isinstance(output.value, Tensor) or not _is_scalar(output):
        raise CaptureError("`loss` must return one number as a tensor. Take a mean or a sum")
    rewriter = _Rewriter(rows)
    total = rewriter.mix(output)
    kinds = {term.kind for term in rewriter.terms}
    if "statistic" in kinds:
        lists = [path.rpartition(".")[0] for path, _ in _sources(rewriter.statistics, block_of)]
        is_per_block = len(set(lists)) < len(lists)
        if joins_statistics or "mean" not in kinds or not is_per_block or _pairs_rows(rows):
            inside = rows.joined()
            graph.nodes.append(_as_number(output))
            graph.outputs = {"loss": graph.nodes[-1]}
            return Loss(joined=inside | {graph.nodes[-1]})
    graph.nodes += [*rewriter.nodes, _as_number(total)]
    graph.outputs = {"loss": graph.nodes[-1]}
    return Loss(rewriter.terms)


def as_one_term(graph: Graph) -> Loss:
    """Leaves a whole-batch loss as it is, for batches that are not cut."""
    factor = Node("field", name=factor_field(0))
    product = call(aten.mul.Tensor, graph.outputs["loss"], factor)
    graph.nodes += [factor, product]
    graph.outputs = {"loss": product}
    return Loss([Term("statistic")])


def _sources(nodes: set[Node], block_of: Callable[[Node], Block | None]) -> set[Block]:
    """Returns the blocks that feed these nodes with no other block in between."""
    blocks, pending, seen = set(), list(nodes), set(nodes)
    while pending:
        node = pending.pop()
        if (block := block_of(node)) is not None:
            blocks.add(block)
        else:
            pending += (fresh := set(node.inputs()) - seen)
            seen |= fresh
    return blocks


def _unbroadcast(target: Node) -> Node:
    """Returns the target as it was before a loss broadcast it, if that changed nothing."""
    if target.kind == "item" and target.arguments[0].is_a(aten.broadcast_tensors):
        before = target.arguments[0].arguments[0][target.arguments[1]]
        if all(expression(size) != 1 for size in before.value.shape):
            return before
    return target


def _as_number(node: Node) -> Node:
    return call(aten.sum.default, node, dtype=torch.float32)


def _is_scalar(node: Any) -> bool:
    is_tensor = isinstance(node, Node) and isinstance(node.value, Tensor)
    return is_tensor and all(expression(size) == 1 for size in node.value.shape)


def _pairs_rows(rows: Rows) -> bool:
    tensors = (node.value for node in rows.mixed if isinstance(node.value, Tensor))
    counts = (sum(expression(size) == rows.shapes.rows for size in it.shape) for it in tensors)
    return any(count > 1 for count in counts)


class _Rewriter:
    """Builds the new loss from new nodes, so that the old one stays whole."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.nodes: list[Node] = []
        self.terms: list[Term] = []
        self.statistics: set[Node] = set()

    def add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node

    def mix(self, node: Node) -> Node:
        """Returns a micro-batch's part of a scalar."""
        packet: Any = node.operator.overloadpacket if node.operator else None
        arguments, varies = node.arguments, self.rows.of_batch.__contains__
        linear: list[int] = []
        if packet in _ADDITIONS:
            parts = [at for at in (0, 1) if isinstance(arguments[at], Node) or arguments[at] != 0]
            linear = parts if all(_is_scalar(arguments[at]) for at in parts) else []
        elif packet in _SCALINGS and len(arguments) == 2:
            linear = [at for at in (0, 1) if varies(arguments[at])]
            is_product = _SCALINGS[packet] is aten.mul
            is_linear = linear == [0] or (linear == [1] and is_product)
            linear = linear if is_linear and _is_scalar(arguments[linear[0]]) else []
        elif node.is_a(*_UNCHANGED, aten.mean, aten.sum) and _is_scalar(arguments[0]):
            linear = [0]
        if linear and varies(node):
            assert node.operator is not None
            fresh = {**_ADDITIONS, **_SCALINGS}.get(packet, packet)
            mixed = [self.mix(it) if at in linear else it for at, it in enumerate(arguments)]
            operator = getattr(fresh, node.operator._overloadname)
            return self.add(replace(node, operator=operator, arguments=mixed, is_written=False))
        total, term = self._term(node) or (node, Term("statistic" if varies(node) else "constant"))
        factor = self.add(Node("field", name=factor_field(len(self.terms))))
        self.terms.append(term)
        if term.kind == "statistic":
            self.statistics.add(node)
        return self.add(call(aten.mul.Tensor, total, factor))

    def _term(self, node: Node) -> tuple[Node, Term] | None:
        """Returns a micro-batch's sum, if the node is a mean or a sum of what each row gives alone."""
        if node.is_a(aten.div) and len(node.arguments) == 2:
            return self._quotient(*node.arguments)
        rows, operands = self.rows, node.inputs()
        if not operands or operands[0] not in rows.of_values or _is_scalar(operands[0]):
            return None
        if not rows.mixed.isdisjoint(operands):
            return None
        if node.is_a(aten.sum):
            return node, Term("sum")
        if node.is_a(aten.mean):
            total = call(aten.sum.default, operands[0], dtype=torch.float32)
            count = self._elements(operands[0].value.shape, [])
        elif node.is_a(*_BY_CLASS, *_BY_ELEMENT):
            named = node.named()
            if named["reduction"] != _MEAN:
                return (node, Term("sum")) if named["reduction"] == _SUM else None
            total = replace(node, arguments=list({**named, "reduction": _SUM}.values()))
            if node.is_a(*_BY_CLASS):
                count = self._targets(named)
            else:
                count = self._elements(operands[0].value.shape, [_unbroadcast(named["target"])])
        else:
            return None
        total.modules, total.is_written = node.modules, False
        return None if count is None else (self.add(total), Term("mean", count))

    def _quotient(self, above: Any, below: Any) -> tuple[Node, Term] | None:
        def summed(node: Any) -> Node | None:
            while isinstance(node, Node) and node.is_a(aten.to):
                node = node.arguments[0]
            found = self._term(node) if _is_scalar(node) else None
            return found[0] if found and found[1].kind == "sum" else None

        total, count = summed(above), summed(below)
        if isinstance(below, Node) and isinstance(below.value, sympy.Expr):
            count = self._elements([below.value], [])
        elif count not in self.rows.glue:
            count = None
        return None if total is None or count is None else (total, Term("mean", count))

    def _elements(self, shape: Any, alike: list[Node]) -> Node | None:
        """Counts the elements of a shape, from the batch's sizes or else from glue of that shape."""
        sizes = [expression(size) for size in shape]
        shapes, size = self.rows.shapes, sympy.sympify(math.prod(sizes))
        if shapes.is_linear_in_rows(size):
            try:
                count = shapes.computed(size, self.nodes, {})
            except KeyError:
                return None
            return self.add(call(aten.scalar_tensor.default, count, dtype=torch.float64))
        for glue in self.rows.glue.intersection(alike):
            if not shapes.decide(size) and glue.value.dim() == len(sizes):
                ones = self.add(call(aten.ones_like.default, glue, dtype=torch.bool))
                return self.add(call(aten.sum.default, ones))
        return None

    def _targets(self, named: dict[str, Any]) -> Node | None:
        target, weight, ignored = named["target"], named["weight"], named["ignore_index"]
        if not self.rows.glue.issuperset(filter(None, [target, weight])):
            return None
        counted = self.add(call(aten.ne.Scalar, target, ignored))
        if weight is not None:
            classes = self.add(call(aten.masked_select.default, target, counted))
            counted = self.add(call(aten.index_select.default, weight, 0, classes))
        return self.add(call(aten.sum.default, counted, dtype=torch.float64))

"""Finds RMSNorm and rotary embeddings, which models write as several calls and Baton does in one."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ._graph import Node, aten, nodes_in
from ._writes import written_by


@dataclass
class Fusion:
    operation: Any
    operands: list[Node]
    # The operation stands for these nodes, besides the one that it gives the result of.
    absorbed: list[Node]


def fusions(nodes: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, Fusion]:
    """An operation reads its operands later than the calls did, so nothing may change in place."""
    if any(written_by(node) for node in nodes):
        return {}
    uses = Counter(nodes_in([outputs, *(node.inputs() for node in nodes)]))
    plain = {it for it in nodes if not (it.no_grad or it.when or it.autocast)}
    found = {}
    for node in plain:
        fusion = _rms_norm(node) or _rotation(node)
        if fusion and all(it in plain and uses[it] == 1 for it in fusion.absorbed):
            found[node] = fusion
    return found


def _arguments(node: Any, operator: Any, *rest: Any) -> list[Any] | None:
    """Returns the first arguments of a call of `operator` in f32, if its last ones are the `rest`."""
    if not isinstance(node, Node) or node.operator is not operator:
        return None
    first = len(node.arguments) - len(rest)
    is_f32 = getattr(node.value, "dtype", None) == torch.float32
    return node.arguments[:first] if is_f32 and node.arguments[first:] == list(rest) else None


def _rms_norm(node: Node) -> Fusion | None:
    """Matches `x * rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon)`."""
    product = _arguments(node, aten.mul.Tensor)
    root = product and _arguments(product[1], aten.rsqrt.default)
    total = root and _arguments(root[0], aten.add.Tensor, 1)
    mean = total and _arguments(total[0], aten.mean.dim, [-1], True, None)
    if not (product and root and total and mean and isinstance(total[1], float)):
        return None
    if _arguments(mean[0], aten.pow.Tensor_Scalar, 2) != product[:1]:
        return None
    return Fusion({"rms_norm": total[1]}, product[:1], [product[1], root[0], total[0], mean[0]])


def _rotation(node: Node) -> Fusion | None:
    """Matches `x * cos + cat([-x[..., half:], x[..., :half]], -1) * sin`."""
    terms = _arguments(node, aten.add.Tensor, 1)
    kept = terms and _arguments(terms[0], aten.mul.Tensor)
    turned = terms and _arguments(terms[1], aten.mul.Tensor)
    joined = turned and _arguments(turned[0], aten.cat.default, -1)
    if not (terms and kept and turned and joined and len(joined[0]) == 2):
        return None
    operands, (negated, low) = [*kept, turned[1]], joined[0]
    high = _arguments(negated, aten.neg.default)
    if not high or not all(isinstance(getattr(it, "value", 0), torch.Tensor) for it in operands):
        return None
    shape = kept[0].value.shape
    if not shape or not isinstance(shape[-1], int) or shape[-1] % 2:
        return None
    whole, half = [kept[0], len(shape) - 1], shape[-1] // 2
    halves = [(low, 0, half), (high[0], half, torch.iinfo(torch.int64).max)]
    if any(_arguments(it, aten.slice.Tensor, start, end, 1) != whole for it, start, end in halves):
        return None
    return Fusion("rotate", operands, [*terms, turned[0], negated, high[0], low])

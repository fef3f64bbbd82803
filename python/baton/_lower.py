"""Writes a layer's nodes as a program for the interpreter, in the form that `src/program` reads."""

import hashlib
import itertools
import json
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from . import _handover, _native
from ._buffers import is_packed
from ._errors import CaptureError, place
from ._fuse import Fusion, fusions
from ._graph import WEIGHTS, Node, aten, call, nodes_in
from ._shapes import Shapes, expression
from ._writes import base_of, changes_a_buffer, uses_batch_statistics, written_by

# These are their numbers in libtorch.
_ENUMS: dict[object, int] = {
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}
_PRODUCTS = (aten.linear, aten.matmul, aten.mm, aten.bmm, aten._grouped_mm)
_CONVOLUTIONS = (aten.conv1d, aten.conv2d, aten.conv3d)
_CONSTANT_NUMBERS = itertools.count()
BATCH_NUMBER = "number:batch"


@dataclass
class Lowering:
    """Holds what all programs of a graph share."""

    shapes: Shapes
    # The pipeline's products are in this dtype, or else in f32.
    autocast: torch.dtype | None
    # The runtime's own dropout acts only in training.
    trains: bool = True
    # For a check, batch norm normalises each row alone, and no buffer changes.
    is_rowwise: bool = False

    def program(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        weights: Sequence[str],
    ) -> _native.Program:
        """`nodes` are in order, and need only each other and the `inputs`."""
        writer = _Writer(self, inputs, weights)
        for changed in _changed_inputs(nodes, inputs):
            writer.registers[changed] = writer.emit_call(call(aten.clone.default, changed))
        conditions = _conditions(nodes, outputs)
        fused = fusions(nodes, outputs)
        absorbed = {node for fusion in fused.values() for node in fusion.absorbed}
        for node in nodes:
            if node not in absorbed:
                writer.add(node, conditions[node], fused.get(node))
        results = [writer.register(node) for node in outputs]
        writer.write_back_buffers()
        _free_after_last_use(writer.instructions, results)
        # Names and constants' values do not change the cost.
        key = [{**it, "module": 0, "operation": it.pop("cost")} for it in writer.instructions]
        numbers = (at for at, node in enumerate(inputs) if node.name == BATCH_NUMBER)
        description = {
            "batch_number": next(numbers, None),
            "registers": writer.count,
            "instructions": writer.instructions,
            "outputs": results,
            "cost_key": hashlib.sha256(json.dumps([key, results]).encode()).hexdigest()[:32],
            "flops_per_row": sum(map(self._flops_per_row, nodes)),
        }
        _handover.put(writer.constants)
        return _native.Program(json.dumps(description))

    def product(self, node: Node) -> tuple[Node, Node, Node | None, bool] | None:
        """Returns a linear layer's input, weight and bias, and whether the weight is `[in, out]`, if the
        runtime's own product can take its place."""
        if node.operator is aten.linear.default:
            rows, weight, bias = node.arguments
        elif node.operator is aten.addmm.default and node.arguments[3:] == [1, 1]:
            bias, rows, weight = node.arguments[:3]
        else:
            return None
        is_transposed = node.operator is aten.addmm.default
        fits = weight.kind == "parameter" and weight.value.dim() == 2
        if fits and bias is not None:
            fits = bias.kind == "parameter" and bias.value.shape == (node.value.shape[-1],)
        if not fits or node.no_grad or node.autocast != self.autocast:
            return None
        return rows, weight, bias, is_transposed

    def _flops_per_row(self, node: Node) -> float:
        def elements(shape: Any) -> float:
            size = math.prod(map(expression, shape), start=expression(1))
            one_row = size.xreplace({**self.shapes.examples, self.shapes.rows: 1})
            return float(one_row) if self.shapes.decide(size) else 0.0

        if not isinstance(node.value, Tensor) or node.kind != "call":
            return 0.0
        shapes = [it.value.shape for it in node.inputs() if isinstance(it.value, Tensor)]
        depth = 0.5
        if node.is_a(*_PRODUCTS, aten.addmm, aten.baddbmm):
            depth = elements(shapes[0 if node.is_a(*_PRODUCTS) else 1][-1:])
        elif node.is_a(*_CONVOLUTIONS):
            depth = elements(shapes[1][1:])
        elif node.is_a(aten.scaled_dot_product_attention):
            depth = 2 * elements(shapes[1][-2:-1])
        elif base_of(node) is not None:
            return 0.0
        return 2 * depth * elements(node.value.shape)


def _changed_inputs(nodes: Sequence[Node], inputs: Sequence[Node]) -> list[Node]:
    """Other layers read the same memory, so a layer changes its own copies of these."""
    changed = set()
    for target in (target for node in nodes for target in written_by(node)):
        source: Node | None = target
        while source is not None and source not in inputs:
            source = base_of(source)
        changed.add(source)
    return [node for node in inputs if node in changed]


def _conditions(nodes: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, list[Node] | None]:
    """Returns for each node the flags of which one must be true for it to be needed, if there are any."""
    needs: dict[Node, list[Node] | None] = dict.fromkeys(outputs)
    for node in reversed(nodes):
        own = needs[node] = [node.when] if node.when else needs.get(node)
        if node.when:
            needs[node.when] = None
        for used in nodes_in(node.arguments):
            known = needs.get(used, [])
            needs[used] = None if own is None or known is None else [*dict.fromkeys(known + own)]
    return needs


def _free_after_last_use(instructions: list[dict[str, Any]], results: list[int]) -> None:
    def registers(argument: Any) -> list[int]:
        if isinstance(argument, dict) and "list" in argument:
            return [found for item in argument["list"] for found in registers(item)]
        return [argument["register"]] if "register" in argument else []

    used = set(results)
    for instruction in reversed(instructions):
        read = [*registers({"list": instruction["arguments"]}), *(instruction["when"] or [])]
        instruction["frees"] = sorted({*read, instruction["result"]} - used)
        used.update(read)


def _dtype_number(dtype: torch.dtype) -> int:
    return torch.ops.prim.dtype(torch.empty(0, dtype=dtype))


class _Writer:
    def __init__(self, lowering: Lowering, inputs: Sequence[Node], weights: Sequence[str]) -> None:
        self.lowering = lowering
        self.weights = {name: index for index, name in enumerate(weights)}
        self.registers = {node: index for index, node in enumerate(inputs)}
        self.count = len(inputs)
        self.instructions: list[dict[str, Any]] = []
        self.constants: list[Tensor] = []
        # Each buffer that is not f32 has the runtime's tensor, and a node with what goes back into it.
        self.converted: list[tuple[Node, Node]] = []
        self.when: list[int] | None = None

    def add(self, node: Node, flags: list[Node] | None, fusion: Fusion | None) -> None:
        if node.kind in ("constant", *WEIGHTS):
            return
        self.when = flags and [self.registers[flag] for flag in flags]  # type: ignore[assignment]
        if fusion:
            self.registers[node] = self.emit(fusion.operation, [*fusion.operands], node)
        elif node.kind == "same" and node.when is None:
            self.registers[node] = self.register(node.arguments[0])
        elif node.kind == "same":
            self.registers[node] = self.emit_call(call(aten.alias.default, node.arguments[0]))
        elif node.kind in ("item", "size"):
            self.registers[node] = self.emit(
                {node.kind: node.arguments[1]}, node.arguments[:1], node
            )
        elif node.kind == "arithmetic":
            self.registers[node] = self.emit({"arithmetic": node.name}, node.arguments, node)
        else:
            tuned = self._rowwise(node) if self.lowering.is_rowwise else None
            tuned = self._tuned(node) if tuned is None else tuned
            self.registers[node] = self.emit_call(node) if tuned is None else tuned
        self.when = None

    def register(self, node: Node) -> int:
        """Weights and constants are fetched when they are first read."""
        if node in self.registers:
            return self.registers[node]
        when, self.when = self.when, None
        if node.kind == "constant":
            node.name = node.name or f"#{next(_CONSTANT_NUMBERS)}"
            operation = {"constant": {"index": len(self.constants), "name": node.name}}
            self.constants.append(node.value)
            self.registers[node] = self.emit(operation, [], node, [*node.value.shape])
        else:
            self.registers[node] = self.emit({node.kind: self.weights[node.name]}, [], node)
        if node.kind == "buffer" and node.value.dtype != torch.float32:
            self._convert(node)
        self.when = when
        return self.registers[node]

    def _convert(self, buffer: Node) -> None:
        """Gives a buffer its own dtype, as `_buffers.unpacked` does."""
        stored, value = Node("call"), buffer.value
        self.registers[stored] = self.registers[buffer]
        steps = [call(aten.to.dtype, stored, torch.int16 if is_packed(value) else value.dtype)]
        if is_packed(value):
            steps.append(call(aten.view.dtype, steps[-1], value.dtype))
            steps.append(call(aten.view.default, steps[-1], [*value.shape]))
        for step in steps:
            step.is_written = True
            self.registers[buffer] = self.registers[step] = self.emit_call(step)
        self.converted.append((stored, steps[0]))

    def write_back_buffers(self) -> None:
        for stored, changed in self.converted:
            self.emit_call(call(aten.copy_.default, stored, changed))

    def emit_call(self, node: Node) -> int:
        operator = node.operator
        assert operator is not None
        # An edge is laid out afresh, so a view of it may need a copy that eager did not.
        if operator is aten.view.default and not node.is_written:
            operator = aten.reshape.default
        arguments = node.arguments
        if operator.namespace == "aten" and "device" in node.named() and not _has_a_tensor(node):
            arguments = list({**node.named(), "device": torch.device("cpu")}.values())
        return self.emit({"call": operator.name()}, arguments, node)

    def emit(self, operation: Any, arguments: list[Any], like: Node, cost: Any = None) -> int:
        given = [self._argument(argument, like) for argument in arguments]
        instruction = {
            "operation": operation,
            "cost": operation if cost is None else cost,
            "arguments": given,
            "result": self.count,
            "when": self.when,
            "no_grad": like.no_grad,
            "autocast": like.autocast and _dtype_number(like.autocast),
            "module": like.module or "",
        }
        self.instructions.append(instruction)
        self.count += 1
        return self.count - 1

    def _argument(self, value: Any, of: Node) -> Any:
        if isinstance(value, Node):
            return {"register": self.register(value)}
        if isinstance(value, list | tuple):
            return {"list": [self._argument(item, of) for item in value]}
        if isinstance(value, float):
            return {"float": int.from_bytes(struct.pack("<d", value), "little")}
        if isinstance(value, torch.dtype):
            return {"int": _dtype_number(value)}
        for kind, tag in [(bool, "bool"), (int, "int"), (str, "text")]:
            if isinstance(value, kind):
                return {tag: value}
        if value is None or isinstance(value, torch.device):
            return "none" if value is None else "device"
        if value in _ENUMS:
            return {"int": _ENUMS[value]}
        raise CaptureError(
            f"{place(of.module)} passes {value!r} to `{of.operator}`, which Baton cannot. Pass a "
            "tensor or a plain number instead"
        )

    def _rowwise(self, node: Node) -> int | None:
        """Stands in for a call that rightly depends on the cut into micro-batches."""
        if node.is_a(aten.batch_norm) and uses_batch_statistics(node):
            named = node.named()
            if not self.lowering.shapes.is_linear_in_rows(expression(node.value.shape[0])):
                return self.register(named["input"])
            operands = [named["input"], 1, named["weight"], named["bias"], named["eps"], False]
            return self.emit_call(
                replace(node, operator=aten.group_norm.default, arguments=operands)
            )
        if changes_a_buffer(node) and not isinstance(node.value, list | tuple):
            return self.register(base_of(node) or node.inputs()[0])
        return None

    def _tuned(self, node: Node) -> int | None:
        """Uses the runtime's own operation, if it has one. Its weight gradient can then be deferred."""
        if product := self.lowering.product(node):
            rows, weight, bias, is_transposed = product
            linear = {
                "weight": self.weights[weight.name],
                "bias": bias and self.weights[bias.name],
                "is_transposed": is_transposed,
            }
            return self.emit({"linear": linear}, [rows], node)
        if node.no_grad:
            return None
        named = node.named()
        if node.operator is aten.embedding.default:
            return self._embedding(node, named)
        is_dropout = node.operator is aten.dropout.default and isinstance(named["p"], float)
        if is_dropout and self.lowering.trains:
            return self.emit({"dropout": named["p"]}, [named["input"]], node)
        if node.autocast is not None:
            return None
        if node.operator is aten.gelu.default:
            is_exact = named["approximate"] == "none"
            return self.emit("gelu" if is_exact else "tanh_gelu", [named["self"]], node)
        if node.operator is aten.silu.default:
            return self.emit("silu", [named["self"]], node)
        if node.operator is aten.layer_norm.default and len(named["normalized_shape"]) == 1:
            operands = [named["input"], named["weight"], named["bias"]]
            if None not in operands:
                return self.emit({"layer_norm": named["eps"]}, operands, node)
        return None

    def _embedding(self, node: Node, named: dict[str, Any]) -> int | None:
        table, indices, padding = named["weight"], named["indices"], named["padding_idx"]
        if table.kind != "parameter" or named["scale_grad_by_freq"]:
            return None
        rows = Node("call")
        self.registers[rows] = self.emit({"embedding": self.weights[table.name]}, [indices], node)
        if padding < 0 or not table.value.requires_grad:
            return self.registers[rows]
        # The padding's row gets no gradient.
        is_padding = call(aten.eq.Scalar, indices, padding)
        column, fixed = (
            call(aten.unsqueeze.default, is_padding, -1),
            call(aten.detach.default, rows),
        )
        for step in (is_padding, column, fixed):
            self.registers[step] = self.emit_call(step)
        return self.emit_call(call(aten.where.self, column, fixed, rows))


def _has_a_tensor(node: Node) -> bool:
    """A call without one makes a new tensor, which must be on the layer's device."""
    assert node.operator is not None
    return any(isinstance(it.type, torch.TensorType) for it in node.operator._schema.arguments)

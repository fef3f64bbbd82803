"""Turns an exported program into a graph: flat, with every argument given, and without idle nodes."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ._errors import CaptureError
from ._graph import Graph, Node, aten, call
from ._hugging_face import native_operator
from ._shapes import Shapes, expression

_ARITHMETIC = {
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "min", "max", "neg", "sqrt"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not"),
    *("float", "trunc", "floor", "ceil", "round"),
}
_WRAPPERS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
_ASSERTIONS = ("_assert", "sym_constrain_range")
_OPEN_END = 2**63 - 1


class UnsupportedError(Exception):
    def __init__(self, module: str | None, reason: str) -> None:
        super().__init__(reason)
        self.module = module


def check_operators(program: ExportedProgram) -> None:
    """Fails on the first node that Baton cannot run."""
    graphs = [it.graph for it in program.graph_module.modules() if isinstance(it, fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes if node.op == "call_function"):
        name = node.target.__name__
        is_known = name in ("getitem", *_WRAPPERS) or _arithmetic(node.target) in _ARITHMETIC
        if not is_known and not isinstance(node.target, OpOverload):
            modules = _modules(node)
            raise UnsupportedError(modules[-1][0] if modules else None, f"it calls `{name}`")


def convert(
    program: ExportedProgram, model: nn.Module, shapes: Shapes, autocast: torch.dtype | None
) -> Graph:
    """Every buffer is a constant so far. A tied tensor is one leaf, under its first name."""
    tensors = {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }
    leaves = {id(it): Node("parameter", [], it, name) for name, it in model.named_parameters()}
    leaves |= {id(it): Node("constant", [], it, name) for name, it in model.named_buffers()}
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    inputs, fields = [], iter(shapes.sizes)
    for spec, placeholder in zip(program.graph_signature.input_specs, placeholders, strict=True):
        name = (spec.target or "").removeprefix("model.")
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(Node("field", [], placeholder.meta["val"], next(fields)))
        elif name in tensors:
            inputs.append(leaves[id(tensors[name])])
        else:
            inputs.append(_constant(name, program.constants.get(spec.target or "")))
    converter = _Converter(shapes, list(dict.fromkeys(inputs)))
    outputs = converter.inline(program.graph_module, inputs, Node("call", autocast=autocast))
    return Graph(converter.nodes, {str(index): node for index, node in enumerate(outputs)})


def _constant(name: str, value: Any) -> Node:
    if not isinstance(value, Tensor) or value.is_meta:
        raise CaptureError(f"`{name}` has no value. Make it a buffer, or a tensor on the CPU")
    return Node("constant", [], value)


def _arithmetic(target: Any) -> str:
    name = target.__name__.strip("_").removeprefix("sym_")
    return "trunc" if name == "int" else name


def _modules(node: fx.Node) -> tuple[tuple[str, str], ...]:
    stack = node.meta.get("nn_module_stack", {}).items()
    inside = ((path, key) for key, (path, _) in stack if f"{path}.".startswith("model."))
    return tuple((path.removeprefix("model").removeprefix("."), key) for path, key in inside)


class _Converter:
    def __init__(self, shapes: Shapes, leaves: list[Node]) -> None:
        self.shapes, self.nodes = shapes, leaves
        self.sizes: dict[Any, Node] = {}

    def inline(self, module: fx.GraphModule, inputs: list[Any], outer: Node) -> list[Any]:
        """Adds a graph's nodes in the modes of `outer`, and returns its results."""
        values: dict[fx.Node, Any] = {}
        given = iter(inputs)
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif node.op == "output":
                return list(args[0]) if isinstance(args[0], list | tuple) else [args[0]]
            else:
                modules = _modules(node) or outer.modules
                like = replace(outer, value=node.meta.get("val"), modules=modules)
                values[node] = self._result(node.target, list(args), kwargs, like)
        return []

    def _result(self, target: Any, args: list[Any], kwargs: dict[str, Any], like: Node) -> Any:
        name = target.__name__
        if name == "wrap_with_set_grad_enabled":
            return self.inline(args[1], args[2:], replace(like, no_grad=not args[0]))
        if name == "wrap_with_autocast":
            device, dtype, is_on = args[:3]
            if is_on and device != "cpu":
                raise CaptureError("the model turns on autocast itself. Give `precision` instead")
            dtype = (dtype or torch.bfloat16) if is_on else None
            return self.inline(args[4], args[5:], replace(like, autocast=dtype))
        if name.startswith(_ASSERTIONS):
            return None
        if target is operator.getitem:
            if isinstance(args[0], list):
                return args[0][args[1]]
            return self._add(replace(like, kind="item", arguments=args))
        if isinstance(like.value, torch.SymInt | int) and not isinstance(like.value, bool):
            try:
                return self.shapes.computed(expression(like.value), self.nodes, self.sizes)
            except KeyError:
                pass
        if not isinstance(target, OpOverload):
            return self._add(
                replace(like, kind="arithmetic", arguments=args, name=_arithmetic(target))
            )
        if target is aten.sym_size.int:
            return self._add(
                replace(like, kind="size", arguments=[args[0], args[1] % args[0].value.dim()])
            )
        target = aten.detach.default if target is aten.detach_.default else target
        made = _fixed_squeeze(call(native_operator(target, args), *args, **kwargs))
        node = replace(like, kind="call", arguments=made.arguments, operator=made.operator)
        return args[0] if _is_idle(node) else self._add(node)

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        return node


def _fixed_squeeze(node: Node) -> Node:
    """Has a squeeze drop what it did in the capture, and not also the rows where there is only one."""
    if not node.is_a(aten.squeeze, aten.squeeze_):
        return node
    assert node.operator is not None
    tensor, *given = node.arguments
    sizes = [expression(size) for size in tensor.value.shape]
    asked = given[0] if given else list(range(len(sizes)))
    ones = [
        it
        for it in (asked if isinstance(asked, list | tuple) else [asked])
        if sizes and sizes[it] == 1
    ]
    return call(node.operator.overloadpacket.dims, tensor, ones)


def _is_idle(node: Node) -> bool:
    """Tells whether a call gives its first argument back."""
    if node.is_a(aten.dropout, aten.dropout_):
        return node.arguments[1] == 0 or not node.arguments[2]
    if node.no_grad or not isinstance(node.value, Tensor):
        return False
    if node.operator is aten.slice.Tensor:
        return node.arguments[2:] in ([0, _OPEN_END, 1], [None, None, 1])
    if node.is_a(aten.to) and not node.named()["copy"]:
        # On a GPU, autocast may give the argument another dtype than it has here.
        is_known = node.autocast is None or not node.value.is_floating_point()
        return is_known and node.value.dtype == node.arguments[0].value.dtype
    return node.is_a(aten.alias)

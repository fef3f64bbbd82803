"""A captured computation, as a list of nodes in the order in which they ran."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import torch
from torch._ops import OpOverload

aten = torch.ops.aten

Kind: TypeAlias = Literal[
    "field",  # a tensor of the micro-batch
    "parameter",
    "buffer",  # one that the model changes. Any other is a constant
    "constant",
    "call",
    "item",  # one of several results
    "size",  # of a tensor's dimension
    "arithmetic",  # on numbers
    "same",  # its first argument, once the others have run
]
WEIGHTS = ("parameter", "buffer")
LEAVES = ("field", "constant", *WEIGHTS)


@dataclass(eq=False)
class Node:
    kind: Kind
    # A call has all the arguments of its schema, in order.
    arguments: list[Any] = field(default_factory=list)
    # This stands for the result: a fake tensor, a symbolic number or a list. A constant has itself.
    value: Any = None
    # It names a leaf, or an arithmetic operator.
    name: str = ""
    operator: OpOverload | None = None
    # The node ran in these modules, the outermost first. Each has its path, and a key for that call.
    modules: tuple[tuple[str, str], ...] = ()
    no_grad: bool = False
    autocast: torch.dtype | None = None
    # The node runs only if this one's result is true.
    when: Node | None = None
    # Its storage is changed in place, through it or through another view.
    is_written: bool = False

    @property
    def module(self) -> str | None:
        return self.modules[-1][0] if self.modules else None

    def inputs(self) -> list[Node]:
        return list(nodes_in([self.arguments, self.when]))

    def is_a(self, *packets: object) -> bool:
        """Tells whether this calls any overload of these operators."""
        return self.operator is not None and self.operator.overloadpacket in packets

    def named(self) -> dict[str, Any]:
        """Returns a call's arguments under their names."""
        assert self.operator is not None
        names = (argument.name for argument in self.operator._schema.arguments)
        return dict(zip(names, self.arguments, strict=True))


@dataclass
class Graph:
    nodes: list[Node]
    outputs: dict[str, Node]
    # These change buffers, and so run even if nothing reads them.
    effects: list[Node] = field(default_factory=list)

    def prune(self) -> None:
        self.nodes = self.needed_for([*self.outputs.values(), *self.effects])

    def needed_for(self, roots: Iterable[Node]) -> list[Node]:
        needed = set(roots)
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(node.inputs())
        return [node for node in self.nodes if node in needed]

    def downstream(self, starts: Callable[[Node], bool]) -> set[Node]:
        """Returns the nodes for which `starts` holds, and all that depend on one."""
        found: set[Node] = set()
        for node in self.nodes:
            if not found.isdisjoint(node.inputs()) or starts(node):
                found.add(node)
        return found

    def glue(self) -> set[Node]:
        """Returns what depends on the batch alone, such as masks and shifted labels."""
        return set(self.nodes) - self.downstream(lambda it: it.kind in WEIGHTS or is_random(it))


def call(operator: OpOverload, *given: Any, **named: Any) -> Node:
    """Makes a call, with the schema's defaults for what is not given."""
    rest = operator._schema.arguments[len(given) :]
    defaults = [named.get(argument.name, argument.default_value) for argument in rest]
    return Node("call", [*given, *defaults], operator=operator)


def nodes_in(arguments: Any) -> Iterator[Node]:
    if isinstance(arguments, Node):
        yield arguments
    elif isinstance(arguments, list | tuple):
        for argument in arguments:
            yield from nodes_in(argument)


def substituted(arguments: Any, replace: Callable[[Node], Any]) -> Any:
    if isinstance(arguments, list | tuple):
        return [substituted(argument, replace) for argument in arguments]
    return replace(arguments) if isinstance(arguments, Node) else arguments


def is_random(node: Node) -> bool:
    """A module that stays in Python may draw anything."""
    if node.operator is None:
        return False
    tagged = torch.Tag.nondeterministic_seeded in node.operator.tags
    return tagged or node.operator.namespace != "aten"


def draws(node: Node) -> bool:
    """Tells whether the node may draw random numbers with the arguments that it has."""
    if not is_random(node):
        return False
    named = node.named()
    return all(named.get(switch, True) for switch in ("dropout_p", "train", "training"))


def is_number(node: Node) -> bool:
    numbers = int | float | bool | torch.SymInt | torch.SymFloat | torch.SymBool
    return node.kind in ("size", "arithmetic") or isinstance(node.value, numbers)


def passes_gradient(node: Node) -> bool:
    """Tells whether the result can have a gradient, if an argument has one."""
    values = node.value if isinstance(node.value, list | tuple) else [node.value]
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    is_real = any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)
    # A change in place under `no_grad` leaves the tensor its history.
    keeps_history = node.operator is None or node.operator._schema.is_mutable
    is_unknown = node.value is None and not is_number(node)
    blank = (aten.zeros_like, aten.ones_like, aten.new_zeros, aten.new_ones, aten.new_empty)
    is_recorded = keeps_history or not node.no_grad
    return (is_real or is_unknown) and is_recorded and not node.is_a(aten.detach, *blank)


def gradient_inputs(node: Node) -> list[Node]:
    """Returns the inputs to which the node may pass a gradient back."""
    if not passes_gradient(node):
        return []
    only_first = node.is_a(aten.type_as, aten.expand_as, aten.view_as, aten.reshape_as)
    return node.inputs()[:1] if only_first else node.inputs()

"""The shapes of batches for which a capture holds."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from traceback import FrameSummary
from typing import Any

import sympy
import torch
from torch import Tensor

from ._batches import Fields, Varying, rows_of
from ._graph import Node

ROWS_FIELD = "size:rows"

_OPERATORS = {
    "Add": "add",
    "Mul": "mul",
    "Pow": "pow",
    "PowByNatural": "pow",
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Max": "max",
    "Min": "min",
}


def expression(size: Any) -> sympy.Expr:
    return (
        size.node.expr if isinstance(size, torch.SymInt | torch.SymFloat) else sympy.sympify(size)
    )


def _is_in_torch(place: FrameSummary | str | None) -> bool:
    """A place in C++ is a text, and no frame."""
    home = Path(torch.__file__).parent
    return not isinstance(place, FrameSummary) or Path(place.filename).is_relative_to(home)


def size_field(rows: int, size: int) -> Tensor:
    """Carries a number in its shape, so that a layer reads it without a copy or a wait for a GPU."""
    return torch.empty(rows, size, 0)


class Shapes:
    """Has each field's dtype and sizes, which are numbers or symbols, and what else must hold."""

    def __init__(self, fakes: dict[str, Tensor]) -> None:
        self.dtypes = {name: fake.dtype for name, fake in fakes.items()}
        self.sizes = {name: [expression(it) for it in fake.shape] for name, fake in fakes.items()}
        first: Any = next(iter(fakes.values())).shape[0]
        self.rows = expression(first)
        self.symbols: dict[sympy.Expr, tuple[str, int]] = {}
        self.examples: dict[sympy.Expr, int] = {}
        for name, fake in fakes.items():
            sizes: Sequence[int | torch.SymInt] = fake.shape
            for dimension, size in enumerate(sizes):
                if isinstance(size, torch.SymInt) and expression(size).is_Symbol:
                    self.symbols.setdefault(expression(size), (name, dimension))
                    self.examples[expression(size)] = int(size.node.hint)
        self._guards = self._guards_of(first.node.shape_env) if self.symbols else []
        self._accepted: set[tuple[object, ...]] = set()

    def _guards_of(self, environment: Any) -> list[sympy.Basic]:
        guards = []
        for guard in environment.guards:
            condition = environment.replace(guard.expr)
            # An operator's own shortcuts for special sizes are chosen anew when it runs.
            is_an_operators = _is_in_torch(guard.sloc.framework_loc)
            is_not_one = isinstance(condition, sympy.GreaterThan) and condition.rhs == 2
            is_shortcut = is_an_operators and (is_not_one or condition.has(sympy.Ne))
            if not is_shortcut and condition.free_symbols and self.decide(condition):
                guards.append(condition)
        return list(dict.fromkeys(guards))

    def decide(self, size: sympy.Basic) -> bool:
        """Tells whether the batch's shapes decide a size, and not its values."""
        return size.free_symbols <= self.symbols.keys()

    def varying(self) -> Varying:
        return {
            name: [index for index, size in enumerate(sizes) if index and size.free_symbols]
            for name, sizes in self.sizes.items()
        }

    def is_linear_in_rows(self, size: sympy.Expr) -> bool:
        one, more = (size.xreplace({**self.examples, self.rows: rows}) for rows in (1, 7))
        return self.decide(size) and more == 7 * one

    def check(self, fields: Fields) -> None:
        """Fails with a `ValueError` unless the capture holds for this micro-batch."""
        key = tuple((name, tensor.shape, tensor.dtype) for name, tensor in fields.items())
        if key in self._accepted:
            return
        if fields.keys() != self.sizes.keys():
            raise ValueError(f"the batch has {list(fields)}, and the example {list(self.sizes)}")
        for name, tensor in fields.items():
            if (tensor.dtype, tensor.dim()) != (self.dtypes[name], len(self.sizes[name])):
                raise ValueError(
                    f"the batch's `{name}` is {tensor.dtype} of {tensor.dim()} dimensions, and the "
                    f"example's is {self.dtypes[name]} of {len(self.sizes[name])}"
                )
        values = {symbol: fields[name].shape[at] for symbol, (name, at) in self.symbols.items()}
        for name, tensor in fields.items():
            wanted = [int(size.xreplace(values)) for size in self.sizes[name]]
            if wanted != list(tensor.shape):
                raise ValueError(
                    f"the batch's `{name}` has the shape {list(tensor.shape)}, and the capture needs "
                    f"{wanted}. Pad it, or list the dimensions that change in `varying`"
                )
        # A capture assumes that no size is 1, only because such a size could be broadcast.
        at_least_two = {symbol: sympy.Integer(max(size, 2)) for symbol, size in values.items()}
        for guard in self._guards:
            if not guard.xreplace(at_least_two):
                names = {it: sympy.Symbol(f"{n}.shape[{d}]") for it, (n, d) in self.symbols.items()}
                shapes = {name: list(tensor.shape) for name, tensor in fields.items()}
                raise ValueError(
                    f"the capture holds only if {guard.xreplace(names)}, and a micro-batch has the "
                    f"shapes {shapes}. Pad or cut the batch to fit"
                )
        self._accepted.add(key)

    def size_fields(self, fields: Fields) -> Fields:
        rows = rows_of(fields)
        return {
            self._field_of(symbol): size_field(rows, 0 if at == 0 else fields[name].shape[at])
            for symbol, (name, at) in self.symbols.items()
        }

    def _field_of(self, symbol: sympy.Expr) -> str:
        name, dimension = self.symbols[symbol]
        return ROWS_FIELD if dimension == 0 else f"size:{name}.{dimension}"

    def computed(self, size: sympy.Expr, nodes: list[Node], known: dict[Any, Node]) -> Node | int:
        """Adds the nodes that compute a size from the size fields. It raises `KeyError` if none can."""
        if size.is_Integer:
            return int(size)
        if size not in known:
            if size.is_Symbol:
                nodes.append(Node("field", name=self._field_of(size)))
                nodes.append(Node("size", [nodes[-1], int(size != self.rows)]))
            else:
                name = _OPERATORS[type(size).__name__]
                result, *others = (self.computed(part, nodes, known) for part in size.args)
                for other in others:
                    result = Node("arithmetic", [result, other], name=name)
                    nodes.append(result)
            known[size] = nodes[-1]
            known[size].value = size
        return known[size]

"""What a captured function returns, as tensors and as the rest."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ._errors import CaptureError

PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
_NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


class _Computed(Enum):
    TENSOR = auto()
    NUMBER = auto()


@dataclass
class Results:
    structure: pytree.TreeSpec
    # Each is computed for each batch, or is a plain value, or else is an object's type.
    leaves: list[Any]

    @staticmethod
    def of(result: Any) -> tuple["Results", list[Tensor]]:
        """Also returns the tensors. A number that depends on the batch becomes one."""
        leaves, structure = pytree.tree_flatten(result)
        results, tensors = Results(structure, []), []
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                results.leaves.append(_Computed.TENSOR)
                tensors.append(leaf)
            elif type(leaf) in _NUMBERS:
                results.leaves.append(_Computed.NUMBER)
                tensors.append(torch.scalar_tensor(leaf, dtype=_NUMBERS[type(leaf)]))
            else:
                results.leaves.append(leaf if isinstance(leaf, PLAIN) else type(leaf))
        return results, tensors

    def is_one_tensor(self) -> bool:
        return self.structure.is_leaf() and self.leaves == [_Computed.TENSOR]

    def check(self) -> None:
        """Fails unless `assembled` can give the whole result back."""
        for kind in (leaf for leaf in self.leaves if isinstance(leaf, type)):
            raise CaptureError(
                f"`output` returns a {kind.__name__}. Have it return tensors, numbers and strings, "
                "in tuples, lists and dicts"
            )
        if _Computed.TENSOR not in self.leaves:
            raise ValueError("`output` returns no tensor")

    def assembled(self, tensors: list[Tensor]) -> Any:
        remaining = iter(tensors)

        def filled(leaf: Any) -> Any:
            if leaf is _Computed.NUMBER:
                return next(remaining).item()
            return next(remaining) if leaf is _Computed.TENSOR else leaf

        return pytree.tree_unflatten(map(filled, self.leaves), self.structure)

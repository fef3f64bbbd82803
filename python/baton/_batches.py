"""Batches as the caller gives them, and as fields: named tensors with the same rows."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

Batch: TypeAlias = Mapping[str, Tensor] | Sequence[Tensor]
Fields: TypeAlias = dict[str, Tensor]
# Each field has the dimensions whose sizes may change, besides its rows.
Varying: TypeAlias = Mapping[str, Collection[int]]

# An eager pass on the CPU sees at most this many positions, so that a large model is checked quickly.
SHORT_LENGTH = 16


def fields_of(batch: object) -> Fields:
    """Returns the batch's tensors on the CPU. Those of a tuple are named by their places."""
    if isinstance(batch, Mapping):
        named = dict(batch)
    elif isinstance(batch, list | tuple):
        named = {str(index): tensor for index, tensor in enumerate(batch)}
    else:
        raise TypeError(f"a batch is a dict or a tuple of tensors, not {type(batch).__name__}")
    for name, tensor in named.items():
        if not isinstance(name, str) or not isinstance(tensor, Tensor) or tensor.dim() == 0:
            found = "a scalar" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(
                f"the batch's {name!r} is {found}. Each field is a tensor with a row for each "
                "sample, under a string; pass anything else to the model inside `loss`"
            )
    rows = {name: len(tensor) for name, tensor in named.items()}
    if len(set(rows.values())) != 1 or 0 in rows.values():
        raise ValueError(f"a batch's fields need equally many rows, and at least one: {rows}")
    return {name: tensor.detach().cpu() for name, tensor in named.items()}


def as_given(fields: Fields) -> Any:
    """Returns the fields in the form that the caller's batches have."""
    is_tuple = list(fields) == [str(index) for index in range(len(fields))]
    return tuple(fields.values()) if is_tuple else dict(fields)


def rows_of(fields: Fields) -> int:
    return len(next(iter(fields.values())))


def elements_of(fields: Fields) -> int:
    return sum(tensor.numel() for tensor in fields.values())


def largest(micro_batches: Iterable[Fields]) -> Fields:
    return max(micro_batches, key=elements_of)


def split(fields: Fields, count: int) -> list[Fields]:
    """Cuts into `count` micro-batches, or one for each row. The first ones may have a row more."""
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise ValueError(f"`micro_batches` is a whole number from 1, not {count!r}")
    count = min(count, rows_of(fields))
    parts = zip(*(tensor.tensor_split(count) for tensor in fields.values()), strict=True)
    return [dict(zip(fields, part, strict=True)) for part in parts]


def micro_batches_of(batch: object, count: int) -> list[Fields]:
    """Cuts a batch. A list of batches is taken as cut."""
    is_cut = isinstance(batch, list | tuple) and batch
    if is_cut and all(isinstance(part, Mapping | list | tuple) for part in batch):  # type: ignore[attr-defined]
        return [fields_of(part) for part in batch]  # type: ignore[attr-defined]
    return split(fields_of(batch), count)


def joined(micro_batches: Sequence[Fields]) -> Fields:
    """Returns the batch of these parts, for a loss that needs it whole."""
    forms = [
        {name: (it.shape[1:], it.dtype) for name, it in part.items()} for part in micro_batches
    ]
    if any(form != forms[0] for form in forms):
        raise ValueError(
            "the loss mixes rows, so a batch is scored whole, and these micro-batches differ in more "
            "than their rows. Pad them to one shape"
        )
    return {name: torch.cat([part[name] for part in micro_batches]) for name in forms[0]}


def longest_part(batch: object) -> Fields:
    """Returns the batch, or of one that is cut the part with the most rows."""
    return max(micro_batches_of(batch, 1), key=rows_of)


def with_rows(fields: Fields, rows: int) -> Fields:
    """Returns a copy of the first rows, which are repeated if need be. Equal rows would hide a mix of
    rows from a check, so a single one is turned further each time, unless it is a mask."""

    def repeated(tensor: Tensor) -> Tensor:
        if len(tensor) > 1 or tensor.dim() == 1 or ((tensor == 0) | (tensor == 1)).all():
            return tensor[torch.arange(rows) % len(tensor)]
        return torch.cat([tensor.roll(turn, -1) for turn in range(rows)])

    return {name: repeated(tensor) for name, tensor in fields.items()}


def likely_varying(fields: Fields) -> Varying:
    """Returns all dimensions but those of pictures and clips, whose symbols make a capture slow."""
    return {
        name: () if tensor.is_floating_point() and tensor.dim() > 3 else range(1, tensor.dim())
        for name, tensor in fields.items()
    }


def shortened(fields: Fields, varying: Varying, by: int) -> Iterator[Fields]:
    """Yields the fields cut to their starts, to their ends, and not at all. A model may not take the
    first two. Another `by` gives other lengths."""

    def cut(tensor: Tensor, dimensions: Collection[int], at_end: bool) -> Tensor:
        for dimension in dimensions:
            size = tensor.shape[dimension]
            length = min(size, max(2, min(size, SHORT_LENGTH) - by))
            tensor = tensor.narrow(dimension, size - length if at_end else 0, length)
        return tensor.contiguous()

    tokens = {name: () if fields[name].is_floating_point() else varying[name] for name in fields}
    for chosen, at_end in [(varying, False), (tokens, False), (tokens, True)]:
        yield {name: cut(tensor, chosen[name], at_end) for name, tensor in fields.items()}
    yield fields

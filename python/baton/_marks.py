"""Short texts by which two processes tell whether they have the same tensor. They look at a sample."""

import torch
from torch import Tensor

_SAMPLED_OF_A_FIELD, _SAMPLED_OF_A_WEIGHT = 1 << 12, 1 << 16
# Another CPU may round a table of sines otherwise.
_TOLERANCE = 1e-4


def exact_mark(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} {hash(tuple(_sample(tensor, _SAMPLED_OF_A_FIELD).tolist()))}"


def rough_mark(tensor: Tensor) -> str:
    """Returns a projection and the norm, which `are_alike` compares."""
    sample = _sample(tensor, _SAMPLED_OF_A_WEIGHT)
    direction = torch.arange(len(sample), dtype=torch.float64).square().cos()
    return f"{sample.dot(direction).item():.8e} {sample.norm().item():.8e}"


def are_alike(one: str, other: str) -> bool:
    first, second = ([float(it) for it in mark.split()] for mark in (one, other))
    limit = _TOLERANCE * max(first[1], second[1])
    return one == other or all(abs(a - b) <= limit for a, b in zip(first, second, strict=True))


def _sample(tensor: Tensor, count: int) -> Tensor:
    dense = tensor.detach().to_dense()
    flat = (torch.view_as_real(dense) if dense.is_complex() else dense).flatten()
    return flat[:: len(flat) // count | 1].to("cpu", torch.float64).nan_to_num(0, 1, -1)

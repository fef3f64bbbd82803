"""The runtime keeps buffers in f32. One whose values would not fit is kept as its bits, 16 to a number."""

import torch
from torch import Tensor


def is_packed(buffer: Tensor) -> bool:
    return buffer.dtype.itemsize > 2 and buffer.dtype != torch.float32


def stored_shape(buffer: Tensor) -> list[int]:
    return [buffer.numel() * buffer.dtype.itemsize // 2] if is_packed(buffer) else [*buffer.shape]


def packed(buffer: Tensor) -> Tensor:
    return buffer.contiguous().view(-1).view(torch.int16).float() if is_packed(buffer) else buffer


def unpacked(stored: Tensor, like: Tensor) -> Tensor:
    return stored.to(torch.int16).view(like.dtype).view(like.shape) if is_packed(like) else stored

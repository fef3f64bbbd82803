"""Copies of the caller's model with other tensors. Baton never runs or changes the model itself."""

import copy
import os
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from ._errors import CaptureError
from ._hugging_face import prepare_for_capture, rebuilt_buffers

# An eager pass has the weights and two sets of gradients, in f32, in at most half of the memory.
_BYTES_FOR_A_REAL_WEIGHT = 2 * 3 * 4


class StandIns:
    """Makes copies whose weights and buffers are on the CPU, and f32 where they are real numbers."""

    def __init__(
        self, model: nn.Module, trained: Collection[str], stored: dict[str, Tensor]
    ) -> None:
        """Only the `trained` parameters may need gradients. `stored` has buffers from files."""
        self.model, self.trained = model, trained
        # Each buffer has its first value, under its first name.
        self.buffers = {**dict(model.named_buffers()), **rebuilt_buffers(model), **stored}
        self._noise: dict[tuple[torch.Size, bool], nn.Parameter] = {}

    def blank(self) -> nn.Module:
        """Returns a copy for a capture. Its weights are never touched, and so take no memory."""
        return self._copy(lambda it, trains: nn.Parameter(torch.empty(it.shape), trains))

    def runnable(self) -> nn.Module:
        """Returns a copy that has the real weights if they exist and fit. Otherwise all weights of one
        shape share the same noise, so the copy takes the memory of one layer of each kind."""
        weights = list(self.model.parameters())
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        fits = _BYTES_FOR_A_REAL_WEIGHT * sum(it.numel() for it in weights) <= memory
        if fits and not any(weight.is_meta for weight in weights):
            return self._copy(lambda it, trains: nn.Parameter(_plain(it), trains))
        return self._copy(self._shared_noise)

    def release(self) -> None:
        self._noise.clear()

    def _shared_noise(self, like: Tensor, trains: bool) -> nn.Parameter:
        key = (like.shape, trains)
        if key not in self._noise:
            generator = torch.Generator().manual_seed(len(self._noise))
            mean, deviation = (0, like[0].numel() ** -0.5) if like.dim() > 1 else (0.5, 0.1)
            noise = torch.empty(like.shape).normal_(mean, deviation, generator=generator)
            self._noise[key] = nn.Parameter(noise, trains)
        return self._noise[key]

    def _copy(self, weight: Callable[[Tensor, bool], nn.Parameter]) -> nn.Module:
        memo: dict[int, object] = {}
        for name, parameter in self.model.named_parameters():
            _refuse_unless_plain(name, parameter)
            memo[id(parameter)] = weight(
                parameter, parameter.requires_grad and name in self.trained
            )
        for name, buffer in self.model.named_buffers():
            memo[id(buffer)] = _plain(self.buffers[name]).clone()
        for module in self.model.modules():
            for value in vars(module).values():
                if isinstance(value, Tensor) and not value.is_meta:
                    memo.setdefault(id(value), _plain(value).clone())
        try:
            model = copy.deepcopy(self.model, memo)
        except (TypeError, RuntimeError) as error:
            raise CaptureError(
                f"the model cannot be copied ({error}). Take that object out of it"
            ) from error
        prepare_for_capture(model)
        return model


def _plain(tensor: Tensor) -> Tensor:
    is_half = tensor.dtype in (torch.bfloat16, torch.float16)
    return tensor.detach().to("cpu", torch.float32 if is_half else tensor.dtype)


def _refuse_unless_plain(name: str, parameter: nn.Parameter) -> None:
    if nn.parameter.is_lazy(parameter):
        raise CaptureError(f"`{name}` has no shape yet. Run the model once")
    kinds = (torch.float32, torch.bfloat16, torch.float16)
    if parameter.dtype not in kinds or type(parameter.data) is not Tensor:
        raise CaptureError(
            f"`{name}` is a {type(parameter.data).__name__} of {parameter.dtype}. Baton takes plain "
            "parameters in f32, bf16 or f16: load the model without quantisation or sharding"
        )
    if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
        raise CaptureError(
            f"`{name}` has a gradient hook, which Baton would not call. Remove it, or register it "
            "inside a module's `forward`, on a tensor that is computed there"
        )

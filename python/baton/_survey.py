"""Watches an eager pass for what a capture would drop or freeze without a word."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointFunction, _checkpoint_without_reentrant_generator

from . import _native
from ._batches import Fields, as_given
from ._errors import CaptureError, place
from ._state import refuse_unless_repeatable, tensors_of

Function = Callable[[Any, Any], Any]

_HOOKS = (Tensor.register_hook.__code__,)
# Other libraries' checkpointing is known by its saving of the generator.
_RECOMPUTATIONS = (
    CheckpointFunction.forward.__code__,
    _checkpoint_without_reentrant_generator.__code__,
    torch.get_rng_state.__code__,
)


@contextmanager
def module_stack(model: nn.Module, watch: Callable[[str | None], None]) -> Iterator[list[str]]:
    """Yields the paths of the modules that are running. After an error, it has those that were.
    Whenever a module begins or ends, `watch` gets the one whose own code has just run."""
    stack: list[str] = []

    def enter(path: str, *_: object) -> None:
        watch(stack[-1] if stack else None)
        stack.append(path)

    def leave(*_: object) -> None:
        watch(stack[-1])
        stack.pop()

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, path)))
            hooks.enter_context(module.register_forward_hook(leave))
        yield stack


def eagerly(model: nn.Module, function: Function, fields: Fields) -> Any:
    """Runs the model on a copy of the fields, and draws no random number of torch's."""
    # These dispatch in Python, where they would not know the key of Baton's random numbers.
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(torch._C._dispatch_key_parse("TESTING_ONLY_GenericMode"))
    batch = as_given({name: tensor.clone() for name, tensor in fields.items()})
    return _native.steadily(lambda: function(model, batch))


def first_that_runs(
    candidates: Iterable[Fields], run: Callable[[Fields], Any]
) -> tuple[Fields, Any]:
    """Returns the first batch that gives finite results, and those. The last one's error is raised."""
    *others, last = candidates
    for fields in others:
        try:
            result = run(fields)
        except CaptureError:
            raise
        except Exception:  # noqa: BLE001, S112 - a model may refuse a cut batch in any way
            continue
        if not any(isinstance(it, Tensor) and it.isnan().any() for it in tree_leaves(result)):
            return fields, result
    return last, run(last)


@dataclass
class Survey:
    # These modules must stay in Python, each for its reason. `None` is the function.
    to_keep: dict[str | None, str] = field(default_factory=dict)
    # These modules use activation checkpointing, themselves or further in.
    recomputing: set[str] = field(default_factory=set)
    # The model ran on a batch of these shapes.
    shapes: dict[str, torch.Size] = field(default_factory=dict)


def survey(model: nn.Module, function: Function, batches: Iterable[Fields]) -> Survey:
    found: dict[str | None, str] = {}
    drawing: list[str | None] = []
    recomputing: set[str] = set()
    buffers: dict[str, Tensor] = {}
    for path, module in model.named_modules():
        if module._backward_hooks or module._backward_pre_hooks:
            raise CaptureError(
                f"{place(path)} has a backward hook, which Baton would not call. Remove it, or use "
                "`Tensor.register_hook` inside a module's `forward`"
            )
        if isinstance(module, nn.RNNBase):
            found[path] = "a capture would unroll it, and fix its length"

    def watch(frame: FrameType, event: str, called: Any) -> None:
        here = stack[-1] if stack else None
        if event == "c_call" and isinstance(getattr(called, "__self__", None), random.Random):
            if not _is_housekeeping(frame):
                drawing.append(here)
        elif event == "call" and frame.f_code in _HOOKS:
            found[here] = "it registers a gradient hook"
        elif event == "call" and frame.f_code in _RECOMPUTATIONS and not _is_housekeeping(frame):
            recomputing.update(stack)
        elif event == "call" and (kind := _autograd_function(frame)):
            found[here] = f"it calls the autograd function {kind.__name__}"

    def watch_numpy(path: str | None) -> None:
        if _numpy_position() != numpy_before:
            drawing.append(path)

    def run(fields: Fields) -> Any:
        stack.clear()
        buffers.update({name: it.detach().clone() for name, it in model.named_buffers()})
        outer = sys.getprofile()
        sys.setprofile(watch)
        try:
            return tensors_of(eagerly(model, function, fields))
        finally:
            sys.setprofile(outer if callable(outer) else None)
            # cProfile's profiler is no function.
            getattr(outer, "enable", lambda: None)()

    numpy_before = _numpy_position()
    with module_stack(model, watch_numpy) as stack:
        fields, result = first_that_runs(batches, run)
    watch_numpy(None)
    if drawing:
        raise CaptureError(
            f"{place(drawing[0])} draws from Python's or NumPy's random numbers, which no "
            "recomputation or resume could repeat. Draw them with torch, as in `torch.rand(())`"
        )
    refuse_unless_repeatable(model, lambda: eagerly(model, function, fields), result, buffers)
    return Survey(found, recomputing, {name: tensor.shape for name, tensor in fields.items()})


def _autograd_function(frame: FrameType) -> type | None:
    """The function whose context this call gets. `apply` itself need not have a Python frame.
    Checkpointing does not count: it has the gradient of its forward pass, which a capture keeps."""
    for value in frame.f_locals.values():
        # As in `def forward(*arguments)`.
        argument = value[0] if type(value) is tuple and value else value
        if issubclass(type(argument), BackwardCFunction):
            kind: type = argument._forward_cls
            return None if kind.__module__ == CheckpointFunction.__module__ else kind
    return None


def _is_housekeeping(frame: FrameType | None) -> bool:
    """An import, a temporary file or torch's compiler may draw numbers that no result depends on."""
    while frame is not None and frame.f_code is not eagerly.__code__:
        home = frame.f_globals.get("__name__", "")
        # Checkpointing runs the model's own code, inside a wrapper of the compiler's.
        if home == CheckpointFunction.__module__:
            return False
        if frame.f_code.co_name == "<module>" or home.startswith(("tempfile", "torch._dynamo")):
            return True
        frame = frame.f_back
    return False


def _numpy_position() -> object:
    if "numpy.random" not in sys.modules:
        return None
    _, key, position, *_ = sys.modules["numpy.random"].get_state()
    return key[0], position

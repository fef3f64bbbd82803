"""Captures a function of a model and a batch with `torch.export`."""

import io
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.utils import checkpoint

from ._batches import Fields, Varying, as_given, likely_varying, shortened, with_rows
from ._convert import UnsupportedError, check_operators
from ._errors import CaptureError, place
from ._free_sizes import SoftTargets, symbolic_len
from ._kept import CannotKeepError, Site, keep, learn_results
from ._results import Results
from ._shapes import Shapes, expression
from ._stand_ins import StandIns
from ._survey import Function, Survey, module_stack, survey

# Few other sizes of a model are this one, so it is seldom taken for them.
_ROWS = 7
_FIXES_A_LENGTH = "a capture would fix a length that can change"

# Each is a field's name and a dimension.
_Lengths = list[tuple[str, int]]


@dataclass(frozen=True)
class Request:
    stand_ins: StandIns
    function: Function
    example: Fields
    varying: Varying = field(default_factory=dict)
    autocast: torch.dtype | None = None
    evaluates: bool = False

    def blank(self) -> nn.Module:
        return self._in_its_mode(self.stand_ins.blank())

    def runnable(self) -> nn.Module:
        return self._in_its_mode(self.stand_ins.runnable())

    def _in_its_mode(self, model: nn.Module) -> nn.Module:
        return model.eval() if self.evaluates else model

    def dimensions(self) -> Varying:
        return {**likely_varying(self.example), **self.varying}

    def small_batches(self, rows: int) -> Iterator[Fields]:
        return shortened(with_rows(self.example, rows), self.dimensions(), rows)


@dataclass
class Capture:
    request: Request
    program: ExportedProgram
    # This is the copy that was captured. Its tensors have the names that the caller's model has.
    model: nn.Module
    shapes: Shapes
    results: Results
    # These modules stay in Python, each for its reason. The sites must outlive the programs.
    kept: dict[str, str]
    sites: list[Site]


class _Wrapper(nn.Module):
    def __init__(self, model: nn.Module, request: Request) -> None:
        super().__init__()
        self.model = model
        # Export restores the attributes that a pass sets, so these are a closure's.
        seen: dict[str, Any] = {}
        self.seen = lambda: seen
        self.request = lambda: request

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        request, seen = self.request(), self.seen()
        seen["shapes"] = {name: it.shape for name, it in zip(request.example, tensors, strict=True)}
        seen["rows"] = tensors[0].shape[0]
        for tensor in tensors[1:]:
            torch._check(tensor.shape[0] == seen["rows"])
        batch = as_given(dict(zip(request.example, tensors, strict=True)))
        with SoftTargets():
            seen["results"], made = Results.of(request.function(self.model, batch))
        return made


class _FailureError(Exception):
    def __init__(self, module: str | None, reason: str) -> None:
        super().__init__(reason)
        self.module = module


def surveyed(request: Request) -> Survey:
    return survey(request.runnable(), request.function, request.small_batches(2))


def capture(request: Request, seen: Survey) -> Capture:
    """Captures the function. A module that would fix a length which the eager model lets change stays in
    Python, if it can."""
    lengths = [
        (name, dimension)
        for name, shape in seen.shapes.items()
        for dimension in range(1, len(shape))
        if shape[dimension] != request.example[name].shape[dimension]
    ]
    kept = dict(seen.to_keep)
    try:
        return _capture(request, kept, lengths, seen.recomputing)
    except CaptureError:
        if _FIXES_A_LENGTH not in kept.values():
            raise
    return _capture(request, dict(seen.to_keep), [], seen.recomputing)


def _capture(
    request: Request, kept: dict[str | None, str], lengths: _Lengths, recomputing: set[str]
) -> Capture:
    """A module that fails is added to `kept`, or else the one around it."""
    paths = [path for path, _ in request.stand_ins.model.named_modules()]
    dimensions = request.dimensions()
    while True:
        for module in kept.keys() & {None, ""}:
            raise CaptureError(
                f"{place(module)} cannot be captured: {kept[module]}. Move that code into an "
                "`nn.Module` of its own that takes and returns tensors, which then stays in Python"
            )
        inner = [path for path in kept if any(f"{path}".startswith(f"{it}.") for it in kept)]
        outermost = {path: why for path, why in kept.items() if path and path not in inner}
        for path in () if request.evaluates else recomputing & outermost.keys():
            raise CaptureError(
                f"{place(path)} stays in Python ({kept[path]}), and so cannot use activation "
                "checkpointing. Take that out: Baton recomputes layers where memory is short"
            )
        try:
            return _export(request, outermost, dimensions, lengths)
        except CannotKeepError as error:
            reason = f"{place(error.path)} cannot stay in Python, as {error}; {kept[error.path]}"
            parents = (error.path.rsplit(".", count)[0] for count in range(1, 100))
            calls = (it for it in parents if it != error.path and _has_forward(request, it))
            kept[next(calls, "")] = reason
        except _FailureError as error:
            if not error.module and any(dimensions.values()):
                dimensions, lengths = dict.fromkeys(dimensions, ()), []
            elif error.module in kept:
                kept[""] = f"in {place(error.module)}, {error}"
            else:
                # The same module of the other blocks would fail next.
                pattern = re.sub(r"\d+", r"\\d+", re.escape(error.module or ""))
                alike = [path for path in paths if path and re.fullmatch(pattern, path)]
                kept.update(dict.fromkeys([error.module, *alike], str(error)))


def _has_forward(request: Request, path: str) -> bool:
    return type(request.stand_ins.model.get_submodule(path)).forward is not nn.Module.forward


def _export(
    request: Request, kept: dict[str, str], dimensions: Varying, lengths: _Lengths
) -> Capture:
    model, sites = request.blank(), list[Site]()
    autocast = torch.autocast("cpu", request.autocast, enabled=request.autocast is not None)
    if kept:
        sizes = [request.small_batches(rows) for rows in (2, 3)]
        with autocast:
            results = learn_results(request.runnable(), request.function, kept, sizes)
        for path, of_module in results.items():
            keep(model.get_submodule(path), path, of_module, sites)
    wrapper = _Wrapper(model, request)
    seen = wrapper.seen()

    def watch_sizes(path: str | None) -> None:
        if not expression(seen["rows"]).free_symbols:
            raise _FailureError(path, "it uses the number of rows as a Python number")
        sizes = (seen["shapes"][name][dimension] for name, dimension in lengths)
        if not all(expression(size).free_symbols for size in sizes):
            raise _FailureError(path, _FIXES_A_LENGTH)

    fields = with_rows(request.example, _ROWS)
    dynamic = tuple(dict.fromkeys([0, *dimensions[name]], Dim.AUTO) for name in fields)
    with module_stack(model, watch_sizes) as stack, symbolic_len(model, request.function):
        try:
            with autocast, _quiet(), _without_checkpointing():
                program = torch.export.export(
                    wrapper, tuple(fields.values()), dynamic_shapes=(dynamic,), strict=False
                )
            watch_sizes(None)
            check_operators(program)
        except (CannotKeepError, _FailureError):
            raise
        except UnsupportedError as error:
            raise _FailureError(error.module, str(error)) from error
        except Exception as error:
            raise _FailureError(stack[-1] if stack else None, _reason(error)) from error
    inputs = [node for node in program.graph.nodes if node.op == "placeholder"][-len(fields) :]
    shapes = Shapes({name: node.meta["val"] for name, node in zip(fields, inputs, strict=True)})
    if not all(shapes.decide(size) for sizes in shapes.sizes.values() for size in sizes):
        raise _FailureError(None, "it ties the lengths of the fields to each other")
    return Capture(request, program, model, shapes, seen["results"], kept, sites)


def _reason(error: Exception) -> str:
    if type(error).__name__ in ("GuardOnDataDependentSymNode", "DataDependentOutputException"):
        return "it branches on a tensor's value"
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"tracing it raises {type(error).__name__} ({first_line[:200]})"


@contextmanager
def _without_checkpointing() -> Iterator[None]:
    """Has `torch.utils.checkpoint` call its function plainly, as Baton decides what is recomputed."""
    with (
        patch.object(checkpoint.CheckpointFunction, "apply", lambda run, _, *args: run(*args)),
        patch.object(
            checkpoint, "_checkpoint_without_reentrant_generator", lambda *_, **__: iter([None])
        ),
    ):
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    """Export prints the whole graph for a failure that Baton gets round."""
    with ExitStack() as stack:
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for name in ("torch.fx.experimental.symbolic_shapes", "torch._subclasses.fake_tensor"):
            stack.enter_context(patch.object(logging.getLogger(name), "disabled", True))
        yield

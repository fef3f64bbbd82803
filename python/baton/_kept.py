"""Modules that stay in Python. Each call of one is a single operator, whose kernel calls the module."""

from __future__ import annotations

import copy
import itertools
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as pytree

from . import _native
from ._batches import Fields
from ._results import PLAIN
from ._survey import Function, eagerly, first_that_runs

# A size is a number, or the product of dimensions of inputs. Each input is known by its place.
Size: TypeAlias = int | tuple[tuple[str, int], ...]

_SITES: weakref.WeakValueDictionary[int, Site] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class CannotKeepError(Exception):
    """A module cannot be one operator. The module around it may still be."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(reason)
        self.path = path


@dataclass
class Result:
    """Says what a call returns. A leaf that is a tensor has its dtype and sizes here."""

    structure: pytree.TreeSpec
    leaves: list[Any]
    tensors: dict[int, tuple[torch.dtype, list[Size]]]


def learn_results(
    model: nn.Module, function: Function, paths: Collection[str], sizes: Iterable[Iterable[Fields]]
) -> dict[str, list[Result]]:
    """Returns the result of each call of these modules, from an eager pass at each of the `sizes`."""
    calls: dict[str, list[tuple[dict[str, Any], Any]]] = defaultdict(list)

    def run(fields: Fields) -> Any:
        calls.clear()
        return eagerly(model, function, fields)

    def recorder(path: str) -> Callable[..., None]:
        return lambda _, args, kwargs, result: calls[path].append((_leaves(args, kwargs), result))

    passes = []
    with ExitStack() as hooks:
        buffers = {}
        for path in paths:
            module = model.get_submodule(path)
            hook = module.register_forward_hook(recorder(path), with_kwargs=True, prepend=True)
            hooks.enter_context(hook)
            buffers[path] = {name: it.clone() for name, it in module.named_buffers()}
        for batches in sizes:
            first_that_runs(batches, run)
            passes.append(dict(calls))
    results = {}
    for path in paths:
        now = dict(model.get_submodule(path).named_buffers())
        if not all(torch.equal(before, now[name]) for name, before in buffers[path].items()):
            raise CannotKeepError(path, "it changes a buffer")
        seen = zip(*(of_pass.get(path, []) for of_pass in passes), strict=False)
        results[path] = [_result(path, of_call) for of_call in seen]
    return results


def _leaves(args: Any, kwargs: Any) -> dict[str, Any]:
    leaves, _ = pytree.tree_flatten_with_path((args, kwargs))
    return {pytree.keystr(place): leaf for place, leaf in leaves}


def _result(path: str, seen: Collection[tuple[dict[str, Any], Any]]) -> Result:
    inputs, results = zip(*seen, strict=True)
    leaves, structures = zip(*map(pytree.tree_flatten, results), strict=True)
    dimensions = [
        (place, dimension)
        for place, leaf in inputs[0].items()
        if all(isinstance(given.get(place), Tensor) for given in inputs)
        for dimension in range(leaf.dim())
    ]

    def size(position: int, found: list[int]) -> Size:
        alike = [(it,) for it in dimensions[: position + 1] if it[1] == position]
        products = itertools.combinations(dimensions, 2)
        rules: list[Size] = [*alike, found[0], *((it,) for it in dimensions), *products]
        for rule in rules:
            if [_evaluated(rule, given) for given in inputs] == found:
                return rule
        raise CannotKeepError(path, "the sizes of its results do not follow from its inputs'")

    result = Result(structures[0], [], {})
    for index, same in enumerate(zip(*leaves, strict=False)):
        if isinstance(same[0], Tensor):
            sizes = enumerate(zip(*(tensor.shape for tensor in same), strict=True))
            result.tensors[index] = same[0].dtype, [size(at, list(found)) for at, found in sizes]
        elif not isinstance(same[0], PLAIN) or len(set(same)) > 1:
            raise CannotKeepError(path, f"it returns a {type(same[0]).__name__}")
        result.leaves.append(None if index in result.tensors else same[0])
    return result


def _evaluated(size: Size, inputs: dict[str, Any]) -> Any:
    if isinstance(size, int):
        return size
    return math.prod(inputs[place].shape[dimension] for place, dimension in size)


def keep(module: nn.Module, path: str, results: list[Result], sites: list[Site]) -> None:
    """Makes a module of a capture's own model call the operator. Each call adds to `sites`."""
    # The operator stands for `forward` alone: the module's own hooks are captured around it.
    template = _with_the_same_tensors(module)
    template._forward_hooks.clear()
    template._forward_pre_hooks.clear()
    remaining = iter(results)

    def forward(*args: Any, **kwargs: Any) -> Any:
        result = next(remaining, None)
        if result is None:
            raise CannotKeepError(path, "the number of its calls changes")
        sites.append(Site(path, template, result, args, kwargs))
        return sites[-1].record(module, _leaves(args, kwargs))

    module.forward = forward


def _with_the_same_tensors(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module, {id(it): it for it in _state(module).values()})


def _state(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


class Site:
    """Stands for one call. Its tensors and sizes change with the batch, and all else is as captured."""

    def __init__(self, path: str, template: nn.Module, result: Result, *given: Any) -> None:
        self.path, self.template, self.result = path, template, result
        self.structure = pytree.tree_structure(given)
        leaves = _leaves(*given)
        self.tensors = [place for place, it in leaves.items() if isinstance(it, Tensor)]
        self.sizes = [place for place, it in leaves.items() if isinstance(it, torch.SymInt)]
        changing = {*self.tensors, *self.sizes}
        self.leaves = {place: None if place in changing else it for place, it in leaves.items()}
        for leaf in self.leaves.values():
            if not isinstance(leaf, PLAIN):
                raise CannotKeepError(path, f"it takes a {type(leaf).__name__}")
        self.state = list(_state(template))
        # A call swaps the module's weights, so each thread has a module of its own.
        self.modules: dict[int, nn.Module] = {}
        self.number = next(_NUMBERS)
        _SITES[self.number] = self

    def record(self, module: nn.Module, leaves: dict[str, Any]) -> Any:
        tensors = [*(leaves[place] for place in self.tensors), *_state(module).values()]
        sizes = [leaves[place] for place in self.sizes]
        made = torch.ops.baton.call_module(self.number, tensors, sizes)
        results = dict(zip(self.result.tensors, made, strict=True))
        filled = [results.get(index, leaf) for index, leaf in enumerate(self.result.leaves)]
        return pytree.tree_unflatten(filled, self.result.structure)

    def run(self, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
        inputs, state = tensors[: len(self.tensors)], tensors[len(self.tensors) :]
        given = dict(zip([*self.tensors, *self.sizes], [*inputs, *sizes], strict=True))
        forms = self.result.tensors.values()
        shapes = [[_evaluated(size, given) for size in rule] for _, rule in forms]
        if any(map(is_fake, tensors)):
            blank = tensors[0].new_empty
            return [blank(shape, dtype=it[0]) for shape, it in zip(shapes, forms, strict=True)]
        for place, leaf in self.leaves.items():
            given.setdefault(place, tensors[0].device if isinstance(leaf, torch.device) else leaf)
        args, kwargs = pytree.tree_unflatten([given[it] for it in self.leaves], self.structure)
        thread = threading.get_ident()
        if thread not in self.modules:
            self.modules[thread] = _with_the_same_tensors(self.template)
        weights = dict(zip(self.state, state, strict=True))
        result = torch.func.functional_call(self.modules[thread], weights, args, kwargs)
        made = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor)]
        if [list(tensor.shape) for tensor in made] != shapes:
            raise RuntimeError(
                f"it gave the shapes {[list(it.shape) for it in made]}, and the capture expects "
                f"{shapes}. A module in Python needs results whose sizes follow from its inputs'"
            )
        return made


def _call_module(site: int, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    try:
        return _SITES[site].run(tensors, sizes)
    except (KeyboardInterrupt, SystemExit) as interrupt:
        # A program would report it as a failure of the layer. Under a capture, no program runs.
        if not any(map(is_fake, tensors)):
            _native.raise_later(interrupt)
        raise


_LIBRARY = torch.library.Library("baton", "FRAGMENT")
_LIBRARY.define("call_module(int site, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
_LIBRARY.impl("call_module", _call_module, "CompositeImplicitAutograd")

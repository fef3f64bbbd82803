"""Small models, and comparisons with eager PyTorch."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import baton
import torch
import torch.nn.functional as F
from torch import Tensor, nn

HERE = Path(__file__).parent
REPOSITORY = HERE.parent.parent
COSTS = ""
WIDTH = 8

Batch = dict[str, Tensor]


class Net(nn.Module):
    """Has these blocks between two linear layers."""

    def __init__(self, *blocks: nn.Module) -> None:
        super().__init__()
        self.stem, self.blocks = nn.Linear(4, WIDTH), nn.ModuleList(blocks)
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Block(nn.Module):
    """Applies `then` to a linear layer's result."""

    def __init__(self, then: Callable[[Tensor], Tensor] = torch.tanh) -> None:
        super().__init__()
        self.linear, self.then = nn.Linear(WIDTH, WIDTH), then

    def forward(self, x: Tensor) -> Tensor:
        return self.then(self.linear(x))


def net(*middle: Callable[[Tensor], Tensor]) -> Net:
    torch.manual_seed(0)
    return Net(Block(), *map(Block, middle), Block())


def points(rows: int, seed: int = 0) -> Batch:
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 4, generator=generator)
    return {"x": x, "y": torch.randint(3, (rows,), generator=generator)}


def class_loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch["x"]), batch["y"])


def pipeline(model: nn.Module, example: Any, *loss: Any, **options: Any) -> baton.Pipeline:
    """Makes one on two CPU devices, unless the options say otherwise."""
    defaults: dict[str, Any] = {"devices": ["cpu"] * 2, "threads": 1, "executable_cache_dir": COSTS}
    return baton.Pipeline(model, example, *loss, **{**defaults, **options})


def split(batch: Batch, rows: Sequence[int]) -> list[Batch]:
    """Returns micro-batches with these numbers of rows."""
    parts = zip(*(tensor.split(list(rows)) for tensor in batch.values()), strict=True)
    return [dict(zip(batch, part, strict=True)) for part in parts]


def relative_error(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    assert found.keys() == expected.keys()
    errors = torch.stack([(found[name] - it).double().norm() for name, it in expected.items()])
    return float(
        errors.norm() / torch.stack([it.double().norm() for it in expected.values()]).norm()
    )


def assert_as_eager(
    pipe: baton.Pipeline, model: nn.Module, micro_batches: list[Batch], loss: Tensor
) -> None:
    """Takes a step, and compares it with this eager `loss` and its gradients."""
    trained = {name: it for name, it in model.named_parameters() if it.requires_grad}
    found = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
    expected = {name: it for name, it in zip(trained, found, strict=True) if it is not None}
    assert abs(pipe.step(micro_batches).loss / loss.item() - 1) < 1e-6
    assert relative_error(pipe.gradients(), expected) < 2e-5


def trains_as_eager(model: nn.Module, loss: Any = class_loss, **options: Any) -> baton.Plan:
    """Compares a step on uneven micro-batches of `points` with eager PyTorch's on the whole batch."""
    pipe, batch = pipeline(model, points(6), loss, **options), points(9, seed=1)
    assert_as_eager(pipe, model, split(batch, [1, 5, 3]), loss(model, batch))
    return pipe.plan()


def assert_same_bits(one: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> None:
    assert one.keys() == other.keys()
    assert [name for name in one if not torch.equal(one[name], other[name])] == []


def python(*arguments: object, before: Sequence[object] = (), **variables: str) -> str:
    """Runs Python in a new process that can import these tests, and returns its output."""
    paths = [Path(baton.__file__).parent.parent, HERE, REPOSITORY / "benchmarks"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), **variables}
    command = list(map(str, [*before, sys.executable, *arguments]))
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def torchrun(processes: int, *arguments: object) -> str:
    launcher = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    return python("-m", "torch.distributed.run", *launcher, *arguments)

"""What a capture could get wrong without a word is right, or refused."""

import random
from functools import partial
from typing import Any

import baton
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    WIDTH,
    Block,
    Net,
    assert_as_eager,
    class_loss,
    net,
    pipeline,
    points,
    split,
    trains_as_eager,
)
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return -gradient


class ReversedWithSetup(Reversed):
    @staticmethod
    def forward(x: Tensor) -> Tensor:  # type: ignore[override]
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass


class ReversedWithoutNames(Reversed):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return arguments[1].clone()


def hooked(x: Tensor) -> Tensor:
    x.register_hook(lambda gradient: 3 * gradient)
    return x.tanh()


def branching(x: Tensor) -> Tensor:
    return x.clamp(-0.2, 0.2) if x.abs().max() > 0.2 else x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (Reversed.apply, "autograd function Reversed"),
        (partial(ReversedWithSetup.apply), "autograd function ReversedWithSetup"),
        (partial(ReversedWithoutNames.apply), "autograd function ReversedWithoutNames"),
        (hooked, "gradient hook"),
        (branching, "branches on a tensor's value"),
        (lambda x: x.reshape(int(x.shape[0]), -1), "number of rows"),
        (lambda x: torch.cond(x.abs().max() > 1e3, torch.sin, torch.cos, (x,)), "Cond"),
    ],
)
def test_a_module_that_cannot_be_captured_stays_in_python(function: Any, reason: str) -> None:
    assert reason in trains_as_eager(net(function)).python_modules["blocks.1"]


class Counting(Block):
    calls = 0

    def forward(self, x: Tensor) -> Tensor:
        Counting.calls += 1
        return super().forward(x) * Counting.calls


class WarmsUp(Block):
    """Its first results are all the same."""

    calls = 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return super().forward(x) * (1 if self.calls < 1000 else 2)


class Gated(Block):
    def __init__(self) -> None:
        super().__init__()
        self.rng = np.random.default_rng(0)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * float(self.rng.random() < 0.999)


def with_batch_norm(*middle: Any) -> Net:
    torch.manual_seed(0)
    return Net(Block(), nn.BatchNorm1d(WIDTH), *map(Block, middle), Block())


def shuffled(x: Tensor) -> Tensor:
    return x + x[torch.randperm(len(x))]


def with_parameter_hook() -> Net:
    model = net()
    model.head.weight.register_hook(lambda gradient: 2 * gradient)
    return model


def with_backward_hook() -> Net:
    model = net()
    model.head.register_full_backward_hook(lambda *_: None)
    return model


OWN = random.Random(0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: net(lambda x: x * (random.random() < 0.999)), "`blocks.1` draws from Python's"),
        (lambda: net(lambda x: x * (OWN.random() < 0.999)), "`blocks.1` draws from Python's"),
        (lambda: net(lambda x: x * np.random.rand()), "`blocks.1` draws from Python's or NumPy's"),
        (lambda: net(lambda x: x.softmax(0)), "when its batch is cut:"),
        (lambda: net(lambda x: x + x.roll(1, 0)), "when its batch is cut:"),
        (lambda: net(shuffled), "when its batch is cut:"),
        (
            lambda: net(lambda x: x[torch.rand(x.shape[0]).argsort()]),
            "`blocks.1` shuffles the rows",
        ),
        (lambda: with_batch_norm(lambda x: x.softmax(0)), "when its batch is cut:"),
        (lambda: with_batch_norm(lambda x: x + x.roll(1, 0)), "when its batch is cut:"),
        (lambda: net(lambda x: x * torch.compiler.is_exporting()), "differs from the eager one"),
        (lambda: Net(Counting()), "two passes over one batch give different results"),
        (lambda: Net(WarmsUp()), "`blocks.0` changes its `calls` in every pass"),
        (lambda: Net(Gated()), "`blocks.0` changes its `rng` in every pass"),
        (
            lambda: net(lambda x: checkpoint(hooked, x, use_reentrant=False)),
            "`blocks.1` stays in Python .* cannot use activation checkpointing",
        ),
        (with_parameter_hook, "`head.weight` has a gradient hook"),
        (with_backward_hook, "`head` has a backward hook"),
        (lambda: net().double(), "`stem.weight` is a Tensor of torch.float64"),
        (lambda: net().requires_grad_(False), "no parameter that has `requires_grad`"),
    ],
)
@pytest.mark.parametrize("rows", [1, 6])
def test_what_baton_cannot_follow_is_refused(build: Any, message: str, rows: int) -> None:
    with pytest.raises(baton.CaptureError, match=message):
        pipeline(build(), points(rows), class_loss)


def test_what_cannot_stay_in_python_is_refused_with_the_fix() -> None:
    with pytest.raises(baton.CaptureError, match="the loss function .* `nn.Module` of its own"):
        pipeline(net(), points(6), lambda model, batch: Reversed.apply(class_loss(model, batch)))
    model = net()
    with pytest.raises(baton.CaptureError, match="not reached through its `model` argument"):
        pipeline(
            model, points(6), lambda own, batch: class_loss(own, batch) + model.head.bias.sum()
        )
    with pytest.raises(baton.CaptureError, match="one number"):
        pipeline(model, points(6), lambda model, batch: model(batch["x"]))


def written_through_a_view(x: Tensor) -> Tensor:
    filled = x.new_zeros(x.shape)
    filled[:, 1:] = x[:, :-1]
    filled[:, 0] += 1
    return filled


def partly_without_gradient(x: Tensor) -> Tensor:
    with torch.no_grad():
        scale = x.abs() + 1
    return x * scale


def rotated(x: Tensor) -> Tensor:
    return torch.view_as_real(torch.fft.fft(x).square()).sum(-1)


class ChangesItsInput(Block):
    def forward(self, x: Tensor) -> Tensor:
        x[:, :2] *= 2
        return self.linear(x.relu_())


def test_changes_in_place_no_grad_and_a_module_called_twice_are_captured() -> None:
    torch.manual_seed(0)
    twice = Block()
    blocks = [Block(written_through_a_view), ChangesItsInput(), Block(partly_without_gradient)]
    model = Net(twice, Block(rotated), *blocks[1:], blocks[0], nn.Identity(), twice)
    plan = trains_as_eager(model, pipelined_layers={"blocks": [0, 1, 0, 1, 0, 1, 1]})
    assert plan.python_modules == {}


def test_a_squeeze_keeps_a_single_row() -> None:
    plan = trains_as_eager(net(lambda x: x[:, :, None].squeeze().squeeze(0).softmax(1)))
    assert (plan.loss, plan.python_modules) == ("summed", {})


class Checkpointed(nn.Module):
    def __init__(self, is_reentrant: bool) -> None:
        super().__init__()
        self.is_reentrant = is_reentrant
        self.inner = nn.Sequential(Block(), nn.Dropout(), nn.BatchNorm1d(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.inner, x, use_reentrant=self.is_reentrant)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_models_own_checkpointing_changes_nothing(is_reentrant: bool) -> None:
    block = Checkpointed(is_reentrant)
    model = Net(block)
    pipe = pipeline(model, points(8), class_loss, micro_batches=2)
    model.blocks[0] = block.inner
    plain = pipeline(model, points(8), class_loss, micro_batches=2)
    assert pipe.step(points(8)) == plain.step(points(8))
    assert all(map(torch.equal, pipe.state_dict().values(), plain.state_dict().values()))


def test_an_operator_that_is_defined_again_is_found_again() -> None:
    def defined() -> torch.library.Library:
        library = torch.library.Library("baton_tests", "FRAGMENT")
        library.define("bent(Tensor x) -> Tensor")
        library.impl("bent", torch.sin, "CompositeImplicitAutograd")
        return library

    library, model = defined(), net(lambda x: torch.ops.baton_tests.bent(x))
    pipe = pipeline(model, points(8), class_loss)
    library._destroy()
    with pytest.raises(RuntimeError, match="baton_tests::bent is not defined"):
        pipe.step(points(8))
    library = defined()
    assert_as_eager(pipe, model, [points(8)], class_loss(model, points(8)))


def logits(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return model(batch["x"])


def masked_mean(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    mask = (batch["x"][:, :3] > 0).float()
    return (logits(model, batch).square() * mask).sum() / mask.sum()


def mixed(model: Net, batch: dict[str, Tensor]) -> Tensor:
    scores = logits(model, batch)
    loss = 0.5 * F.cross_entropy(scores, batch["y"], ignore_index=0)
    loss += F.mse_loss(scores, batch["x"][:, :3]) - scores.sum() / 100
    return loss + model.head.weight.square().sum()


def contrastive(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    scores = logits(model, batch) @ logits(model, {"x": batch["x"].flip(1)}).T
    return F.cross_entropy(scores, torch.arange(len(scores))) + class_loss(model, batch)


def two_views(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    first, second = logits(model, {"x": torch.cat([batch["x"], -batch["x"]])}).chunk(2)
    return (first @ second.T).log_softmax(1).diagonal().mean()


WEIGHTS = torch.tensor([1.0, 5.0, 0.2])
LOSSES: dict[str, tuple[Any, str]] = {
    "class weights": (lambda m, b: F.cross_entropy(logits(m, b), b["y"], WEIGHTS), "summed"),
    "smoothing": (
        lambda m, b: F.cross_entropy(logits(m, b), b["y"], label_smoothing=0.1),
        "summed",
    ),
    "soft targets": (
        lambda m, b: F.cross_entropy(logits(m, b), b["x"][:, :3].softmax(1)),
        "summed",
    ),
    "over rows": (lambda m, b: logits(m, b).exp().sum() / len(b["x"]), "summed"),
    "selected": (lambda m, b: logits(m, b)[b["y"] > 0].exp().mean(), "whole_batch"),
    "masked mean": (masked_mean, "summed"),
    "mixed": (mixed, "summed"),
    "root": (lambda m, b: logits(m, b).square().mean().sqrt(), "whole_batch"),
    "offset": (lambda m, b: class_loss(m, b) + 3, "whole_batch"),
    "centred": (
        lambda m, b: (logits(m, b)[:, 0].exp() * (b["y"] + b["x"].mean())).mean(),
        "whole_batch",
    ),
    "contrastive": (contrastive, "whole_batch"),
    "two views": (two_views, "whole_batch"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_is_the_whole_batchs(name: str) -> None:
    loss, kind = LOSSES[name]
    assert trains_as_eager(net(), loss).loss == kind


def each_row(scores: Tensor, batch: dict[str, Tensor]) -> Tensor:
    return F.cross_entropy(scores, batch["y"], reduction="none")


@pytest.mark.parametrize(
    "total",
    [
        lambda scores, b: (
            each_row(scores, b) * b["x"][:, 0].exp() / b["x"][:, 0].exp().sum()
        ).sum(),
        lambda scores, b: (each_row(scores, b) / len(b["y"])).sum(),
    ],
)
def test_a_sum_of_shares_is_the_whole_batchs_under_batch_norm(total: Any) -> None:
    model, batch = with_batch_norm(), points(9, seed=1)
    pipe = pipeline(model, points(6), lambda m, b: total(logits(m, b), b), micro_batches=2)
    parts = split(batch, [5, 4])
    scores = torch.cat([logits(model, part) for part in parts])
    assert_as_eager(pipe, model, parts, total(scores, batch))


def test_a_mix_of_rows_is_refused_beside_a_statistic_of_each_micro_batch() -> None:
    def balanced(model: Net, batch: dict[str, Tensor]) -> Tensor:
        x, balances = model.stem(batch["x"]), []
        for block in model.blocks:
            x = block(x)
            balances.append(x.mean(0).square().sum())
        return F.cross_entropy(model.head(x), batch["y"]) + sum(balances)

    assert pipeline(net(), points(6), balanced).plan().loss == "micro_batch"
    with pytest.raises(baton.CaptureError, match="when its batch is cut:"):
        pipeline(net(lambda x: x.softmax(0)), points(6), balanced)


@pytest.mark.parametrize("file", ["/envs/torch/lib/model.py", "<cell>"])
def test_a_branch_on_a_size_is_noted_wherever_its_code_is(file: str) -> None:
    source = "lambda model, batch: loss(model, batch) * (2 if batch['x'].shape[0] == 9 else 1)"
    pipe = pipeline(net(), points(6), eval(compile(source, file, "eval"), {"loss": class_loss}))
    with pytest.raises(ValueError, match=r"holds only if Ne\(x.shape\[0\], 9\)"):
        pipe.step(points(9), micro_batches=1)


def test_a_micro_batch_without_targets_adds_nothing() -> None:
    model, batch = net(), points(6)
    batch["y"][:2] = -100
    pipe = pipeline(model, points(6), class_loss)
    assert_as_eager(pipe, model, split(batch, [2, 4]), class_loss(model, batch))


class Attends(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(5, WIDTH, padding_idx=0)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        x = self.embedding(ids).unsqueeze(1)
        return F.scaled_dot_product_attention(x + 1, x, x, mask.unsqueeze(1)).square().mean()


def test_open_causal_and_other_masks_are_told_apart_in_each_micro_batch() -> None:
    torch.manual_seed(0)
    model, everything = Attends(), torch.ones(4, 4, dtype=torch.bool)
    masks = torch.stack([everything, everything.tril(), everything.triu()])
    batch = {"ids": torch.randint(5, (3, 4)), "mask": masks}
    assert_as_eager(pipeline(model, batch), model, split(batch, [1, 1, 1]), model(**batch))


def test_a_shape_that_the_capture_does_not_cover_is_refused_and_nothing_is_lost() -> None:
    def loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        return class_loss(model, batch) * (1 if len(batch["x"]) < 10 else 2)

    pipe = pipeline(net(), points(6), loss)
    for batch, message in [
        (points(12), r"holds only if x.shape\[0\] < 10"),
        ({**points(4), "x": torch.zeros(4, 5)}, r"`x` has the shape \[4, 5\].* needs \[4, 4\]"),
        ({**points(4), "x": torch.zeros(4, 4).double()}, "`x` is torch.float64"),
        ({"x": torch.zeros(4, 4)}, r"the batch has \['x'\], and the example \['x', 'y'\]"),
        ({**points(4), "y": torch.zeros(3)}, "equally many rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            pipe.step(batch, micro_batches=1)
    assert pipe.step(points(4)).update == 1

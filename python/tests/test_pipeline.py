"""Optimizers, buffers, placement, inference and failures."""

import copy
import gc
import logging
from pathlib import Path
from typing import Any

import baton
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import (
    WIDTH,
    Block,
    Net,
    assert_same_bits,
    class_loss,
    net,
    pipeline,
    points,
    relative_error,
    split,
)
from torch import Tensor, nn


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("AdamW", {"betas": (0.8, 0.9), "eps": 1e-6}),
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_groups_a_schedule_and_clipping_follow_torch(name: str, arguments: Any) -> None:
    model = net()
    groups = [
        {"params": list(model.blocks.parameters()), "lr": 0.2, "weight_decay": 0.0},
        {"params": list(model.head.parameters())},
    ]
    arguments = {**arguments, "lr": 0.05, "weight_decay": 0.1}

    def factor(step: int) -> float:
        return 1 / (1 + step)

    own = getattr(baton, name)(groups, **arguments, lr_lambda=factor, max_grad_norm=0.2)
    pipe = pipeline(model, points(8), class_loss, optimizer=own)
    model.stem.requires_grad_(False)
    optimizer = getattr(torch.optim, name)(groups, **arguments)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for step in range(4):
        report = pipe.step(points(8, step))
        optimizer.zero_grad()
        class_loss(model, points(8, step)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        assert (report.grad_norm, report.lr) == pytest.approx(
            (norm.item(), 0.2 * factor(step)), 1e-4
        )
        optimizer.step()
        schedule.step()
    assert relative_error(pipe.state_dict(), model.state_dict()) < 1e-5


def test_lamb_moves_each_weight_by_the_rate_times_its_norm() -> None:
    model = net()
    optimizer = baton.LAMB(["*.weight"], lr=0.01, trust_ratio=(0, 100))
    pipe = pipeline(model, points(8), class_loss, optimizer=optimizer)
    pipe.step(points(8))
    for name, weight in pipe.state_dict().items():
        before = model.get_parameter(name).detach()
        moved = (weight - before).norm() / before.norm()
        assert moved.item() == pytest.approx(0.01 if name.endswith("weight") else 0, 1e-4)


def test_parameters_and_groups_may_be_mixed() -> None:
    model = net()
    optimizer = baton.SGD([model.stem.bias, {"params": "head.bias", "lr": 0.5}], lr=0.1)
    pipe = pipeline(model, points(8), class_loss, optimizer=optimizer)
    pipe.step(points(8))
    for name, rate in [("stem.bias", 0.1), ("head.bias", 0.5)]:
        expected = model.get_parameter(name) - rate * pipe.gradients()[name]
        torch.testing.assert_close(pipe.state_dict()[name], expected)


class Smoothed(Block):
    """Its result depends on a buffer that each pass changes."""

    level: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("level", torch.ones(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        self.level.mul_(0.9).add_(0.01)
        return super().forward(x) * self.level.clone()


def stateful() -> Net:
    torch.manual_seed(0)
    return Net(Block(), nn.BatchNorm1d(WIDTH), Smoothed(), Block())


@pytest.mark.parametrize("recompute", ["never", "always"])
def test_buffers_follow_eager_accumulation_and_survive_a_skipped_step(recompute: str) -> None:
    model, batch = stateful(), points(12)
    optimizer = baton.SGD(lr=0.1)
    pipe = pipeline(
        model, batch, class_loss, micro_batches=3, recompute=recompute, optimizer=optimizer
    )
    assert pipe.step({**batch, "x": batch["x"] * torch.nan}).skipped
    assert_same_bits(pipe.state_dict(), model.state_dict())
    pipe.step(batch)
    for part in split(batch, [4, 4, 4]):
        (class_loss(model, part) / 3).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert relative_error(pipe.state_dict(), model.state_dict()) < 1e-6
    assert pipe.state_dict()["blocks.1.num_batches_tracked"].dtype == torch.int64


class Tallies(Block):
    count: Tensor
    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(2**60 + 1))
        self.register_buffer("total", torch.ones(2, 3, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        self.count.add_(1)
        self.total[1].add_(2**-40)
        return super().forward(x)


def test_buffers_keep_digits_that_f32_lacks(tmp_path: Path) -> None:
    pipe = pipeline(Net(Tallies()), points(8), class_loss)
    pipe.step(points(8), 4)
    pipe.save_pretrained(tmp_path)
    for state in (pipe.state_dict(), load_file(tmp_path / "model.safetensors")):
        assert state["blocks.0.count"].item() == 2**60 + 5
        assert state["blocks.0.total"].tolist() == [[1] * 3, [1 + 2**-38] * 3]


class Projects(Block):
    table: Tensor

    def __init__(self, seed: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(seed)
        self.register_buffer("table", torch.randn(WIDTH, WIDTH, generator=generator))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x @ self.table)


def test_a_checkpoint_is_refused_if_a_buffer_that_it_lacks_is_another(tmp_path: Path) -> None:
    pipe, same, other = (pipeline(Net(Projects(it)), points(8), class_loss) for it in (0, 0, 1))
    pipe.fit([points(8)], out=tmp_path / "run")
    pipe.save_checkpoint(tmp_path / "one")
    message = "other values in the buffer `blocks.0.table`"
    for folder in ("one", "run"):
        with pytest.raises(ValueError, match=message):
            other.load_checkpoint(tmp_path / folder)
    with pytest.raises(ValueError, match=message):
        other.fit([points(8)], 2, tmp_path / "run", resume=True)
    same.load_checkpoint(tmp_path / "one")
    assert same.step(points(8)) == pipe.step(points(8))


def test_replicas_take_the_first_ones_buffers_and_resume_exactly(tmp_path: Path) -> None:
    model, batch = stateful(), points(16)
    options = {"micro_batches": 4, "replicas": 2}
    pipe, resumed = (pipeline(model, batch, class_loss, **options) for _ in range(2))
    pipe.step(batch)
    for part in split(batch, [4] * 4)[::2]:
        class_loss(model, part)
    buffers, state = dict(model.named_buffers()), pipe.state_dict()
    assert relative_error({name: state[name] for name in buffers}, buffers) < 1e-6
    pipe.save_checkpoint(tmp_path / "one")
    resumed.load_checkpoint(tmp_path / "one")
    assert pipe.step(batch) == resumed.step(batch)
    assert_same_bits(pipe.state_dict(), resumed.state_dict())


def test_every_random_operator_draws_from_the_seed_alone() -> None:
    def noisy(x: Tensor) -> Tensor:
        rows = x.view(-1, 1, 2, 4)
        attended = F.scaled_dot_product_attention(rows, rows, rows, dropout_p=0.3).flatten(1)
        return attended * torch.bernoulli(x.detach().sigmoid()) + torch.randn_like(x)

    def losses(**options: Any) -> list[float]:
        pipe = pipeline(
            net(noisy, noisy), points(8), class_loss, optimizer=baton.SGD(lr=0), **options
        )
        return [pipe.step(points(8)).loss for _ in range(2)]

    first, second = losses(devices=["cpu"])
    assert first != second
    assert losses(recompute="always") == [first, second] != losses(seed=1)


def test_frozen_products_are_stored_in_bf16_and_train_as_under_autocast(tmp_path: Path) -> None:
    model = net()
    model.blocks.requires_grad_(False)
    plain, half = (pipeline(model, points(8), class_loss, precision=it) for it in ("f32", "bf16"))
    sizes = [
        sum(it["parameter_bytes"] for it in p.plan().figures["devices"]) for p in (plain, half)
    ]
    frozen, trained = 2 * (WIDTH + 1) * WIDTH, 5 * WIDTH + 3 * (WIDTH + 1)
    assert sizes == [4 * (frozen + trained), 2 * frozen + 6 * trained]
    half.save_pretrained(tmp_path)
    assert_same_bits(half.state_dict(), model.state_dict())
    assert_same_bits(load_file(tmp_path / "model.safetensors"), model.state_dict())
    with torch.autocast("cpu", torch.bfloat16):
        loss = class_loss(model, points(8))
    assert half.step(points(8), 1).loss == pytest.approx(loss.item(), 1e-6)


def test_f16_scales_the_loss_and_reports_plain_gradients() -> None:
    model = net()
    pipe = pipeline(model, points(8), class_loss, precision="f16", optimizer=baton.SGD(lr=0))
    assert not [pipe.step(points(8)) for _ in range(8)][-1].skipped
    class_loss(model, points(8)).backward()
    expected = {name: it.grad for name, it in model.named_parameters() if it.grad is not None}
    assert relative_error(pipe.gradients(), expected) < 5e-3


def test_infer_and_evaluate_use_the_trained_weights_in_evaluation_mode() -> None:
    torch.manual_seed(0)
    model = Net(Block(), nn.BatchNorm1d(WIDTH), nn.Dropout(), Block())
    before = copy.deepcopy(model.state_dict())
    pipe = pipeline(model, points(8), class_loss, micro_batches=2)
    pipe.step(points(8))
    assert_same_bits(model.state_dict(), before)
    model.load_state_dict(pipe.state_dict())
    model.eval()

    inputs = [{"x": points(rows, rows)["x"]} for rows in range(1, 6)]
    for batch, output in zip(inputs, pipe.infer(iter(inputs), batches_per_step=2), strict=True):
        torch.testing.assert_close(output, model(**batch))
    whole = points(9)
    whole["y"][:3] = -100
    loss = pipe.evaluate(split(whole, [4, 5]))
    assert loss == pytest.approx(class_loss(model, whole).item(), 1e-6)
    assert pipe.step(points(8)).update == 2


def test_a_loss_that_mixes_rows_is_scored_on_all_micro_batches() -> None:
    def loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        scores = model(batch["x"]).mean(1)
        return F.cross_entropy(scores @ scores.T, torch.arange(len(scores)))

    model, batch = net(), {"x": torch.randn(7, 3, 4)}
    pipe, parts = pipeline(model, batch, loss), split(batch, [3, 4])
    assert pipe.evaluate([parts]) == pytest.approx(loss(model, batch).item(), 1e-6)  # type: ignore[list-item]
    with pytest.raises(ValueError, match="Pad them to one shape"):
        pipe.evaluate([[parts[0], {"x": torch.randn(2, 2, 4)}]])  # type: ignore[list-item]


def test_dropout_that_stays_on_in_evaluation_draws_anew_for_each_batch() -> None:
    pipe = pipeline(net(lambda x: F.dropout(x, training=True)), points(8), class_loss)
    inputs = [{"x": points(8)["x"]}] * 2
    outputs = [*pipe.infer(inputs, batches_per_step=1), *pipe.infer(inputs)]
    assert len({output.sum().item() for output in outputs}) == 4
    once = pipe.evaluate([points(8)])
    assert pipe.evaluate([points(8)]) == once != pytest.approx(pipe.evaluate([points(8)] * 2))


def test_infer_gives_back_what_is_no_tensor() -> None:
    def output(model: nn.Module, batch: dict[str, Tensor]) -> Any:
        return model(batch["x"]), {"rows": len(batch["x"]), "name": "scores", "scale": 0.5}

    pipe = pipeline(net(), points(8), class_loss)
    facts = [it for _, it in pipe.infer([points(3), points(1)], output=output)]
    assert facts == [{"rows": rows, "name": "scores", "scale": 0.5} for rows in (3, 1)]
    with pytest.raises(baton.CaptureError, match="`output` returns a range"):
        next(pipe.infer([points(3)], output=lambda model, batch: (model(batch["x"]), range(2))))


def test_layers_that_are_not_named_follow_their_neighbours_and_tune_changes_no_bit() -> None:
    pipes = [
        pipeline(net(torch.relu), points(8), class_loss, pipelined_layers={"blocks": [1, 1, 0]})
        for _ in range(2)
    ]
    assert pipes[0].plan().pipelined_layers == {"stem": [1], "blocks": [1, 1, 0], "head": [0]}
    for step in range(2):
        assert pipes[0].step(points(8, step)) == pipes[1].step(points(8, step))
        tuned = pipes[1].tune()
    assert_same_bits(pipes[0].state_dict(), pipes[1].state_dict())
    again = baton.plan(
        net(torch.relu), points(8), class_loss, pipelined_layers=tuned.pipelined_layers, devices=2
    )
    assert again.pipelined_layers == tuned.pipelined_layers


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"pipelined_layers": {"block": 0}}, ValueError, "Did you mean `blocks`"),
        ({"pipelined_layers": {"blocks": [0]}}, ValueError, "has 2 layers, .* places 1"),
        ({"pipelined_layers": {"stem": 0}}, ValueError, "no device for `blocks`"),
        ({"pipelined_layers": {"blocks": [0, -1]}}, ValueError, "a device number from 0"),
        ({"schedule": "fast"}, ValueError, "schedule.*gpipe"),
        ({"device_memory": "1KiB"}, ValueError, "KiB"),
        ({"devices": 0}, ValueError, "`devices` is a whole number from 1"),
        ({"replicas": 3}, ValueError, "3 replicas"),
        ({"micro_batches": 0}, ValueError, "`micro_batches` is a whole number"),
        ({"precision": "half"}, ValueError, "`precision` is one of"),
        ({"blocks": ["nowhere"]}, ValueError, "no 'nowhere'"),
        ({"varying": {"x": [2]}}, ValueError, "`varying` has 'x'"),
        ({"optimizer": baton.AdamW(["nothing.*"])}, ValueError, "no parameter's name matches"),
        ({"optimizer": "adam"}, TypeError, "`baton.AdamW`"),
        ({"shedule": "gpipe"}, TypeError, "no argument `shedule`"),
        ({"weights": "somewhere"}, ValueError, "for a model on the meta device"),
    ],
)
def test_a_bad_argument_is_named(options: Any, error: type[Exception], message: str) -> None:
    with pytest.raises(error, match=message):
        pipeline(net(), points(8), class_loss, **options)


def test_a_failure_on_a_device_names_its_layer_and_training_goes_on() -> None:
    pipe, unbroken = (pipeline(net(), points(8), class_loss) for _ in range(2))
    assert pipe.step(points(8)) == unbroken.step(points(8))
    with pytest.raises(RuntimeError, match=r"head\[0\] .*Target 7 is out of bounds"):
        pipe.step({**points(8), "y": torch.full((8,), 7)})
    assert pipe.step(points(8)) == unbroken.step(points(8))
    pipe.close()
    with pytest.raises(ValueError, match="closed"):
        pipe.step(points(8))


def test_ctrl_c_in_a_call_back_into_python_is_raised(
    monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture, tmp_path: Path
) -> None:
    def interrupt(*_: object) -> None:
        raise KeyboardInterrupt

    pipe = pipeline(net(), points(8), class_loss)
    caplog.set_level(logging.INFO, "baton")
    monkeypatch.setattr(logging.getLogger("baton"), "log", interrupt)
    with pytest.raises(KeyboardInterrupt):
        pipe.fit([points(8)], out=tmp_path)
    monkeypatch.undo()
    monkeypatch.setattr("baton._weights.FirstWeights.read", interrupt)
    with pytest.raises(KeyboardInterrupt):
        pipeline(net(), points(8), class_loss)


def test_a_larger_batch_than_the_example_keeps_to_the_predicted_memory() -> None:
    pipe = pipeline(net(), points(8), class_loss, micro_batches=2)
    pipe.step(points(800))
    assert all(400 * WIDTH * 4 < peak <= predicted for peak, predicted in pipe.peak_memory())


def test_dropping_a_pipeline_ends_its_threads() -> None:
    def devices() -> int:
        gc.collect()
        return sum("device-" in it.read_text() for it in Path("/proc/self/task").glob("*/comm"))

    before = devices()
    pipe = pipeline(net(), points(8), class_loss)
    assert devices() == before + 2
    del pipe
    assert devices() == before

"""Real architectures train unchanged, as in eager PyTorch, and alike under every split."""

from pathlib import Path
from typing import Any

import baton
import pytest
import torch
from more_zoo import MORE
from support import assert_as_eager, assert_same_bits, pipeline, relative_error, split, torchrun
from zoo import IGNORED, ZOO

ALL = ZOO | MORE
IN_PYTHON = {"videomae_pretraining", "lstm", "mamba"}


def models(*quick: str, among: Any = ALL) -> list[Any]:
    return [it if it in quick else pytest.param(it, marks=pytest.mark.full) for it in among]


@pytest.mark.parametrize("name", models("gpt2", "t5", "clip", "torchvision_resnet", "lstm"))
def test_uneven_micro_batches_of_new_shapes_give_the_eager_loss_and_gradients(name: str) -> None:
    specimen = ALL[name]
    model = specimen.build(dropout=False)
    pipe = pipeline(model, specimen.make_batch(4, 7), specimen.loss, micro_batches=2)
    batch = specimen.make_batch(8, 11)
    has_batch_norm = specimen.couples_rows == "batch norm"
    parts = split(batch, [5, 3] if has_batch_norm else [1, 4, 3])
    if has_batch_norm or name == "mixtral_balanced":
        labels = [it["labels"] if has_batch_norm else it["labels"][:, 1:] for it in parts]
        counts = torch.stack([(it != IGNORED).sum() for it in labels])
        losses = torch.stack([specimen.loss(model, part) for part in parts])
        loss = (losses * counts).sum() / counts.sum()
    else:
        loss = specimen.loss(model, batch)
    assert_as_eager(pipe, model, parts, loss)

    plan = pipe.plan()
    joins = "whole_batch" if specimen.couples_rows == "loss" else "summed"
    assert plan.loss == ("micro_batch" if name == "mixtral_balanced" else joins)
    assert bool(plan.python_modules) == (name in IN_PYTHON)
    assert set(specimen.blocks) <= plan.pipelined_layers.keys()
    if has_batch_norm:
        buffers, state = dict(model.named_buffers()), pipe.state_dict()
        assert relative_error({name: state[name] for name in buffers}, buffers) < 1e-6


@pytest.mark.full
def test_a_balancing_loss_can_be_the_whole_batchs() -> None:
    specimen = ZOO["mixtral_balanced"]
    model, batch = specimen.build(dropout=False), specimen.make_batch(7, 11)
    pipe = pipeline(model, specimen.make_batch(3, 7), specimen.loss, whole_batch_loss=True)
    assert_as_eager(pipe, model, split(batch, [1, 4, 2]), specimen.loss(model, batch))
    assert len(pipe.plan().pipelined_layers["model.layers"]) == 4


def trained(name: str, steps: range, start: Path | None = None, **options: Any) -> baton.Pipeline:
    """Returns a pipeline after these steps, with dropout."""
    specimen = ALL[name]
    model = specimen.build()
    pipe = pipeline(model, specimen.make_batch(8, 9), specimen.loss, micro_batches=4, **options)
    if start:
        pipe.load_checkpoint(start)
    for step in steps:
        torch.manual_seed(step)
        assert not pipe.step(specimen.make_batch(8, 9 - step)).skipped
    return pipe


@pytest.mark.parametrize("name", models("bert", among=ZOO))
def test_every_split_and_a_resume_give_the_same_bits(name: str, tmp_path: Path) -> None:
    plain = trained(name, range(2), devices=["cpu"], schedule="gpipe")
    groups = plain.plan().pipelined_layers
    plain.save_checkpoint(tmp_path / "two")
    torch.manual_seed(2)
    plain.step(ALL[name].make_batch(8, 7))

    layers = iter(range(1000))
    in_turn = {group: [next(layers) % 3 for _ in members] for group, members in groups.items()}
    spread = trained(name, range(3), pipelined_layers=in_turn, recompute="always")
    assert_same_bits(spread.state_dict(), plain.state_dict())
    assert all(0 < peak <= predicted for peak, predicted in spread.peak_memory())
    resumed = trained(name, range(2, 3), tmp_path / "two", schedule="zero-bubble")
    assert_same_bits(resumed.state_dict(), plain.state_dict())


@pytest.mark.full
def test_a_budget_and_two_processes_give_the_same_bits(tmp_path: Path) -> None:
    torchrun(2, __file__, tmp_path)
    for name in ZOO:
        plain = trained(name, range(2), devices=["cpu"], schedule="gpipe")
        assert_same_bits(torch.load(tmp_path / name), plain.state_dict())
        (device,) = plain.plan().figures["devices"]
        memory = device["parameter_bytes"] + device["optimizer_bytes"]
        memory += int(0.85 * device["predicted_bytes"])
        tight = trained(name, range(2), devices=["cpu"], schedule="gpipe", device_memory=memory)
        assert tight.plan().figures["recomputed_share"] > 0
        assert_same_bits(tight.state_dict(), plain.state_dict())


if __name__ == "__main__":
    import sys

    for each in ZOO:
        if state := trained(each, range(2), devices=["cpu"]).state_dict():
            torch.save(state, Path(sys.argv[1], each))

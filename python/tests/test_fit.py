"""`fit` is the trainer's loop on a PyTorch loader."""

import json
import logging
import os
import random
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import baton
import pytest
import torch
from support import (
    assert_same_bits,
    class_loss,
    net,
    pipeline,
    points,
    python,
    torchrun,
)
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader


class Augmented(Dataset[Any]):
    def __init__(self, rows: int) -> None:
        self.points = points(rows)

    def __len__(self) -> int:
        return len(self.points["y"])

    def __getitem__(self, index: int) -> Any:
        x = self.points["x"][index] + torch.randn(4) * random.random()
        return {"x": x, "y": self.points["y"][index]}


class Stream(IterableDataset[Any]):
    """Its order goes on from epoch to epoch, and it rewinds only when it is read to its end."""

    def __init__(self, seed: int) -> None:
        self.samples, self.order, self.position = Augmented(24), random.Random(seed), 0

    def __len__(self) -> int:
        return len(self.samples)

    def __iter__(self) -> Iterator[Any]:
        while self.position < len(self):
            self.position += 1
            yield self.samples[self.order.randrange(len(self))]
        self.position = 0

    def state_dict(self) -> dict[str, Any]:
        return {"order": self.order.getstate(), "position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.order.setstate(state["order"])
        self.position = state["position"]


def fresh(**options: Any) -> baton.Pipeline:
    optimizer = baton.AdamW(lr=0.01, lr_lambda=lambda step: 0.9**step)
    model = net(torch.nn.Dropout())
    return pipeline(model, points(8), class_loss, optimizer=optimizer, micro_batches=2, **options)


def test_fit_takes_the_steps_of_a_loop_and_leaves_a_run_folder(tmp_path: Path) -> None:
    batches, held_out = [points(8, seed) for seed in range(3)], [points(5, 9)]
    by_hand, pipe, reports = fresh(), fresh(), list[baton.Report]()
    expected = [by_hand.step(batch) for batch in batches * 2]
    run = pipe.fit(batches, 2, tmp_path, validation=held_out, callbacks=[reports.append])
    assert reports == expected
    assert (run.updates, run.loss) == (6, expected[-1].loss)
    assert run.validation_loss == pytest.approx(by_hand.evaluate(held_out), 1e-12)
    assert pipe.step(batches[0]) == by_hand.step(batches[0])
    assert_same_bits(pipe.state_dict(), by_hand.state_dict())

    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["loss"] for line in lines if "loss" in line] == [it.loss for it in expected]
    assert list(tmp_path.rglob("events.out.tfevents.*"))
    with pytest.raises(ValueError, match="resume"):
        pipe.fit(batches, 2, tmp_path)
    assert pipe.step(batches[1]) == by_hand.step(batches[1])
    assert_same_bits(pipe.state_dict(), by_hand.state_dict())


def test_the_command_draws_the_run(tmp_path: Path) -> None:
    fresh().fit([points(8)], 2, tmp_path, validation=[points(4)])
    subprocess.run([Path(baton.__file__).with_name("baton"), "report", tmp_path], check=True)
    page = (tmp_path / "report.html").read_text()
    assert "blocks[1]" in page and "validation" in page.lower()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_stream_resumes_exactly(
    workers: int, tmp_path: Path, caplog: pytest.LogCaptureFixture
) -> None:
    def loader(seed: int) -> Any:
        return StatefulDataLoader(Stream(seed), batch_size=8, num_workers=workers)

    unbroken, resumed = fresh(), fresh()
    unbroken.fit(loader(0), 3, tmp_path / "unbroken")
    # The stops are in the first epoch, in the second, and between two.
    for seed, updates in enumerate([1, 4, 6, None]):
        run = resumed.fit(loader(seed), 3, tmp_path / "run", resume=True, max_updates=updates)
    assert run.updates == 9 and "exact" not in caplog.text
    assert_same_bits(resumed.state_dict(), unbroken.state_dict())


@pytest.mark.parametrize(("kind", "workers"), [(DataLoader, 0), (StatefulDataLoader, 1)])
def test_ctrl_c_leaves_a_checkpoint_from_which_a_resume_is_exact(
    kind: Any, workers: int, tmp_path: Path
) -> None:
    def loader() -> Any:
        return kind(Augmented(60), batch_size=8, shuffle=True, num_workers=workers)

    def interrupt(report: baton.Report) -> None:
        if report.update == 10:
            os.kill(os.getpid(), signal.SIGINT)

    unbroken, stopped, resumed = fresh(), fresh(), fresh(devices=["cpu"])
    unbroken.fit(loader(), 2, tmp_path / "unbroken")
    reports, batches, state = list[baton.Report](), loader(), torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        stopped.fit(batches, 2, tmp_path / "run", callbacks=[interrupt])
    assert torch.equal(torch.get_rng_state(), state)
    resumed.fit(loader(), 2, tmp_path / "run", resume=True, callbacks=[reports.append])
    assert 10 < reports[0].update < reports[-1].update == 16
    assert_same_bits(resumed.state_dict(), unbroken.state_dict())


def test_an_exception_in_a_callback_is_raised_and_the_steps_are_kept(tmp_path: Path) -> None:
    pipe = fresh()
    with pytest.raises(ZeroDivisionError):
        pipe.fit([points(8)] * 9, out=tmp_path, callbacks=[lambda it: 1 / (it.update - 2)])
    assert 2 < pipe.step(points(8)).update < 9


def test_a_loader_that_may_not_repeat_is_named(
    tmp_path: Path, caplog: pytest.LogCaptureFixture
) -> None:
    loader = DataLoader(Augmented(8), batch_size=8, num_workers=1, persistent_workers=True)
    with caplog.at_level(logging.WARNING, "baton"):
        fresh().fit(loader, out=tmp_path)
    assert "may not be exact, since persistent workers" in caplog.text


def test_live_logging_reaches_the_official_client_offline(tmp_path: Path) -> None:
    quiet = {"WANDB_ERROR_REPORTING": "false", "WANDB_CONFIG_DIR": str(tmp_path)}
    folders = dict.fromkeys(["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], str(tmp_path))
    python(__file__, "wandb", tmp_path / "run", WANDB_MODE="offline", **quiet, **folders)
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert b"a-project" in file.read_bytes()
    assert b"train/samples_per_second" in file.read_bytes()
    assert repr(last["metrics"]["validation"]["loss"]).encode() in file.read_bytes()


def test_live_logging_leaves_the_axes_of_the_programs_own_run(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    wandb = Mock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    run = fresh().fit([points(8)], out=tmp_path, wandb="live")
    (figures,) = wandb.run.log.call_args.args
    assert (figures.pop("update"), figures["train/loss"]) == (1, run.loss)
    assert {call.args[0] for call in wandb.run.define_metric.call_args_list} == figures.keys()


def test_two_processes_give_the_bits_of_one(tmp_path: Path) -> None:
    assert torchrun(2, __file__, "ranks", tmp_path / "run").count("refused") == 2
    pipe = fresh()
    pipe.fit(DataLoader(Augmented(20), batch_size=8, shuffle=True), 2, tmp_path / "alone")
    pipe.step(points(8))
    assert_same_bits(torch.load(tmp_path / "run.pt"), pipe.state_dict())


def main(case: str, out: str) -> None:
    if case == "wandb":
        options: Any = {"wandb": "live", "project_name": "a-project"}
        fresh().fit([points(8)], 2, out, validation=[points(4)], **options)
        return
    rank, model = int(os.environ["RANK"]), net()
    torch.nn.init.constant_(model.head.bias, rank)
    with pytest.raises(ValueError, match="the ranks have different values for `head.bias`"):
        pipeline(model, points(8), class_loss, devices=["cpu"])
    pipe = fresh(devices=["cpu"])
    with pytest.raises(ValueError, match="the ranks were given different batches"):
        fresh(devices=["cpu"]).fit([points(8), points(8, rank)], out=f"{out}-unlike")
    pipe.fit(DataLoader(Augmented(20), batch_size=8, shuffle=True), 2, out)
    with pytest.raises(ValueError, match="resume"):
        pipe.fit([points(8)], out=out)
    with pytest.raises(ValueError, match="the ranks were given different batches"):
        pipe.step(points(8, rank))
    print("refused")
    pipe.step(points(8))
    if state := pipe.state_dict():
        torch.save(state, f"{out}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])

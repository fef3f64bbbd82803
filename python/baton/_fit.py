"""Runs the trainer's loop on a PyTorch loader."""

import json
import logging
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, TypedDict

from torch import Tensor

from . import _handover, _native
from ._batches import micro_batches_of
from ._devices import Devices
from ._guest import same_threads
from ._job import log
from ._loading import check_loader, epoch_of, why_inexact
from ._network import TRAIN
from ._reports import Report, Run

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


class TrainerOptions(TypedDict, total=False):
    """These are the keys of a config's `trainer` block."""

    save_period: int
    save_every_minutes: float
    save_every_updates: int
    keep_last: int
    sharded_checkpoints: bool
    validate_every_updates: int
    monitor: str
    early_stop: int
    init_val: bool
    wandb: bool | Literal["live"]
    project_name: str


class _Feed:
    """The trainer calls these methods. Each but `read` takes its arguments as JSON."""

    def __init__(self, devices: Devices, loaders: Sequence[Any], count: int) -> None:
        self.devices, self.count = devices, count
        self.loader, self.validation_loader = loaders
        self.seed = devices.job.options.get("seed", 0)
        self.callbacks: list[Callable[[Report], object]] = []
        self.log_live: Callable[[dict[str, Any]], object] = lambda figures: None
        # These are kept until the run has taken a step, and so will leave a checkpoint.
        self.weights: dict[str, Tensor] = {}

    def read(self, name: str) -> None:
        _handover.put([self.weights[name]])

    def epoch(self, arguments: str) -> Iterator[Any]:
        route = self.devices.job.network.routes[TRAIN]
        for batch in epoch_of(self.loader, self.seed, *json.loads(arguments)):
            prepared, weight = route.prepared(micro_batches_of(batch, self.count))
            yield route.put(prepared), weight

    def validation(self, _: str) -> Iterator[Any]:
        for batch in epoch_of(self.validation_loader, self.seed, 0):
            route, parts = self.devices.for_evaluation(batch, self.count)
            prepared, weight = route.prepared(parts)
            yield route.put(prepared), weight

    def updated(self, arguments: str) -> None:
        self.weights.clear()
        report = Report._of(arguments)
        figures = {f"train/{key}": getattr(report, key) for key in ("loss", "lr", "grad_norm")}
        self.log_live({"update": report.update, **figures})
        for callback in self.callbacks:
            callback(report)

    def validated(self, arguments: str) -> None:
        self.log_live(dict(zip(("update", "validation/loss"), json.loads(arguments), strict=True)))

    def work(self) -> list[Any]:
        """Returns each route with a batch to plan for: the first, or the example if that is larger."""
        job = self.devices.job
        first = micro_batches_of(next(epoch_of(self.loader, self.seed, 0)), self.count)
        sizes = [sum(it.numel() for it in parts[0].values()) for parts in (first, job.example)]
        largest = first if sizes[0] >= sizes[1] else [job.example[0]] * len(first)
        work = [(job.network.routes[TRAIN], largest)]
        if self.validation_loader is not None:
            batch = next(epoch_of(self.validation_loader, self.seed, 0), None)
            if batch is None:
                raise ValueError("the validation loader has no batch")
            work.append(self.devices.for_evaluation(batch, self.count))
        return work


def fit(
    devices: Devices,
    loaders: Sequence[Any],
    count: int,
    run: dict[str, Any],
    callbacks: Sequence[Callable[[Report], object]],
    trainer: TrainerOptions,
) -> Run:
    """The trainer builds a pipeline of its own. So the devices stop, and start again from its result."""
    job, length = devices.job, check_loader(loaders[0])
    for key in ("epochs", "max_updates"):
        if run[key] is not None and not (isinstance(run[key], int) and run[key] > 0):
            raise ValueError(f"`{key}` is a whole number from 1, not {run[key]!r}")
    if reason := why_inexact(loaders[0]):
        log.warning("a resume of this run may not be exact, since %s", reason)
    updates = min(length * run["epochs"], run["max_updates"] or length * run["epochs"])
    rates = [job.optimizer._rate(step) for step in range(updates)]
    is_live = trainer.get("wandb") == "live"
    block: dict[str, Any] = {**trainer}
    if is_live:
        block = {key: it for key, it in block.items() if key not in ("wandb", "project_name")}
    if loaders[1] is not None:
        block.setdefault("monitor", "min validation@loss")
    feed = _Feed(devices, loaders, count)
    feed.callbacks += callbacks
    with devices.running() as engine, ExitStack() as stack:
        more = {"name": Path(run["out"]).name or "run", "trainer": block}
        setting = job.setting(feed.work(), more=more)
        if is_live and engine.rank == 0:
            feed.log_live = stack.enter_context(_live_log(run["out"], trainer.get("project_name")))
        held = {name: devices.held_weight(name) for name in job.network.weights}
        feed.weights = {name: weight for name, weight in held.items() if weight is not None}
        del held
        stack.enter_context(_progress_on_screen(engine.rank))
        stack.enter_context(_stopping_on_signals(setting))
        engine.close()
        try:
            with same_threads():
                options = json.dumps({**run, "updates_per_epoch": length, "rates": rates})
                text, figures = setting.fit(options, feed)
        except BaseException:
            _start_again(devices, feed.weights, run["out"])
            raise
        ended = json.loads(figures)
        _start_again(devices, {}, ended["checkpoint"])
        log.info("%s", text)
    validation = (ended["metrics"] or {}).get("validation", {})
    return Run(ended["updates"], ended["loss"], validation.get("loss"), ended["checkpoint"])


def _start_again(devices: Devices, weights: dict[str, Tensor], checkpoint: str) -> None:
    try:
        devices.start(weights.__getitem__ if weights else None)
        if not weights:
            devices.engine.restore(checkpoint)
    except BaseException:
        devices.engine.close()
        raise


@contextmanager
def _stopping_on_signals(setting: _native.Setting) -> Iterator[None]:
    """A signal stops the run with a checkpoint, and is then raised again for its usual handler."""
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)
        setting.request_stop()

    is_main = threading.current_thread() is threading.main_thread()
    watched = [
        it for it in _STOPS if is_main and signal.getsignal(it) not in (signal.SIG_IGN, None)
    ]
    before = {number: signal.signal(number, stop) for number in watched}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])


@contextmanager
def _progress_on_screen(rank: int) -> Iterator[None]:
    """Shows the trainer's lines, unless the program has set up logging itself."""
    if rank > 0 or log.hasHandlers() or log.level != logging.NOTSET:
        yield
        return
    handler = logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)


@contextmanager
def _live_log(out: str, project: str | None) -> Iterator[Callable[[dict[str, Any]], object]]:
    """Logs to the program's own run of Weights & Biases, or else to a new one."""
    try:
        import wandb
    except ImportError:
        raise ImportError('`wandb="live"` needs the client. Run `pip install wandb`') from None
    with ExitStack() as stack:
        run = wandb.run or stack.enter_context(
            wandb.init(project=project or "baton", name=Path(out).name, group=Path(out).name)
        )
        run.define_metric("*", step_metric="update")
        yield run.log

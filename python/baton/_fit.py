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
from ._batches import Fields, elements_of, largest, micro_batches_of
from ._devices import Devices
from ._guest import same_threads
from ._job import log
from ._loading import Epochs, check_loader, epoch_of
from ._network import EVALUATE, TRAIN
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
        self.routes, self.seed = devices.job.network.routes, devices.job.options.get("seed", 0)
        self.epochs, self.validation_loader = Epochs(loaders[0], self.seed), loaders[1]
        self.callbacks: list[Callable[[Report], object]] = []
        self.log_live: Callable[[dict[str, Any]], object] = lambda figures: None
        # These are kept until the run has taken a step, and so will leave a checkpoint: the weights, and
        # the whole state of a pipeline that had taken steps.
        self.weights: dict[str, Tensor] = {}
        self.set_aside: Path | None = None

    def read(self, name: str) -> None:
        _handover.put([self.weights[name]])

    def epoch(self, arguments: str) -> Iterator[Any]:
        for parts in self.devices.agreed(self.epochs.read(*json.loads(arguments)), self._cut):
            prepared, weight = self.routes[TRAIN].prepared(parts)
            yield self.routes[TRAIN].put(prepared), weight

    def validation(self, _: str) -> Iterator[Any]:
        batches = epoch_of(self.validation_loader, self.seed, 0)
        for number, parts in enumerate(self.devices.agreed(batches, self._cut_for_evaluation)):
            prepared, weight = self.routes[EVALUATE].prepared(parts, number)
            yield self.routes[EVALUATE].put(prepared), weight

    def updated(self, arguments: str) -> None:
        self.drop_the_start()
        report = Report._of(arguments)
        for callback in self.callbacks:
            callback(report)

    def logged(self, arguments: str) -> None:
        self.log_live(json.loads(arguments))

    def drop_the_start(self) -> None:
        self.weights.clear()
        if self.set_aside:
            self.devices.discard(self.set_aside)
        self.set_aside = None

    def work(self) -> list[Any]:
        """Returns each route with a batch to plan for: the first, or the example if that is larger."""
        first = next(self.devices.agreed(self.epochs.peek(), self._cut), None)
        if first is None:
            raise ValueError("the loader has no batch")
        example = largest(self.devices.job.example)
        is_larger = elements_of(example) > elements_of(largest(first))
        work = [(self.routes[TRAIN], [example] * len(first) if is_larger else first)]
        if self.validation_loader is not None:
            batches = Epochs(self.validation_loader, self.seed).peek()
            first = next(self.devices.agreed(batches, self._cut_for_evaluation), None)
            if first is None:
                raise ValueError("the validation loader has no batch")
            work.append((self.routes[EVALUATE], first))
        return work

    def _cut(self, batch: object) -> list[Fields]:
        return micro_batches_of(batch, self.count)

    def _cut_for_evaluation(self, batch: object) -> list[Fields]:
        return self.devices.for_evaluation(batch, self.count)[1]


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
    feed = _Feed(devices, loaders, count)
    feed.callbacks += callbacks
    feed.epochs.keep_in(run["out"], resumes=run["resume"], writes=devices.engine.rank == 0)
    if reason := feed.epochs.why_inexact():
        log.warning("a resume of this run may not be exact, since %s", reason)
    if run["resume"]:
        devices.check_fixed_buffers(run["out"])
    updates = min(length * run["epochs"], run["max_updates"] or length * run["epochs"])
    rates = [job.optimizer._rate(step) for step in range(updates)]
    block: dict[str, Any] = {**trainer}
    if loaders[1] is not None:
        block.setdefault("monitor", "min validation@loss")
    with devices.running() as engine, ExitStack() as stack:
        more = {"name": Path(run["out"]).name or "run", "trainer": block}
        setting = job.setting(feed.work(), more=more)
        if str(trainer.get("wandb")).lower() == "live" and engine.rank == 0:
            feed.log_live = stack.enter_context(_live_log(run["out"], trainer.get("project_name")))
        held = {name: devices.held_weight(name) for name in job.network.weights}
        feed.weights = {name: weight for name, weight in held.items() if weight is not None}
        del held
        stack.enter_context(_progress_on_screen(engine.rank))
        stack.enter_context(_stopping_on_signals(setting))
        feed.set_aside = _set_aside(devices, run["out"])
        engine.close()
        try:
            with same_threads():
                options = json.dumps({**run, "updates_per_epoch": length, "rates": rates})
                text, figures = setting.fit(options, feed)
        except BaseException:
            if feed.set_aside:
                devices.take_up(feed.set_aside)
            else:
                _start_again(devices, feed.weights, run["out"])
            raise
        feed.drop_the_start()
        ended = json.loads(figures)
        _start_again(devices, {}, ended["checkpoint"])
        log.info("%s", text)
    validation = (ended["metrics"] or {}).get("validation", {})
    return Run(ended["updates"], ended["loss"], validation.get("loss"), ended["checkpoint"])


def _set_aside(devices: Devices, out: str) -> Path | None:
    """Saves an optimizer that has taken steps, in case the trainer refuses the run. Ranks share no folder
    but the run's, so they save near that one, unless it is in a bucket."""
    engine = devices.engine
    if engine.updates() == 0 or (not engine.is_alone and "://" in out):
        return None
    folder = Path(out).absolute()
    nearest = next(it for it in (folder, *folder.parents) if it.is_dir())
    return devices.set_aside(None if engine.is_alone else nearest)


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
        # The program's own metrics keep their axes.
        defined = {"update"}

        def log_figures(figures: dict[str, Any]) -> None:
            for name in figures.keys() - defined:
                run.define_metric(name, step_metric="update")
                defined.add(name)
            run.log(figures)

        yield log_figures

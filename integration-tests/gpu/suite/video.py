"""Training from mp4 files, which the bundle's own FFmpeg writes and reads."""

import statistics

from gpu_runs import BATCH, PUBLISHED_ROWS
from runs import write_dataset

from . import configs
from .configs import GRAPHS, NO_GRAPHS, settings
from .endings import require_same_ending, updates_of
from .graphs import require_replays
from .machine import Kind, Machine
from .models import whole_run
from .runner import Section, Step
from .scratch import BATON, Scratch

UPDATES = 8
SENTENCE = "a red square moves left"


def demo_learns(scratch: Scratch) -> str:
    recall = scratch.on_device(f"demo --out demo {whole_run(scratch)}")["metrics"]["t2v_metrics"]
    scratch.require_of_numbers(recall["R1"] >= 50, f"it reaches only {recall}")
    found = scratch.report(scratch.start([BATON, "search", "demo/index", SENTENCE, "--json"]))
    paths = [result["path"] for result in found["results"]]
    is_found = any(SENTENCE.replace(" ", "-") in path for path in paths)
    scratch.require_of_numbers(is_found, f"{SENTENCE!r} finds {paths}")
    return f"an R1 of {recall['R1']:.0f}"


def full_model_trains(scratch: Scratch) -> str:
    """The published batch in bf16, at the shapes for which cuBLAS picks the kernels that count."""
    clips = sorted(configs.write_clips(scratch, 256).glob("*/*.mp4"))
    (scratch.folder / "set").mkdir()
    write_dataset(scratch.folder / "set", clips, 4 * UPDATES * BATCH)
    workload = configs.full_model(scratch.machine, scratch.folder)
    train = (
        f"train {workload.config.name} {configs.BF16} --max-updates {UPDATES}"
        + settings("pipeline.training.", gradientAccumulation=BATCH // PUBLISHED_ROWS)
        + settings("data_loader.training.", batch_size=PUBLISHED_ROWS, num_workers=16)
        + settings("data_loader.training.", dataset_name="Manifest", manifest="clips.csv")
        + settings("data_loader.training.", data_dir="set")
    )
    plain = scratch.on_device(f"{train} {NO_GRAPHS} --out plain")
    replayed = scratch.on_device(f"{train} {GRAPHS} --out replayed")
    speeds = [
        statistics.median(line["samples_per_second"] for line in updates_of(scratch, run)[3:])
        for run in (plain, replayed)
    ]
    scratch.figures["samples_per_second"] = speeds
    require_same_ending(scratch, plain, replayed, UPDATES)
    replays = require_replays(scratch, [replayed["replayed_passes"]], reasons=())
    place = "" if scratch.machine.kind is Kind.CARD else f" {scratch.machine.kind.value}"
    return f"{speeds[0]:,.0f} samples/s{place}, and with graphs {speeds[1]:,.0f}; {replays}"


def steps(_: Machine) -> dict[str, Step]:
    return {
        "the full model trains to the same bytes with graphs and without": full_model_trains,
        "the demo learns, indexes and searches": demo_learns,
    }


SECTION = Section("video", "the full model and the demo train from mp4 files", steps, 1, 400)

"""Several processes over NCCL, against one process. On the CPU, Gloo stands in for it."""

from functools import partial

from . import configs
from .configs import FROZEN, GRAPHS, MODELS, NO_GRAPHS, UNSPLIT, settings
from .endings import logged_updates, require_same_ending, updates_of
from .graphs import require_replays
from .launch import rank_environments, require_all_fail, require_nccl, run_ranks, start_ranks
from .library import device, require_passed
from .machine import Machine
from .runner import Section, Step
from .scratch import Scratch, gpu_check, require

UPDATES = 12


def stages(count: int) -> str:
    return settings("pipeline.", num_devices=count)


def golden_numbers(scratch: Scratch, own_gpus: bool = False) -> None:
    if own_gpus:
        scratch.need_gpus(2)
    command = [
        str(gpu_check()),
        "rank",
        *(device(scratch.machine, gpu) for gpu in (0, int(own_gpus))),
    ]
    ranks = [scratch.start(command, **own) for own in rank_environments(2, own_gpus)]
    for rank in ranks:
        require_passed(scratch, rank)
    require_nccl(scratch, ranks)


def same_bytes(
    scratch: Scratch, model: str, size: int, graphs: str = NO_GRAPHS, own_gpus: bool = False
) -> None:
    """Each rank has two stages where the model has the layers, so tensors cross both ways."""
    if own_gpus:
        scratch.need_gpus(2)
    configs.prepare(scratch, model)
    train = f"train {model} --max-updates {UPDATES}"
    alone = scratch.on_device(f"{train} {NO_GRAPHS} {UNSPLIT} --out alone")
    split = stages(2 * size if model.startswith(FROZEN) else 4)
    spread = run_ranks(scratch, f"{train} {graphs} {split} --out spread", size, own_gpus)
    require_same_ending(scratch, alone, spread, UPDATES)
    if graphs == GRAPHS:
        require_replays(scratch, [spread["replayed_passes"]])


def replicas(scratch: Scratch, model: str, graphs: str = NO_GRAPHS, rounding: float = 1e-4) -> None:
    """One process cannot have two replicas on one card, and one replica rounds otherwise."""
    configs.prepare(scratch, model)
    train = f"train {model} {graphs} {stages(2)} --max-updates {UPDATES}"
    alone = scratch.on_device(f"{train} --out alone")
    two, four = (run_ranks(scratch, f"{train} --replicas 2 --out {n}", n) for n in (2, 4))
    require_same_ending(scratch, two, four, UPDATES)
    # The second update has the weights that the replicas exchanged.
    for one, other in zip(updates_of(scratch, alone)[:2], updates_of(scratch, two), strict=False):
        for key in ("loss", "grad_norm"):
            fault = f"update {one['update']} has a {key} of {other[key]}, and alone {one[key]}"
            scratch.require_of_numbers(abs(one[key] - other[key]) <= rounding * one[key], fault)


def killed_rank(scratch: Scratch, size: int, victim: int, copies: int = 1) -> str:
    """The ranks save their own shards. With `copies` replicas, the others are in a collective."""
    configs.write_clips(scratch)
    train = f"train {FROZEN}" + settings("trainer.", epochs=9999, save_every_updates=2)
    train += f" --replicas {copies}"
    spread, run = f"{train} {stages(4)} --out spread --resume", scratch.folder / "spread"
    ranks = start_ranks(scratch, spread, size)
    scratch.wait_until(
        lambda: len(logged_updates(run)) >= 5 or any(rank.status is not None for rank in ranks),
        "five updates",
    )
    for rank in ranks:
        require(rank.status is None, f"a rank ended too soon, with {rank.ending()}")
    ranks.pop(victim).child.kill()
    seconds = require_all_fail(scratch, ranks, f"rank {victim} is lost")

    updates = len(logged_updates(run)) + 4
    resumed = run_ranks(scratch, f"{spread} --max-updates {updates}", size)
    line = f"{train} {UNSPLIT} --out unbroken --max-updates {updates}"
    unbroken = scratch.on_device(line) if copies == 1 else run_ranks(scratch, line, copies)
    require_same_ending(scratch, unbroken, resumed, updates)
    return f"the others had ended after {seconds:.1f} s"


def steps(_: Machine) -> dict[str, Step]:
    def against_one(model: str, size: int, graphs: str = NO_GRAPHS) -> tuple[str, Step]:
        name = f"{size} ranks give the bytes of one process: {model}"
        step = partial(same_bytes, model=MODELS[model], size=size, graphs=graphs)
        return name + ", with graphs" * (graphs == GRAPHS), step

    killed = "the others name a killed rank, and a restart goes on to the same bytes"
    in_two_ways = "two replicas give the same bytes in 2 ranks and in 4"
    tied = "BERT in bf16 with LAMB"
    return dict(
        [
            ("the golden numbers in 2 ranks", golden_numbers),
            against_one("FrozenInTime in f32", 2),
            against_one("FrozenInTime in f32", 4),
            (f"{killed}: rank 0 of 2", partial(killed_rank, size=2, victim=0)),
            (f"{killed}: rank 2 of 4", partial(killed_rank, size=4, victim=2)),
            (f"{killed}: replica 1 of 3", partial(killed_rank, size=3, victim=1, copies=3)),
            (in_two_ways, partial(replicas, model=FROZEN)),
            (
                f"{in_two_ways}: {tied}, with graphs",
                partial(replicas, model=MODELS[tied], graphs=GRAPHS, rounding=1e-2),
            ),
            against_one("FrozenInTime on large clips in bf16", 2, GRAPHS),
            against_one("BERT in bf16 with LAMB", 4, GRAPHS),
            against_one("GNMT in f16", 2),
            against_one("the diffusion transformer in bf16", 2),
            ("the golden numbers in 2 ranks on two GPUs", partial(golden_numbers, own_gpus=True)),
            (
                "2 ranks on two GPUs give the bytes of one process",
                partial(same_bytes, model=FROZEN, size=2, own_gpus=True),
            ),
        ]
    )


# Ranks on one card take turns, and one that waits for a transfer uses its turn up. So few run at once.
SECTION = Section("ranks", "NCCL between 2 and 4 processes, and a killed rank", steps, 3, 160)

"""Running out of a GPU's memory.

Baton plans within what the card has free. So its allocator gets a limit that Baton cannot see, as
if another process had taken the rest after the plan was made.
"""

from functools import partial

from . import configs
from .configs import GRAPHS, NO_GRAPHS, UNSPLIT, settings
from .endings import require_same_ending
from .launch import rank_environments, require_all_fail
from .machine import Machine
from .runner import Section, Step
from .scratch import NotHere, Scratch, require

LIMIT_MIB = 640
UPDATES = 4
# With whole-batch negatives, this keeps over three times the limit unless it recomputes.
TRAIN = (
    f"train {configs.LARGE_CLIPS} --max-updates {UPDATES}"
    + settings("arch.args.video_params.", embed_dim=384, num_heads=6)
    + settings("trainer.", max_samples_per_epoch=72)
    + settings("pipeline.training.", gradientAccumulation=18)
)


def limited(scratch: Scratch) -> dict[str, str]:
    card = scratch.machine.card
    if card is None:
        raise NotHere("it needs CUDA's allocator")
    share = (LIMIT_MIB << 20) / card.total_bytes
    return {"PYTORCH_CUDA_ALLOC_CONF": f"per_process_memory_fraction:{share:.6f}"}


def runs_out(scratch: Scratch, graphs: str) -> None:
    limit = limited(scratch)
    configs.write_clips(scratch)
    train = f"{TRAIN} {UNSPLIT} {graphs}"
    short = scratch.finish(scratch.start_on_device(f"{train} --out short --resume", **limit))
    advises = all(words in short.printed("err") for words in ("out of memory", "`device_memory`"))
    require(short.status == 1 and advises, f"expected status 1 and advice, not {short.ending()}")
    budget = f"--device-memory {LIMIT_MIB * 5 // 8}MiB"
    advised = scratch.on_device(f"{train} {budget} --out short --resume", **limit)
    require_same_ending(scratch, scratch.on_device(f"{train} --out ample"), advised, UPDATES)


def one_rank_runs_out(scratch: Scratch) -> str:
    limit = limited(scratch)
    configs.write_clips(scratch)
    train = (
        f"{TRAIN} --device-memory 4GiB --out run"
        + settings("pipeline.", num_devices=2)
        + settings("pipeline.pipelined_layers.", txt_embeddings=0, txt_transformer=0, txt_proj=0)
        + settings("pipeline.pipelined_layers.", vid_patch_embed=0, vid_blocks=1, vid_proj=1)
    )
    first, second = rank_environments(2)
    ranks = [scratch.start_on_device(train, **own) for own in (first, second | limit)]
    scratch.wait_until(lambda: any(rank.status is not None for rank in ranks), "a rank to end")
    return f"the other had ended {require_all_fail(scratch, ranks, 'out of memory'):.1f} s later"


def steps(_: Machine) -> dict[str, Step]:
    advice = "out of memory gives advice, and following it gives the same bytes"
    return {
        advice: partial(runs_out, graphs=NO_GRAPHS),
        f"{advice}, with graphs": partial(runs_out, graphs=GRAPHS),
        "when one of 2 ranks is out of memory, both end and say so": one_rank_runs_out,
    }


SECTION = Section("memory", "running out of memory, alone and as one of two ranks", steps, 3, 180)

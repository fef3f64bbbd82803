"""Every model with CUDA graphs, against the same without."""

import re
from functools import partial

from . import configs
from .configs import GRAPHS, MODELS, NO_GRAPHS, RECOMPUTED, UNSPLIT
from .endings import require_same_ending, same_file
from .machine import Kind, Machine
from .runner import Section, Step
from .scratch import Failure, NotHere, Scratch, require

LEG = 12
# These follow from a model or a budget. Any other reason is a capture that has gone wrong.
EXPECTED_REASONS = ("a field on the host", "keeps tensors between calls", "new shapes", "no room")


def warnings(scratch: Scratch) -> list[str]:
    """What the step's commands said of the layers that they did not replay."""
    printed = "".join(process.printed("err") for process in scratch.processes)
    return list(dict.fromkeys(re.findall("warning: (.*runs without a CUDA graph.*)", printed)))


def plain_layers(scratch: Scratch) -> str:
    lines = warnings(scratch)
    return f"; {len(lines)} not replayed, as in: {lines[0]}" if lines else ""


def require_replays(
    scratch: Scratch, passes: list[int], reasons: tuple[str, ...] = EXPECTED_REASONS
) -> str:
    """`passes` has a count for each command that ran with graphs."""
    scratch.figures |= {"replayed_passes": passes, "not_replayed": warnings(scratch)}
    for line in warnings(scratch):
        require(any(reason in line for reason in reasons), line)
    require(all(passes), f"the commands replayed {passes} passes{plain_layers(scratch)}")
    return f"{sum(passes):,} passes replayed{plain_layers(scratch)}"


def trains_alike(scratch: Scratch, model: str) -> str:
    """The second leg is resumed on four logical devices, and recomputes every pass."""
    configs.prepare(scratch, model)
    plain = scratch.on_device(
        f"train {model} {NO_GRAPHS} {UNSPLIT} --out plain --max-updates {2 * LEG}"
    )
    require(plain["replayed_passes"] == 0, "passes were replayed with graphs off")
    train = f"train {model} {GRAPHS} --out replayed --resume"
    first = scratch.on_device(f"{train} {UNSPLIT} --max-updates {LEG}")
    second = scratch.on_device(f"{train} {RECOMPUTED} --max-updates {2 * LEG}")
    require_same_ending(scratch, plain, second, 2 * LEG)
    return require_replays(scratch, [first["replayed_passes"], second["replayed_passes"]])


def infers_alike(scratch: Scratch, model: str, command: str) -> str:
    """`command` writes to `{out}`, or else prints scores."""
    configs.prepare(scratch, model)
    scratch.on_device(f"train {model} {NO_GRAPHS} {UNSPLIT} --out run --max-updates {LEG}")
    plain = scratch.on_device(f"{command.format(out='plain')} {NO_GRAPHS}")
    replayed = scratch.on_device(f"{command.format(out='replayed')} {GRAPHS}")
    if "{out}" in command:
        files = [command.split()[-1].format(out=name) for name in ("plain", "replayed")]
        scratch.require_of_numbers(same_file(scratch, *files), "the outputs differ")
    else:
        fault = f"the scores are {replayed['metrics']}, and without graphs {plain['metrics']}"
        scratch.require_of_numbers(replayed["metrics"] == plain["metrics"], fault)
    if replayed.get("replayed_passes") or command == EMBED:
        return require_replays(scratch, [replayed["replayed_passes"]])
    # Generation and unpadded sets replay little, and so the bytes above may say little of graphs.
    passes = scratch.on_device(f"bench {model} {GRAPHS} --inference --updates 4")["replayed_passes"]
    return f"in `bench --inference`, {require_replays(scratch, [passes])}"


def notices_a_wrong_replay(scratch: Scratch) -> None:
    """Of the bundle itself, which knows such a fault only by the warning's words."""
    if scratch.machine.kind is not Kind.DRY:
        raise NotHere("only dry GPUs can plant one")
    model = MODELS["FrozenInTime in f32"]
    configs.prepare(scratch, model)
    try:
        scratch.on_device(f"bench {model} {GRAPHS} --updates 1", DRY_GPU_WRONG_REPLAY="1")
    except Failure as fault:
        require("differs" in str(fault), str(fault))
    else:
        raise Failure("it went unnoticed")


EMBED = (
    "embed run"
    + configs.settings("data_loader.inference.", subsample=1, batch_size=3)
    + " --out {out}.safetensors"
)
INFERENCE = {
    "FrozenInTime in f32": EMBED,
    "FrozenInTime on large clips in bf16": EMBED,
    "BERT in bf16 with LAMB": "eval run",
    "GNMT in f32": "eval run",
    "the auto-encoder in bf16": "eval run",
    "the diffusion transformer in bf16": "sample run --out {out}.safetensors",
}


def steps(_: Machine) -> dict[str, Step]:
    training: dict[str, Step] = {
        f"training gives the same bytes: {name}": partial(trains_alike, model=model)
        for name, model in MODELS.items()
    }
    training["a planted wrong replay fails a step"] = notices_a_wrong_replay
    return training | {
        f"inference gives the same bytes: {name}": partial(
            infers_alike, model=MODELS[name], command=command
        )
        for name, command in INFERENCE.items()
    }


SECTION = Section("graphs", "CUDA graphs change no byte of any model", steps, 12, 300)

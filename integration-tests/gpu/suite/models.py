"""Every model through the `baton` command, without CUDA graphs."""

from functools import partial

from . import configs
from .configs import ALL_KEPT, ALTERNATING, MODELS, NO_GRAPHS, RECOMPUTED, UNSPLIT
from .endings import require_same_ending, same_file, same_weights, updates_of
from .machine import Kind, Machine
from .runner import Section, Step
from .scratch import NotHere, Scratch

LEG = 6


def whole_run(scratch: Scratch) -> str:
    """Where there are no numbers to learn from, a few updates show all that there is to see."""
    return "" if scratch.has_numbers else "--max-updates 8"


def same_bytes(scratch: Scratch, model: str) -> None:
    """Once unsplit, and once in three resumed legs under other splits."""
    configs.prepare(scratch, model)
    train = f"train {model} {NO_GRAPHS}"
    whole = scratch.on_device(f"{train} {UNSPLIT} --out whole --max-updates {4 * LEG}")
    for split, legs in [(RECOMPUTED, 1), (ALTERNATING, 2), (ALL_KEPT, 4)]:
        last = scratch.on_device(f"{train} {split} --out legs --resume --max-updates {legs * LEG}")
    require_same_ending(scratch, whole, last, 4 * LEG)


def gnmt_learns(scratch: Scratch) -> None:
    scratch.on_device(f"train {configs.PLAIN_GNMT} --out run {whole_run(scratch)}")
    (scratch.folder / "digits").write_text("3 1 4 1 5 9 2 6\n2 7 1 8\n")
    scratch.on_device("translate run digits --out reversed")
    text = (scratch.folder / "reversed").read_text()
    scratch.require_of_numbers(text == "6 2 9 5 1 4 1 3\n8 1 7 2\n", f"it translates to {text!r}")


def bert_learns(scratch: Scratch) -> None:
    train = f"train {configs.PLAIN_BERT} --out run {whole_run(scratch)}"
    trained = scratch.on_device(train)["metrics"]
    on_cpu = scratch.baton("eval run --accelerator cpu")["metrics"]
    losses = [metrics.get("length_48", {}).get("loss") for metrics in (trained, on_cpu)]
    scratch.require_of_numbers(losses[0] and losses[0] < 1.5, f"it reaches {trained}")
    alike = all(losses) and abs(losses[0] - losses[1]) < 1e-4
    scratch.require_of_numbers(alike, f"{trained}, but on the CPU {on_cpu}")


def samples_alike(scratch: Scratch) -> None:
    scratch.on_device(f"train {configs.TRANSFORMER} --out run --max-updates 8")
    for name, split in [("one", UNSPLIT), ("four", RECOMPUTED)]:
        scratch.on_device(f"sample run {split} --out {name}.safetensors")
    same = same_file(scratch, "one.safetensors", "four.safetensors")
    scratch.require_of_numbers(same, "the samples differ")


def tf32_rounds(scratch: Scratch) -> str:
    card = scratch.machine.card
    if card and card.generation < 8:
        raise NotHere("this GPU has no TF32")
    configs.write_clips(scratch)
    train = f"train {configs.LARGE_CLIPS} {UNSPLIT} --max-updates 2"
    exact = scratch.on_device(f"{train} --out exact")
    rounded = scratch.on_device(f"{train} {configs.TF32} --out rounded")
    same = same_weights(scratch, exact, rounded)
    if scratch.machine.kind is Kind.CPU:
        scratch.require_of_numbers(same, "it changes the weights on a CPU")
    else:
        scratch.require_of_numbers(not same, "it changes nothing")
    first, second = (updates_of(scratch, run)[0] for run in (exact, rounded))
    # TF32 has the mantissa of f16, and so its tolerance.
    for key in ("loss", "grad_norm"):
        near = abs(first[key] - second[key]) <= 2e-2 * first[key]
        scratch.require_of_numbers(near, f"the {key} is {second[key]}, and in f32 {first[key]}")
    return f"a first loss of {second['loss']}, and in f32 of {first['loss']}"


def steps(_: Machine) -> dict[str, Step]:
    return {
        "BERT learns its corpus, and scores alike on the CPU": bert_learns,
        "GNMT learns to reverse strings, and translates": gnmt_learns,
        "a sample is the same under two splits": samples_alike,
        "TF32 changes only rounding, and only on a GPU": tf32_rounds,
        **{
            f"the same bytes under any split: {name}": partial(same_bytes, model=model)
            for name, model in MODELS.items()
        },
    }


SECTION = Section("models", "every model learns, alike under any split", steps, 12, 420)

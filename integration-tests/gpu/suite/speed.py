"""Baton's speed and memory beside PyTorch's, and the verdict on its targets.

Every case has the published batch of 210 pairs in bf16, however it is cut into micro-batches.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gpu_runs import BATCH, PUBLISHED_ROWS, Baton, Peer, Task

from . import configs
from .estimates import beside_measured
from .machine import Kind, Machine
from .results import Outcome
from .runner import Section, Step
from .scratch import Failure, NotHere, OutOfTime, Scratch, require
from .timing import TIMED, Case, Timing, timed_step, timing

TIMES_EAGER, TIMES_COMPILED, TIMES_EAGER_AT_BEST, SHARE_OF_CEILING = 2.0, 1.0, 1.15, 0.35
# The multiples of 14 that divide the batch.
SIZES = [PUBLISHED_ROWS, 42, 70, BATCH]


def baton(sizes: Sequence[int], task: Task = Task.PUBLISHED) -> list[Baton]:
    return [Baton(rows, task, graphs) for rows in sizes for graphs in (False, True)]


BATON_PUBLISHED, BATON_ANY = baton([PUBLISHED_ROWS]), baton(SIZES)
# cuDNN is PyTorch's default, but need not be its fastest way to embed patches or to attend.
EAGER_PUBLISHED = [Peer(PUBLISHED_ROWS), Peer(PUBLISHED_ROWS, cudnn=False)]
EAGER_ANY = [*EAGER_PUBLISHED, *map(Peer, SIZES[1:]), Peer(BATCH, cudnn=False)]
COMPILED_PUBLISHED = [Peer(PUBLISHED_ROWS, compiled=True)]
COMPILED_ANY = [*COMPILED_PUBLISHED, Peer(BATCH, compiled=True)]


def fastest(scratch: Scratch, cases: Sequence[Case]) -> tuple[Case, Timing]:
    """Baton does without a case that has failed in a step of its own. The peer goes without only
    one that does not fit the card, since any other might have been its fastest."""
    timed, faults = [], []
    for case in cases:
        is_known = case in TIMED
        try:
            timed.append((case, timing(scratch, case)))
        except (Failure, NotHere, OutOfTime) as fault:
            if not (isinstance(fault, NotHere) or (isinstance(case, Baton) and is_known)):
                raise
            faults.append(fault)
    if not timed:
        raise faults[0]
    return max(timed, key=lambda pair: pair[1].samples_per_second)


def judge(scratch: Scratch, figure: float, target: float | None) -> None:
    scratch.figures |= {"figure": figure, "target": target}
    if target is None:
        scratch.outcome = Outcome.MEASURED
    elif scratch.machine.kind is not Kind.CARD or scratch.machine.small:
        scratch.outcome = Outcome.NOT_CHECKED
    else:
        scratch.outcome = Outcome.MET if figure >= target else Outcome.MISSED


def ratio(
    scratch: Scratch, ours: Sequence[Case], theirs: Sequence[Case], target: float | None
) -> str:
    (our_case, our), (their_case, their) = fastest(scratch, ours), fastest(scratch, theirs)
    require(
        our.parameters == their.parameters, f"{our.parameters} and {their.parameters} parameters"
    )
    speed = our.samples_per_second / their.samples_per_second
    judge(scratch, speed, target)
    memory = ""
    if our.card_bytes and their.card_bytes:
        memory = f" in {our.card_bytes / their.card_bytes:.2f} times the card's memory"
    return f"{speed:.2f} times the speed{memory}: {our_case}, against {their_case}"


def share_of_ceiling(scratch: Scratch) -> str:
    case, found = fastest(scratch, BATON_ANY)
    workload = configs.full_model(scratch.machine, scratch.folder)
    ceiling = scratch.succeed(scratch.start(workload.ceiling_command())).json()["flops"]
    flops = workload.training_flops()
    share = found.samples_per_second * flops / ceiling
    scratch.figures |= {"ceiling_flops": ceiling, "flops_a_sample": flops}
    judge(scratch, share, SHARE_OF_CEILING)
    return (
        f"{share:.1%} of {ceiling / 1e12:.4g} TFLOP/s, at {flops / 1e9:.3g} GFLOP a sample: {case}"
    )


def cost_of_determinism(scratch: Scratch, cases: Sequence[Baton]) -> str:
    """Without graphs: a layer whose bytes change from run to run is never replayed."""
    case, usual = fastest(scratch, [case for case in cases if not case.graphs])
    assert isinstance(case, Baton)
    free = timing(scratch, replace(case, deterministic=False))
    cost = free.samples_per_second / usual.samples_per_second - 1
    judge(scratch, cost, None)
    return f"{cost:+.1%} in time for {case}. Without them: {free}"


def each(cases: Sequence[Case]) -> dict[str, Step]:
    return {str(case): partial(timed_step, case=case) for case in cases}


def compare(
    name: str, ours: Sequence[Case], theirs: Sequence[Case], target: float | None = None
) -> dict[str, Step]:
    """A step for each case, and one for the ratio of each side's fastest."""
    name += f": at least {target:g} times the speed" if target else ""
    return each([*ours, *theirs]) | {name: partial(ratio, ours=ours, theirs=theirs, target=target)}


def eager_steps(_: Machine) -> dict[str, Step]:
    whole, inference, small = Task.WHOLE_BATCH, Task.INFERENCE, PUBLISHED_ROWS
    return {
        **compare("against eager at 15 x 14", BATON_PUBLISHED, EAGER_PUBLISHED, TIMES_EAGER),
        **compare("against eager, each at its best", BATON_ANY, EAGER_ANY, TIMES_EAGER_AT_BEST),
        f"at its best, at least {SHARE_OF_CEILING:.0%} of the bf16 ceiling": share_of_ceiling,
        **{f"the estimate of {case}": partial(beside_measured, case=case) for case in BATON_ANY},
        "deterministic kernels at 15 x 14": partial(cost_of_determinism, cases=BATON_PUBLISHED),
        "deterministic kernels at the best": partial(cost_of_determinism, cases=BATON_ANY),
        **compare("against GradCache at 15 x 14", baton([small], whole), [Peer(small, whole)]),
        **compare(
            "against GradCache at 15 x 14, with two forward passes as it has",
            [replace(case, recomputes=True) for case in baton([small], whole)],
            [Peer(small, whole)],
        ),
        **compare(
            "with whole-batch negatives, each at its best",
            baton([small, BATCH], whole),
            [Peer(rows, whole) for rows in (small, BATCH // 2, BATCH)],
        ),
        **compare("inference at 15 x 14", baton([small], inference), [Peer(small, inference)]),
    }


def compiled_steps(_: Machine) -> dict[str, Step]:
    name = "against compiled at 15 x 14"
    return compare(name, BATON_PUBLISHED, COMPILED_PUBLISHED, TIMES_COMPILED)


def best_compiled_steps(_: Machine) -> dict[str, Step]:
    return compare("against compiled, each at its best", BATON_ANY, COMPILED_ANY)


EAGER_SECTION = Section(
    "speed", "beside eager PyTorch, GradCache and the ceiling", eager_steps, 1, 150
)
COMPILED_SECTION = Section(
    "compiled", "beside torch.compile with CUDA graphs", compiled_steps, 1, 400
)
BEST_COMPILED_SECTION = Section(
    "best",
    "the same at each side's best micro-batch, which has no target",
    best_compiled_steps,
    1,
    400,
)

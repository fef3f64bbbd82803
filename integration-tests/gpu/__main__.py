"""Checks and times Baton on this machine's first GPU. It needs only Python and torch 2.11 with CUDA.

The exit status is 0 if all went well, 1 if a step failed or did not finish, 2 if nothing could be
run, and 3 if the only fault is a speed target that was missed.
"""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

# The bundle has this folder beside this file.
sys.path.append(str(Path(__file__).with_name("benchmarks")))

from suite import graphs, library, memory, models, package, ranks, speed, video
from suite.machine import BUNDLE, Machine, Unusable
from suite.results import Results
from suite.runner import SECTION_SECONDS, Runner, Section

# By how much hangs on them, since a limit of time cuts off the last.
SECTIONS: list[Section] = [
    library.SECTION,
    speed.EAGER_SECTION,
    graphs.SECTION,
    ranks.SECTION,
    speed.COMPILED_SECTION,
    models.SECTION,
    package.SECTION,
    video.SECTION,
    memory.SECTION,
    speed.BEST_COMPILED_SECTION,
]


def section(name: str) -> Section:
    for known in SECTIONS:
        if known.name == name:
            return known
    names = ", ".join(known.name for known in SECTIONS)
    raise argparse.ArgumentTypeError(f"{name!r} is none of {names}")


def argument_parser() -> argparse.ArgumentParser:
    listing = "".join(f"\n  {known.name:10}{known.about}" for known in SECTIONS)
    parser = argparse.ArgumentParser(
        prog=f"python3 {BUNDLE.name}",
        description=__doc__,
        epilog=f"sections, each stopped after {SECTION_SECONDS} seconds:{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", type=section, metavar="SECTION", help="default: all")
    add("--out", type=Path, default=Path("gpu-results"), help="a folder to add the results to")
    add("--only", default="", metavar="TEXT", help="the steps with this in their name")
    add("--minutes", type=float, default=float("inf"), help="stops the whole command after these")
    add("--cpu", action="store_true", help="rehearses on the CPU, with --small")
    add("--small", action="store_true", help="a small model stands in for the full one")
    return parser


def main() -> int:
    parser = argument_parser()
    options = parser.parse_args()
    if not options.minutes > 0:
        parser.error("--minutes must be above 0")
    if not (BUNDLE / "bin").is_dir():
        parser.error("this is the bundle's source. `make gpu-bundle` builds target/gpu-bundle")
    try:
        # Some ways of copying a folder lose this.
        for program in (BUNDLE / "bin").iterdir():
            if not os.access(program, os.X_OK):
                program.chmod(0o755)
        machine = Machine.find(options.cpu, options.small)
        results = Results(options.out, machine)
    except (Unusable, OSError) as fault:
        print(f"error: {fault}", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory(prefix="baton-", ignore_cleanup_errors=True) as folder:
        runner = Runner(machine, results, Path(folder), 60 * options.minutes)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: runner.stop())
        for chosen in options.sections or SECTIONS:
            runner.run(chosen, options.only)
    if not results.rows:
        parser.error(f"no step has {options.only!r} in its name")
    print(f"\n{results.table(is_whole=True)}")
    results.save_table(is_whole=True)
    return results.exit_status()


if __name__ == "__main__":
    sys.exit(main())

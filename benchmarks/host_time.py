"""The host's time for an update of `bench-base` at 15 x 14 in bf16, beside eager PyTorch's.

    PYTHON=python3 integration-tests/dry-gpu/run python3 benchmarks/host_time.py

A dry GPU takes no time, so an update there lasts as long as its host works. The sides take turns,
and a ratio is always of one round.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

from compare import positive
from gpu_runs import PUBLISHED_ROWS, Baton, Peer, Workload
from runs import ROOT, run


def is_dry() -> bool:
    name = [sys.executable, "-c", "import torch; print(torch.cuda.get_device_name())"]
    return "dry" in subprocess.run(name, capture_output=True, text=True, check=False).stdout.lower()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=positive, default=3, help="turns that each side takes")
    parser.add_argument("--updates", type=positive, default=8, help="timed in a turn")
    parser.add_argument("--baton", type=Path, default=ROOT / "target/release/baton")
    options = parser.parse_args()
    if not is_dry():
        parser.error("there is no dry GPU. Start this with integration-tests/dry-gpu/run")
    workload, peer = Workload(ROOT / "configs/bench-base.json"), Peer(PUBLISHED_ROWS)
    plain, replayed = (
        (str(case), case.command(options.baton.resolve(), workload, options.updates))
        for case in (Baton(PUBLISHED_ROWS), Baton(PUBLISHED_ROWS, graphs=True))
    )
    commands = dict([plain, (str(peer), peer.command(workload, options.updates, True)), replayed])
    rounds = [
        {name: run(command)[0]["update_seconds"] for name, command in commands.items()}
        for _ in range(options.rounds)
    ]
    print("| On one dry GPU | Host ms an update | Of eager PyTorch's |\n|---|---|---|")
    for name in commands:
        milliseconds = 1e3 * statistics.median(turns[name] for turns in rounds)
        ratios = [turns[name] / turns[str(peer)] for turns in rounds]
        spread = f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
        print(f"| {name} | {milliseconds:.0f} | {spread} |")


if __name__ == "__main__":
    main()

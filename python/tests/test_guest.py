"""Baton leaves the process's torch as it found it. Each check needs a process of its own.

`support` imports Baton, so it is imported only where it is needed.
"""

import random
import re
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch


def test_the_host_is_left_alone() -> None:
    from support import python

    assert python(__file__).split() == ["unchanged"]


def test_the_readmes_example_runs() -> None:
    from support import REPOSITORY, python

    (example,) = re.findall(
        r"```python\n(.*?)```", (REPOSITORY / "README.md").read_text(), re.DOTALL
    )
    assert len([line for line in example.splitlines() if line]) <= 10
    losses = [float(line) for line in python("-c", example).splitlines()]
    assert losses[-1] < losses[0]


def settings() -> list[object]:
    of_a_new_thread = []
    thread = threading.Thread(target=lambda: of_a_new_thread.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    return [
        torch.get_rng_state().tolist(),
        random.getstate(),
        [torch.get_num_threads(), *of_a_new_thread],
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.allow_tf32,
        signal.getsignal(signal.SIGINT),
    ]


def main() -> None:
    # oneDNN frees its blocks through whichever allocator is current by then.
    early = [torch.ones(64, 64).to_mkldnn() for _ in range(8)]
    torch.set_num_threads(3)
    before = settings()
    assert "baton" not in sys.modules
    from support import class_loss, net, pipeline, points

    with torch.random.fork_rng([]):
        model, batch = net(torch.nn.Dropout()), points(8)
    with torch.inference_mode():
        pipe = pipeline(model, batch, class_loss)
        pipe.step(batch)
    late = torch.ones(64, 64).to_mkldnn()
    del early, late
    assert settings() == before
    assert not re.search("libav(codec|format|util)", Path("/proc/self/maps").read_text())

    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        for _ in range(10_000):
            pipe.step(batch)
    assert not pipe.step(batch).skipped
    print("unchanged")


if __name__ == "__main__":
    main()

"""Keeps the tests from the user's cache of costs, to one thread, and open to Ctrl-C."""

import signal
from collections.abc import Iterator

import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("support.COSTS", str(tmp_path_factory.mktemp("costs")))
        yield


@pytest.fixture(autouse=True, scope="session")
def hears_ctrl_c() -> None:
    """A shell starts a background job with SIGINT ignored, and its children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)

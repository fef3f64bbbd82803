"""Starts the ranks of one run as processes, on loopback, and lets them share one card over NCCL."""

import socket
import time
from collections import Counter
from typing import Any

from .configs import settings
from .machine import Kind
from .scratch import Process, Scratch, require

# It leaves room for the other ranks, each of which sees the whole card as its own.
RANK_OPTIONS = " --device-memory 1GiB" + settings("pipeline.", timeout_seconds=60)
# docs/distributed.md promises 15 seconds. A process may take as long again to leave its GPU.
ENDING_SECONDS = 30


def rank_environments(size: int, own_gpus: bool = False) -> list[dict[str, str]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def of_rank(rank: int) -> dict[str, str]:
        common = {
            "RANK": str(rank),
            "WORLD_SIZE": str(size),
            "LOCAL_RANK": str(rank if own_gpus else 0),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_SUBSYS": "INIT,ENV,NET",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
            "NCCL_MNNVL_ENABLE": "0",
            "NCCL_RAS_ENABLE": "0",
        }
        # NCCL refuses two ranks on one GPU of one host, so each claims to be a host.
        apart = {"NCCL_HOSTID": f"baton-{rank}", "NCCL_NET": "Socket"}
        return common if own_gpus else common | apart

    return [of_rank(rank) for rank in range(size)]


def start_ranks(scratch: Scratch, line: str, size: int, own_gpus: bool = False) -> list[Process]:
    environments = rank_environments(size, own_gpus)
    return [scratch.start_on_device(f"{line} {RANK_OPTIONS}", **own) for own in environments]


def run_ranks(scratch: Scratch, line: str, size: int, own_gpus: bool = False) -> dict[str, Any]:
    """Rank 0's JSON."""
    ranks = start_ranks(scratch, line, size, own_gpus)
    scratch.wait_until(
        lambda: all(rank.status == 0 for rank in ranks) or any(rank.status for rank in ranks),
        f"{size} ranks of {ranks[0].line}",
    )
    # The first to fail knows the cause.
    for rank in sorted(ranks, key=lambda rank: rank.status is None):
        scratch.succeed(rank)
    require_nccl(scratch, ranks)
    return scratch.report(ranks[0])


def require_nccl(scratch: Scratch, ranks: list[Process]) -> None:
    """The bytes would be the same if Gloo had carried them, so this asks NCCL itself."""
    if scratch.machine.kind is Kind.CARD:
        idle = [n for n, rank in enumerate(ranks) if "Init COMPLETE" not in rank.printed("nccl")]
        require(not idle, f"NCCL's log shows no communicator on the ranks {idle}")
    elif scratch.machine.kind is Kind.DRY:
        counts = sum((rank.counts() for rank in ranks), Counter[str]())
        sent, received = counts["nccl_elements_sent"], counts["nccl_elements_received"]
        require(sent == received, f"NCCL sent {sent} elements and received {received}")
        require(sent + counts["nccl_collectives"] > 0, "NCCL carried nothing")


def require_all_fail(scratch: Scratch, ranks: list[Process], words: str) -> float:
    """Each must exit with status 1 and these words. Returns how many seconds that took."""
    began = time.monotonic()
    scratch.wait_until(
        lambda: (
            all(rank.status is not None for rank in ranks)
            or time.monotonic() > began + ENDING_SECONDS
        ),
        "the ranks to end",
    )
    seconds = time.monotonic() - began
    for rank in ranks:
        require(rank.status is not None, f"a rank is still there after {ENDING_SECONDS} seconds")
        said = words in scratch.finish(rank).printed("err")
        require(rank.status == 1 and said, f"expected status 1 and {words!r}, not {rank.ending()}")
    return seconds

"""A planted deadlock: two ranks that each send before they receive. Dry GPUs run it to its end."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist


def main(rank: int, store: str) -> None:
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", Path(store).resolve().as_uri(), rank=rank, world_size=2)
    tensor = torch.empty(1 << 20, device="cuda")
    dist.send(tensor, 1 - rank)
    dist.recv(tensor, 1 - rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1],), nprocs=2, start_method="fork")

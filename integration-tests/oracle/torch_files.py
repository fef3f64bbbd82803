"""Saves one awkward state dict in each of PyTorch's ways, and as safetensors to compare with."""

import argparse
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file


def main(folder: Path) -> None:
    torch.manual_seed(0)
    layer = torch.nn.Linear(5, 3)
    optimizer = torch.optim.AdamW(layer.parameters())
    layer(torch.randn(2, 5)).sum().backward()
    optimizer.step()
    shared = torch.randn(6, 8)
    state = OrderedDict(
        parameter=layer.weight,
        whole=shared,
        transposed=shared.t(),
        window=shared[2:5, 1::3],
        repeated=shared[4].expand(3, 8),
        channels_last=torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        half=shared.half()[1:],
        bfloat=shared.bfloat16(),
        double=shared.double(),
        counter=torch.tensor(7),
        empty=torch.zeros(0, 4),
        long=torch.randn(70_000),
    )
    plain = {name: tensor.detach().contiguous().clone() for name, tensor in state.items()}
    save_file(plain, folder / "expected.safetensors")

    cycle: list[object] = []
    cycle.append(cycle)
    config = argparse.Namespace(
        path=folder, dtype=torch.float32, cycle=cycle, ids={1, 2**80}, raw=b"\xff"
    )
    checkpoint = {
        "optimizer": optimizer.state_dict(),
        "monitor_best": np.float64(0.5),
        "history": np.arange(300),
        "random": torch.get_rng_state(),
        "config": config,
        "state_dict": state,
    }
    torch.save(state, folder / "bare.pth")
    for protocol in (2, 3, 4, 5):
        torch.save(checkpoint, folder / f"zip-{protocol}.pth", pickle_protocol=protocol)
        old = folder / f"old-{protocol}.pth"
        torch.save(checkpoint, old, pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    # The keys of DeepSpeed's mp_rank_00_model_states.pt.
    engine: dict[str, object] = {
        "module": state,
        "buffer_names": [],
        "optimizer": None,
        "ds_config": {"fp16": {}},
    }
    torch.save(engine | {"param_shapes": [{"whole": shared.shape}]}, folder / "deepspeed.pth")
    torch.save(layer, folder / "module.pt")
    # From here on, every storage is tagged as a GPU's.
    torch.serialization.register_package(0, lambda _: "cuda:1", lambda storage, _: storage)
    torch.save(checkpoint, folder / "cuda.pth")
    assert b"cuda:1" in (folder / "cuda.pth").read_bytes()
    torch.serialization.set_crc32_options(False)
    torch.save(checkpoint, folder / "no-checksums.pth")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

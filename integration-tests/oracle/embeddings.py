"""Loads an export strictly into the PyTorch model, and embeds each caption and clip.

Usage: embeddings.py SIZES_JSON WEIGHTS INPUTS OUT, with benchmarks/ on the module path.
"""

import json
import sys

import torch
from frozen import FrozenInTime, Sizes
from safetensors.torch import load_file, save_file


def main(sizes: str, weights: str, inputs: str, out: str) -> None:
    model = FrozenInTime(Sizes(**json.loads(sizes))).eval()
    model.load_state_dict(load_file(weights), strict=True)
    tensors = load_file(inputs)
    texts, videos = [], []
    with torch.no_grad():
        for item in range(len(tensors) // 2):
            ids = tensors[f"ids/{item}"].long()[None]
            texts.append(model.encode_text(ids, torch.ones_like(ids)))
            videos.append(model.encode_video(tensors[f"clip/{item}"]))
    save_file({"text": torch.cat(texts), "video": torch.cat(videos)}, out)


if __name__ == "__main__":
    main(*sys.argv[1:])

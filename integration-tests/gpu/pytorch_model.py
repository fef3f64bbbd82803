"""Trains one plain PyTorch model under `baton.Pipeline`, and prints what the bundle judges as JSON.

Usage: pytorch_model.py MODEL DEVICE
"""

import json
import sys
from typing import Any

import baton
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = dict[str, Tensor]
WIDTH, VOCABULARY = 64, 96


class Language(nn.Module):
    """A causal transformer whose head is tied to its embedding."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout, "gelu", batch_first=True)
            for _ in range(4)
        )

    def forward(self, ids: Tensor, pictures: Tensor) -> Tensor:
        x = self.embedding(ids[:, :-1])
        mask = x.new_full([x.shape[1]] * 2, -torch.inf).triu(1)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return F.cross_entropy(
            F.linear(x, self.embedding.weight).flatten(0, 1), ids[:, 1:].flatten()
        )


class Towers(nn.Module):
    """Convolutions with batch norm and a bag of words, under a contrastive loss."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, WIDTH, 3), nn.BatchNorm2d(WIDTH), nn.Dropout(dropout), nn.GELU()
            )
            for width in (3, WIDTH, WIDTH, WIDTH)
        )

    def forward(self, ids: Tensor, pictures: Tensor) -> Tensor:
        for block in self.blocks:
            pictures = block(pictures)
        scores = pictures.mean((2, 3)) @ self.words(ids).mean(1).T
        return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def main(name: str, device: str) -> None:
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    # Dry GPUs have none.
    torch.backends.cudnn.enabled = (
        device == "cpu" or "dry" not in torch.cuda.get_device_name().lower()
    )
    kind = {"language": Language, "towers": Towers}[name]
    batch = {"ids": torch.randint(VOCABULARY, (8, 33)), "pictures": torch.randn(8, 3, 12, 12)}

    model = kind(0.0)
    with baton.Pipeline(model, batch, devices=[device], micro_batches=1) as pipe:
        loss, gradients = pipe.step(batch).loss, pipe.gradients()
    expected = model(**batch)
    expected.backward()
    eager = torch.cat([it.grad.flatten() for it in model.parameters() if it.grad is not None])
    found = torch.cat([gradients[name].flatten() for name, _ in model.named_parameters()])

    model, states, peaks = kind(0.1), [], []
    splits: list[Any] = [
        {"pipelined_layers": {"blocks": 0}},
        {"pipelined_layers": {"blocks": [0, 1, 0, 1]}, "recompute": "always"},
        {"pipelined_layers": {"blocks": [0, 0, 1, 1]}, "cuda_graphs": True},
    ]
    for split in splits:
        options = {"devices": [device], "micro_batches": 4, "precision": "bf16", **split}
        with baton.Pipeline(model, batch, **options) as pipe:
            for _ in range(3):
                pipe.step(batch)
            states.append(torch.cat([it.flatten().double() for it in pipe.state_dict().values()]))
            peaks += pipe.peak_memory()
    figures = {
        "loss_error": abs(loss / expected.item() - 1),
        "gradient_error": ((found - eager).norm() / eager.norm()).item(),
        "same_bits": all(torch.equal(state, states[0]) for state in states),
        "within_predictions": all(peak <= predicted for peak, predicted in peaks),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])

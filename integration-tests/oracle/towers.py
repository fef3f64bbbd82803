"""Writes what Hugging Face's DistilBERT and ViT give for some captions and images.

Usage: towers.py TEXT_MODEL VIT_MODEL OUT.safetensors CAPTION...
"""

import sys

import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer

# The published trainer forces this on every LayerNorm.
EPSILON = 1e-6


def load(name: str) -> torch.nn.Module:
    model: torch.nn.Module = AutoModel.from_pretrained(name).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.eps = EPSILON
    return model


@torch.no_grad()
def main(text_model: str, vit_model: str, out: str, *captions: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(text_model)
    tokens = tokenizer(list(captions), padding=True, return_tensors="pt")
    images = torch.randn(len(captions), 3, 224, 224, generator=torch.Generator().manual_seed(0))
    text = load(text_model)(input_ids=tokens["input_ids"], attention_mask=tokens["attention_mask"])
    video = load(vit_model)(pixel_values=images)
    features = {"text": text.last_hidden_state[:, 0], "video": video.last_hidden_state[:, 0]}
    save_file(
        {"images": images} | {name: value.contiguous() for name, value in features.items()}, out
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

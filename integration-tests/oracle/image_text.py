"""Gives what `transformers` makes of SigLIP, CLIP and BERT.

Usage:
  image_text.py save KIND CAPTIONS_FILE FOLDER     saves a small random model with its processor
  image_text.py embed MODEL TABLE OUT              embeds a table's captions and files
  image_text.py train MODEL OUT                    gives each loss with its gradients

It needs benchmarks/ on the module path.
"""

import csv
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import av
import torch
import torch.nn.functional as F
import transformers
from frozen import FrozenInTime, Sizes
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import Tensor, nn

FRAMES = 4
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
# Gives the unit embeddings of captions and of clips.
Towers = Callable[[list[Tensor], Tensor], tuple[Tensor, Tensor]]


def clip_tokenizer(captions: list[str]) -> transformers.PreTrainedTokenizerBase:
    """Like the real one, it has a token for every byte that it meets, and so no unknown ones."""
    pieces = pre_tokenizers.ByteLevel().pre_tokenize_str(" ".join(captions))
    letters = sorted({letter for piece, _ in pieces for letter in piece})
    merges = [("e", "r</w>"), ("a", "r"), ("s", "e"), ("e", "d</w>"), ("o", "w")]
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), *map("".join, merges)]
    vocabulary = {it: id for id, it in enumerate(["<|startoftext|>", "<|endoftext|>", *tokens])}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=merges)


def word_tokenizer(captions: list[str]) -> transformers.PreTrainedTokenizerBase:
    words = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", *sorted(set(" ".join(captions).split()))]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]")


def save(kind: str, captions_file: str, folder: str) -> None:
    torch.manual_seed(0)
    captions = Path(captions_file).read_text().splitlines()
    tokenizer = clip_tokenizer(captions) if kind == "clip" else word_tokenizer(captions)
    text = TOWER | {"vocab_size": 256, "max_position_embeddings": 24, "num_hidden_layers": 2}
    vision = TOWER | {"image_size": 50, "patch_size": 16, "num_hidden_layers": 2}
    model: Any
    if kind == "clip":
        text |= {"bos_token_id": 0, "eos_token_id": tokenizer.eos_token_id}
        model = transformers.CLIPModel(
            transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=16)
        )
        images = transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=50)
        transformers.CLIPProcessor(images, tokenizer).save_pretrained(folder)
    elif kind == "siglip":
        sizes = transformers.SiglipConfig(text_config=text, vision_config=vision)
        model = transformers.SiglipModel(sizes)
        transformers.SiglipImageProcessor(size={"height": 50, "width": 50}).save_pretrained(folder)
    else:
        model = transformers.BertForPreTraining(transformers.BertConfig(**text))
    for name, parameter in model.named_parameters():
        # Biases of zero and norms of one would hide their own mistakes.
        if parameter.dim() == 1 or kind == "bert":
            parameter.data += 0.1 * torch.randn_like(parameter)
        if name == "logit_bias":
            parameter.data -= 2
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def middle_frames(file: Path) -> list[Image.Image]:
    if file.suffix == ".png":
        return [Image.open(file).convert("RGB")] * FRAMES
    with av.open(str(file)) as container:
        frames = [frame.to_image() for frame in container.decode(video=0)]
    edges = [len(frames) * part // FRAMES for part in range(FRAMES + 1)]
    return [frames[(edges[part] + edges[part + 1] - 1) // 2] for part in range(FRAMES)]


def text_features(model: transformers.PreTrainedModel, ids: list[Tensor]) -> Tensor:
    if model.config.model_type == "bert":
        return torch.cat([model(row[None]).pooler_output for row in ids])
    return torch.cat([model.get_text_features(row[None]).pooler_output for row in ids])


def video_features(model: transformers.PreTrainedModel, clips: Tensor) -> Tensor:
    frames = model.get_image_features(clips.flatten(0, 1)).pooler_output
    return F.normalize(F.normalize(frames).unflatten(0, (len(clips), -1)).mean(1))


@torch.no_grad()
def embed(name: str, table: str, out: str) -> None:
    model = transformers.AutoModel.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with Path(table).open() as lines:
        rows = list(csv.DictReader(lines))
    is_siglip = model.config.model_type == "siglip"
    length = model.config.get_text_config().max_position_embeddings
    options = {"padding": "max_length" if is_siglip else False, "max_length": length}
    ids = [tokenizer(row["caption"], truncation=True, **options)["input_ids"] for row in rows]
    found = {"text": F.normalize(text_features(model, list(map(torch.tensor, ids))))}
    if model.config.model_type != "bert":
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        files = [Path(table).parent / row["path"] for row in rows]
        frames = [processor(middle_frames(file), return_tensors="pt") for file in files]
        found["clips"] = torch.stack([it["pixel_values"] for it in frames])
        found["video"] = torch.cat([video_features(model, it[None]) for it in found["clips"]])
    save_file(found, out)


class TimeAttention(nn.Module):
    """Each token attends to those at its place in the other frames."""

    def __init__(self, width: int, heads: int, inner: int, frames: int, epsilon: float) -> None:
        super().__init__()
        self.layer_norm, self.heads = nn.LayerNorm(width, epsilon), heads
        self.temporal_embed = nn.Parameter(torch.randn(1, frames, width))
        self.qkv, self.out_proj = nn.Linear(width, 3 * inner), nn.Linear(inner, width)

    def forward(self, tokens: Tensor) -> Tensor:
        clips = tokens.unflatten(0, (-1, self.temporal_embed.shape[1]))
        qkv = self.qkv(self.layer_norm(clips) + self.temporal_embed[:, :, None])
        query, key, value = qkv.unflatten(3, (3, self.heads, -1)).permute(3, 0, 2, 4, 1, 5)
        mixed = F.scaled_dot_product_attention(query, key, value).permute(0, 3, 1, 2, 4)
        added: Tensor = self.out_proj(mixed.flatten(3)).flatten(0, 1)
        return tokens + added


def add_time_attention(model: transformers.PreTrainedModel, frames: int) -> None:
    sizes = model.config.vision_config
    width, all_heads = sizes.hidden_size, sizes.num_attention_heads
    heads = max(all_heads // 4, min(all_heads, 2))
    for block in model.vision_model.encoder.layers:
        inner = heads * width // all_heads
        block.time_attn = TimeAttention(width, heads, inner, frames, sizes.layer_norm_eps)
        block.register_forward_pre_hook(lambda it, given: (it.time_attn(given[0]), *given[1:]))


def with_bert(bert: transformers.PreTrainedModel) -> tuple[nn.Module, Towers]:
    """Makes a FrozenInTime whose text features are BERT's pooled output, as the original's are."""
    sizes = Sizes(32, 4, video_blocks=2, image=48, patch=16, max_frames=3, projection=16)
    model = FrozenInTime(sizes)
    model.text_model = bert
    return model, lambda ids, clips: (
        F.normalize(model.txt_proj(text_features(bert, ids))),
        F.normalize(model.encode_video(clips)),
    )


def with_time(model: transformers.PreTrainedModel) -> tuple[nn.Module, Towers]:
    add_time_attention(model, 3)
    return model, lambda ids, clips: (
        F.normalize(text_features(model, ids)),
        video_features(model, clips),
    )


def train(name: str, out: str) -> None:
    torch.manual_seed(0)
    saved = transformers.AutoModel.from_pretrained(name).eval()
    kind = saved.config.model_type
    model, towers = with_bert(saved) if kind == "bert" else with_time(saved)
    if kind != "siglip":
        model.logit_bias = nn.Parameter(torch.tensor(-2.0))
    save_file(dict(model.state_dict()), f"{out}/weights.safetensors")
    side = 48 if kind == "bert" else 50
    clips, ids = torch.randn(6, 3, 3, side, side), []
    for length in [24] * 4 if kind == "siglip" else [5, 9, 3, 24]:
        ids.append(torch.randint(4, 256, (length,)))
        ids[-1][-1] = saved.config.text_config.eos_token_id if kind == "clip" else 3
    labels = torch.tensor([0, 1, 2, 0, 3, 0])
    ids = [ids[label].clone() for label in labels]
    found = {"clips": clips} | {f"ids/{row}": it for row, it in enumerate(ids)}
    model.double()
    for loss in ["CrossEntropy", "Sigmoid"]:
        for same, matches in [("false", torch.eye(6).bool()), ("true", labels[:, None] == labels)]:
            text, video = towers(ids, clips.double())
            logits = text @ video.T * model.get_parameter("logit_scale").exp()
            if loss == "Sigmoid":
                signs = 2 * matches.double() - 1
                bias = model.get_parameter("logit_bias")
                value = -F.logsigmoid(signs * (logits + bias)).sum(1).mean()
            else:
                shares = [(logits.softmax(axis) * matches).sum(axis) for axis in (0, 1)]
                value = -torch.cat(shares).log().mean()
            model.zero_grad()
            value.backward()
            found[f"{loss}/{same}/loss"] = value.detach()
            gradients = {
                key: it.grad for key, it in model.named_parameters() if it.grad is not None
            }
            found |= {f"{loss}/{same}/{key}": it.contiguous() for key, it in gradients.items()}
    save_file(found, f"{out}/expected.safetensors")


if __name__ == "__main__":
    commands: dict[str, Any] = {"save": save, "embed": embed, "train": train}
    # Several commands may be joined by +, since starting takes long.
    for is_joint, words in itertools.groupby(sys.argv[1:], "+".__eq__):
        if not is_joint:
            name, *arguments = words
            commands[name](*arguments)

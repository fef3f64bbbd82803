"""FrozenInTime in plain PyTorch: the numerical oracle and the speed peer.

Parameter names are those of the published checkpoints, so state dicts move freely
between this model and Baton.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPS = 1e-6


@dataclass(frozen=True)
class Sizes:
    width: int = 768
    heads: int = 12
    text_layers: int = 6
    video_blocks: int = 12
    image: int = 224
    patch: int = 32
    max_frames: int = 4
    vocab: int = 30522
    positions: int = 512
    projection: int = 256
    dropout: float = 0.1


class TextEmbeddings(nn.Module):
    def __init__(self, s: Sizes) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(s.vocab, s.width, padding_idx=0)
        self.position_embeddings = nn.Embedding(s.positions, s.width)
        self.LayerNorm = nn.LayerNorm(s.width, EPS)
        self.drop = nn.Dropout(s.dropout)

    def forward(self, ids: Tensor) -> Tensor:
        summed = self.word_embeddings(ids) + self.position_embeddings.weight[: ids.shape[1]]
        return self.drop(self.LayerNorm(summed))


class TextLayer(nn.Module):
    def __init__(self, s: Sizes) -> None:
        super().__init__()
        self.heads = s.heads
        names = ("q_lin", "k_lin", "v_lin", "out_lin")
        self.attention = nn.ModuleDict({n: nn.Linear(s.width, s.width) for n in names})
        self.sa_layer_norm = nn.LayerNorm(s.width, EPS)
        self.ffn = nn.ModuleDict(
            {"lin1": nn.Linear(s.width, 4 * s.width), "lin2": nn.Linear(4 * s.width, s.width)}
        )
        self.output_layer_norm = nn.LayerNorm(s.width, EPS)
        self.drop = nn.Dropout(s.dropout)

    def forward(self, h: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (
            self.attention[n](h).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for n in ("q_lin", "k_lin", "v_lin")
        )
        mixed = F.scaled_dot_product_attention(
            q, k, v, mask.bool()[:, None, None], self.drop.p if self.training else 0.0
        )
        h = self.sa_layer_norm(h + self.attention["out_lin"](mixed.transpose(1, 2).flatten(2)))
        return self.output_layer_norm(h + self.drop(self.ffn["lin2"](F.gelu(self.ffn["lin1"](h)))))


class DividedAttention(nn.Module):
    """Patches see the class token and their own frame (space) or own position (time)."""

    sees: Tensor

    def __init__(self, s: Sizes, over_time: bool) -> None:
        super().__init__()
        self.heads, patches = s.heads, (s.image // s.patch) ** 2
        token = torch.arange(s.max_frames * patches)
        group = token % patches if over_time else token // patches
        sees = F.pad(group[:, None] == group, (1, 0, 1, 0), value=True)
        self.register_buffer("sees", sees, persistent=False)
        self.qkv = nn.Linear(s.width, 3 * s.width)
        self.proj = nn.Linear(s.width, s.width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        qkv = self.qkv(x).view(batch, length, 3, self.heads, -1)
        q, k, v = (t.transpose(1, 2) for t in qkv.unbind(2))  # [batch, heads, length, head]
        mixed = F.scaled_dot_product_attention(q, k, v, self.sees[:length, :length])
        return self.proj(mixed.transpose(1, 2).reshape(batch, length, width))


class VideoBlock(nn.Module):
    def __init__(self, s: Sizes) -> None:
        super().__init__()
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(s.width, EPS) for _ in range(3))
        self.attn = DividedAttention(s, over_time=False)
        self.timeattn = DividedAttention(s, over_time=True)
        self.mlp = nn.ModuleDict(
            {"fc1": nn.Linear(s.width, 4 * s.width), "fc2": nn.Linear(4 * s.width, s.width)}
        )

    def forward(self, x: Tensor) -> Tensor:
        timed = x + self.timeattn(self.norm3(x))
        x = x + self.attn(self.norm1(timed))  # the residual is x, not `timed`
        return x + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x))))


class VideoTower(nn.Module):
    def __init__(self, s: Sizes) -> None:
        super().__init__()
        patches = (s.image // s.patch) ** 2
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, s.width))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, patches + 1, s.width))
        self.temporal_embed = nn.Parameter(torch.zeros(1, s.max_frames, s.width))
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, s.width, s.patch, s.patch)})
        self.blocks = nn.ModuleList(VideoBlock(s) for _ in range(s.video_blocks))
        self.norm = nn.LayerNorm(s.width, EPS)

    def embed(self, video: Tensor) -> Tensor:
        batch, frames = video.shape[:2]
        x = self.patch_embed["proj"](video.flatten(0, 1)).flatten(2).transpose(1, 2)
        x = x.unflatten(0, (batch, frames)) + self.pos_embed[:, None, 1:]
        x = x + self.temporal_embed[:, :frames, None]
        cls = (self.cls_token + self.pos_embed[:, :1]).expand(batch, -1, -1)
        return torch.cat([cls, x.flatten(1, 2)], 1)


class FrozenInTime(nn.Module):
    def __init__(self, s: Sizes) -> None:
        super().__init__()
        layers = nn.ModuleList(TextLayer(s) for _ in range(s.text_layers))
        self.text_model = nn.ModuleDict(
            {"embeddings": TextEmbeddings(s), "transformer": nn.ModuleDict({"layer": layers})}
        )
        self.video_model = VideoTower(s)
        self.txt_proj = nn.Sequential(nn.ReLU(), nn.Linear(s.width, s.projection))
        self.vid_proj = nn.Sequential(nn.Linear(s.width, s.projection))
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def encode_text(self, ids: Tensor, mask: Tensor) -> Tensor:
        h = self.text_model["embeddings"](ids)
        for layer in self.text_model.get_submodule("transformer.layer").children():
            h = layer(h, mask)
        return self.txt_proj(h[:, 0])

    def video_head(self, tokens: Tensor) -> Tensor:
        return self.vid_proj(self.video_model.norm(tokens[:, 0]))

    def encode_video(self, video: Tensor) -> Tensor:
        x = self.video_model.embed(video)
        for block in self.video_model.blocks:
            x = block(x)
        return self.video_head(x)

    def loss(self, text: Tensor, video: Tensor) -> Tensor:
        logits = self.logit_scale.exp() * F.normalize(text) @ F.normalize(video).T
        labels = torch.arange(len(logits), device=logits.device)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2

    def forward(self, ids: Tensor, mask: Tensor, video: Tensor) -> Tensor:
        return self.loss(self.encode_text(ids, mask), self.encode_video(video))

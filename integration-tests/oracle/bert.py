"""Expected numbers for BERT, from models that share no code with Baton.

bert.py fixture FOLDER      a tiny pre-LayerNorm BERT in float64, and published shards
bert.py pretrained NAME FILE    what transformers' BertForPreTraining gives
"""

import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, POSITIONS, WIDTH, HIDDEN, HEADS, LAYERS = 24, 12, 16, 40, 2, 3
EPSILON = 1e-12
NO_LABEL = -100
PAIRS = [
    ("The cat sat on the mat, and would not move.", "It was asleep."),
    ("Rain fell.", "Caf\u00e9 owners unfurled their awnings at 7 o'clock, slowly."),
    ("He opened the door and looked outside.", "Nobody was there."),
]


class PreNormBert(nn.Module):
    """On padded batches, with PyTorch's own encoder layers."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(
            nn.Embedding(rows, WIDTH) for rows in (VOCABULARY, POSITIONS, 2)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, EPSILON) for _ in range(3))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, HIDDEN, 0.0, "gelu", EPSILON, batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.transform, self.pooler = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.next = nn.Linear(WIDTH, 2)
        self.bias = nn.Parameter(torch.zeros(VOCABULARY))

    def forward(self, ids: Tensor, segments: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        indices = (ids, torch.arange(ids.shape[1]), segments)
        state = self.norms[0](sum(t(i) for t, i in zip(self.tables, indices, strict=True)))
        for layer in self.layers:
            state = layer(state, src_key_padding_mask=visible == 0)
        state = self.norms[1](state)
        transformed = self.norms[2](functional.gelu(self.transform(state)))
        tokens = functional.linear(transformed, self.get_parameter("tables.0.weight"), self.bias)
        return tokens, self.next(self.pooler(state[:, 0]).tanh())


def under_published_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    modules = {
        "tables.0": "bert.embeddings.word_embeddings",
        "tables.1": "bert.embeddings.position_embeddings",
        "tables.2": "bert.embeddings.token_type_embeddings",
        "norms.0": "bert.embeddings.LayerNorm",
        "norms.1": "bert.encoder.FinalLayerNorm",
        "norms.2": "cls.predictions.transform.LayerNorm",
        "transform": "cls.predictions.transform.dense",
        "pooler": "bert.pooler.dense",
        "next": "cls.seq_relationship",
        "": "cls.predictions",
    }
    parts = {
        "self_attn.out_proj": "attention.output.dense",
        "norm1": "PreAttentionLayerNorm",
        "norm2": "PostAttentionLayerNorm",
        "linear1": "intermediate.dense",
        "linear2": "output.dense",
    }
    named = {}
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        if module in modules:
            named[f"{modules[module]}.{kind}"] = tensor
            continue
        _, index, part = module.split(".", 2)
        prefix = f"bert.encoder.layer.{index}"
        if part in parts:
            named[f"{prefix}.{parts[part]}.{kind}"] = tensor
            continue
        for role, third in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
            named[f"{prefix}.attention.self.{role}.{kind.removeprefix('in_proj_')}"] = third
    return named


def save(tensors: dict[str, Tensor], path: Path) -> None:
    copies = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, path)


def fixture(folder: Path) -> None:
    torch.manual_seed(0)
    model = PreNormBert()
    for name, parameter in model.named_parameters():
        is_gain = "norm" in name and name.endswith("weight")
        nn.init.normal_(parameter, float(is_gain), 0.25)
    save(under_published_names(dict(model.named_parameters())), folder / "weights.safetensors")

    lengths = torch.tensor([[12], [5], [9], [7], [11]])
    places = torch.arange(POSITIONS)
    visible, segments = (places < lengths).long(), (places > lengths // 2).long()
    ids = torch.randint(VOCABULARY, visible.shape)
    is_masked = ((torch.rand(ids.shape) < 0.25) | (places == 1)) & (places < lengths)
    labels = torch.where(is_masked, torch.randint(VOCABULARY, ids.shape), NO_LABEL)
    is_random = torch.tensor([0, 1, 1, 0, 1])
    tokens, follows = model.double()(ids, segments, visible)
    loss = functional.cross_entropy(tokens.flatten(0, 1), labels.flatten())
    loss = loss + functional.cross_entropy(follows, is_random)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    names = (name for name, _ in model.named_parameters())
    by_name = under_published_names(dict(zip(names, gradients, strict=True)))
    expected = {
        "input_ids": ids,
        "token_type_ids": segments,
        "attention_mask": visible,
        "labels": labels,
        "next_sentence_label": is_random,
        "token_logits": tokens[is_masked],
        "next_logits": follows,
        "loss": loss,
    }
    expected |= {f"grad/{name}": gradient.float() for name, gradient in by_name.items()}
    save(expected, folder / "expected.safetensors")
    write_shards(folder / "shards")


def write_shards(folder: Path) -> None:
    """The same 24 pairs with separators between their tokens, and with offsets."""
    animals = ["fox", "owl", "hare", "toad", "wolf", "crow", "deer", "mole"]
    pairs = [
        f"the red {animals[index % 8]} lives . {'rain falls . ' * (1 + index % 9)}".split()
        for index in range(24)
    ]
    for name, separator, integer in (("separated", "\x1f", np.int64), ("offsets", "", np.uint32)):
        texts = [separator.join(tokens).encode() for tokens in pairs]
        arrays: dict[str, np.ndarray] = {
            "data": np.frombuffer(b"".join(texts), np.uint8),
            "instance_offsets": np.cumsum([0, *map(len, texts)]).astype(integer),
            "tokens_split": np.full(len(pairs), 5, np.int16),
            "is_next": (np.arange(len(pairs)) % 3 == 0).astype(integer if separator else bool),
        }
        if not separator:
            cuts = [np.cumsum([len(token) for token in tokens[:-1]]) for tokens in pairs]
            arrays["token_offsets"] = np.concatenate(cuts).astype(np.uint16)
            arrays["instance_token_offsets"] = np.cumsum([0, *map(len, cuts)])
        (folder / name).mkdir(parents=True, exist_ok=True)
        for key, array in arrays.items():
            np.save(folder / name / f"{key}.npy", array)


def pretrained(name: str, out: Path) -> None:
    from transformers import AutoTokenizer, BertForPreTraining

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = BertForPreTraining.from_pretrained(name).eval()
    first, second = map(list, zip(*PAIRS, strict=True))
    inputs = dict(tokenizer(first, second, padding=True, return_tensors="pt"))
    ids = inputs["input_ids"]
    is_masked = (torch.arange(ids.shape[1]) % 5 == 2) & (inputs["attention_mask"] == 1)
    inputs["labels"] = torch.where(is_masked, ids, NO_LABEL)
    inputs["input_ids"] = torch.where(is_masked, tokenizer.mask_token_id, ids)
    inputs["next_sentence_label"] = torch.tensor([0, 1, 0])
    output = model(**inputs)
    output.loss.backward()
    words = "bert.embeddings.word_embeddings.weight"
    expected = {
        "token_logits": output.prediction_logits[is_masked],
        "next_logits": output.seq_relationship_logits,
        "loss": output.loss,
        f"grad/{words}": model.get_parameter(words).grad,
    }
    save(inputs | expected, out)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["fixture", target]:
            fixture(Path(target))
        case ["pretrained", model_name, target]:
            pretrained(model_name, Path(target))
        case _:
            raise SystemExit(__doc__)

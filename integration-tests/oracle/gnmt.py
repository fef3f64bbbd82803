"""Writes the GNMT fixtures from a model that shares nothing with Baton's but the weights' names.

It computes in float64, on `torch.nn.LSTMCell`, one sentence and one step at a time, with every
decoder layer inside the loop. Its beam search ranks all extensions, and never stops early.

Usage: gnmt.py FOLDER
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

END, START = 1, 2
SOURCE_VOCABULARY, TARGET_VOCABULARY = 13, 9
SOURCE_EMBEDDING, TARGET_EMBEDDING, ENCODER, DECODER, ATTENTION = 5, 7, 6, 8, 10
ENCODER_LAYERS, DECODER_LAYERS = 4, 4
LENGTHS = [(3, 5), (7, 2), (1, 1), (5, 8), (5, 4), (2, 5), (6, 0)]
BEAMS = [(1, 0.0), (3, 0.0), (4, 1.0), (2, 2.5)]

State = tuple[Tensor, Tensor] | None


@dataclass
class Variant:
    """What differs between the models that share the weights."""

    attention: str
    forget_bias: float
    decoder_residuals: bool


VARIANTS = [Variant("gnmt_v2", 0.0, True), Variant("gnmt", 1.0, False)]


@dataclass
class Decoder:
    """All that one step hands to the next."""

    states: list[State]
    context: Tensor


@dataclass
class Hypothesis:
    """`tokens` has the closing mark once there is one."""

    tokens: list[int]
    total: float
    decoder: Decoder

    def has_ended(self) -> bool:
        return self.tokens[-1:] == [END]


def draw_weights(generator: torch.Generator) -> dict[str, Tensor]:
    shapes: dict[str, tuple[int, ...]] = {
        "src_embed.weight": (SOURCE_VOCABULARY, SOURCE_EMBEDDING),
        "tgt_embed.weight": (TARGET_VOCABULARY, TARGET_EMBEDDING),
        "attention.cell.weight_ch": (4 * DECODER, ENCODER),
        "attention.key_weight": (ATTENTION, ENCODER),
        "attention.query_weight": (ATTENTION, DECODER),
        "attention.bias": (ATTENTION,),
        "attention.v": (ATTENTION,),
        "attention.g": (1,),
        "projection.weight": (TARGET_VOCABULARY, DECODER),
    }
    cells = {
        "encoder.0.forward": (SOURCE_EMBEDDING, ENCODER),
        "encoder.0.backward": (SOURCE_EMBEDDING, ENCODER),
        "encoder.1": (2 * ENCODER, ENCODER),
        "attention.cell": (TARGET_EMBEDDING, DECODER),
    }
    cells |= {f"encoder.{layer}": (ENCODER, ENCODER) for layer in range(2, ENCODER_LAYERS)}
    cells |= {f"decoder.{at}": (DECODER + ENCODER, DECODER) for at in range(DECODER_LAYERS - 1)}
    for name, (inputs, width) in cells.items():
        shapes[f"{name}.weight_ih"] = (4 * width, inputs)
        shapes[f"{name}.weight_hh"] = (4 * width, width)
        shapes[f"{name}.bias"] = (4 * width,)
    weights = {name: 2 * torch.rand(size, generator=generator) - 1 for name, size in shapes.items()}
    # Sharp attention and sharp logits make the searches differ from one another.
    weights["attention.g"] = torch.tensor([3.0])
    weights["projection.weight"] *= 3
    return weights


class Gnmt:
    """The model, over leaves that collect the gradients."""

    def __init__(self, weights: dict[str, Tensor], variant: Variant) -> None:
        self.weights = {name: weight.double().requires_grad_() for name, weight in weights.items()}
        self.variant = variant

    def cell(self, name: str, value: Tensor, state: State) -> tuple[Tensor, Tensor]:
        parts = [self.weights.get(f"{name}.weight_{part}") for part in ("ih", "ch")]
        recurrent = self.weights[f"{name}.weight_hh"]
        width = recurrent.shape[1]
        forget = torch.zeros(4 * width, dtype=torch.float64)
        forget[width : 2 * width] = self.variant.forget_bias
        parameters = {
            "weight_ih": torch.cat([part for part in parts if part is not None], dim=1),
            "weight_hh": recurrent,
            "bias_ih": self.weights[f"{name}.bias"],
            "bias_hh": forget,
        }
        cell = nn.LSTMCell(len(value), width, device="meta")
        return torch.func.functional_call(cell, parameters, (value, state))

    def layer(self, name: str, values: list[Tensor]) -> list[Tensor]:
        state: State = None
        outputs = []
        for value in values:
            state = self.cell(name, value, state)
            outputs.append(state[0])
        return outputs

    def encode(self, source: list[int]) -> Tensor:
        values = [self.weights["src_embed.weight"][token] for token in [START, *source, END]]
        ahead = self.layer("encoder.0.forward", values)
        back = self.layer("encoder.0.backward", values[::-1])[::-1]
        values = self.layer("encoder.1", [torch.cat(two) for two in zip(ahead, back, strict=True)])
        for layer in range(2, ENCODER_LAYERS):
            outputs = self.layer(f"encoder.{layer}", values)
            values = [value + output for value, output in zip(values, outputs, strict=True)]
        return torch.stack(values)

    def attend(self, memory: Tensor, query: Tensor) -> Tensor:
        keys, queries, bias, v, g = (
            self.weights[f"attention.{name}"]
            for name in ("key_weight", "query_weight", "bias", "v", "g")
        )
        energies = torch.tanh(memory @ keys.T + queries @ query + bias)
        return torch.softmax(energies @ (g * v / v.norm()), dim=0) @ memory

    def step(self, memory: Tensor, token: int, before: Decoder) -> tuple[Tensor, Decoder]:
        value = torch.cat([self.weights["tgt_embed.weight"][token], before.context])
        state = self.cell("attention.cell", value, before.states[0])
        value, context = state[0], self.attend(memory, state[0])
        states: list[State] = [state]
        shown = context if self.variant.attention == "gnmt_v2" else before.context
        for layer, earlier in enumerate(before.states[1:]):
            state = self.cell(f"decoder.{layer}", torch.cat([value, shown]), earlier)
            value = value + state[0] if layer > 0 and self.variant.decoder_residuals else state[0]
            states.append(state)
        logits = self.weights["projection.weight"] @ value
        return torch.log_softmax(logits, dim=0), Decoder(states, context)

    @staticmethod
    def start() -> Decoder:
        return Decoder([None] * DECODER_LAYERS, torch.zeros(ENCODER, dtype=torch.float64))

    def losses(self, source: list[int], target: list[int]) -> list[Tensor]:
        memory, decoder, losses = self.encode(source), self.start(), []
        for token, label in zip([START, *target], [*target, END], strict=True):
            log_probabilities, decoder = self.step(memory, token, decoder)
            losses.append(-log_probabilities[label])
        return losses

    @torch.no_grad()
    def search(self, source: list[int], width: int, alpha: float) -> Hypothesis:
        memory, pool = self.encode(source), [Hypothesis([], 0.0, self.start())]
        for _ in range(2 * len(memory)):
            # Each with the length that its penalty is taken at.
            extended = [(old, len(old.tokens)) for old in pool if old.has_ended()]
            for old in (old for old in pool if not old.has_ended()):
                scores, decoder = self.step(memory, [START, *old.tokens][-1], old.decoder)
                for token, score in enumerate(scores.tolist()):
                    new = Hypothesis([*old.tokens, token], old.total + score, decoder)
                    extended.append((new, len(old.tokens) + (token != END)))
            extended.sort(key=lambda entry: -entry[0].total / ((5 + entry[1]) / 6) ** alpha)
            pool = [hypothesis for hypothesis, _ in extended[:width]]
            if all(hypothesis.has_ended() for hypothesis in pool):
                break
        return pool[0]


def main(folder: Path, seed: int = 0) -> None:
    generator = torch.Generator().manual_seed(seed)
    weights = draw_weights(generator)

    def sentence(length: int, vocabulary: int) -> list[int]:
        return torch.randint(3, vocabulary, (length,), generator=generator).tolist()

    pairs = [(sentence(s, SOURCE_VOCABULARY), sentence(t, TARGET_VOCABULARY)) for s, t in LENGTHS]
    expected, searches = {}, []
    for variant in VARIANTS:
        model, name = Gnmt(weights, variant), variant.attention
        losses = torch.stack([loss for pair in pairs for loss in model.losses(*pair)])
        losses.mean().backward()
        expected[f"{name}/losses"] = losses.detach()
        for parameter, weight in model.weights.items():
            assert weight.grad is not None
            expected[f"{name}/grad/{parameter}"] = weight.grad
        for width, alpha in BEAMS:
            best = [model.search(source, width, alpha) for source, _ in pairs]
            expected[f"{name}/beam/{width}"] = torch.tensor([one.total for one in best])
            search = {"attention": name, "width": width, "length_penalty": alpha}
            searches.append(search | {"tokens": [one.tokens for one in best]})
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "weights.safetensors")
    save_file({k: v.float() for k, v in expected.items()}, folder / "expected.safetensors")
    (folder / "sentences.json").write_text(
        json.dumps({"pairs": pairs, "searches": searches}) + "\n"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))

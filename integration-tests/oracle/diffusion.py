"""Both diffusion models in float64 PyTorch, which writes the fixtures that Baton is compared with.

It takes the plainest route, and not Baton's: real convolutions over channels-first pictures, one
unpadded sequence at a time with both streams at full length, and sampling without a cache.

Usage: diffusion.py FOLDER
"""

import math
import pickle
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

Tensors = dict[str, Tensor]

TIMES = [0.03, 0.4, 0.62, 0.97]
SAMPLER_STEPS = 4


def draw(*shape: int) -> Tensor:
    """Standard normal values that float32 holds exactly."""
    return torch.randn(*shape).double()


def log_snr(time: float) -> float:
    return 10 - 20 * time


def signal_and_noise(time: float) -> tuple[float, float]:
    share = 1 / (1 + math.exp(-log_snr(time)))
    return math.sqrt(share), math.sqrt(1 - share)


def noised(clean: Tensor, noise: Tensor, time: float) -> Tensor:
    a, s = signal_and_noise(time)
    return a * clean + s * noise


def ddim(value: Tensor, predict: Callable[[Tensor, float], Tensor]) -> Tensor:
    for step in range(SAMPLER_STEPS, 0, -1):
        time = step / SAMPLER_STEPS
        noise, (a, s) = predict(value, time), signal_and_noise(time)
        value = noised((value - s * noise) / a, noise, (step - 1) / SAMPLER_STEPS)
    return value


class Network:
    """Draws each weight at its first use, so one that is never used does not exist."""

    def __init__(self) -> None:
        self.weights: Tensors = {}

    def weight(self, name: str, *shape: int) -> Tensor:
        if name not in self.weights:
            self.weights[name] = draw(*shape).requires_grad_()
        return self.weights[name]

    def stored(self, name: str, tensor: Tensor) -> Tensor:
        """A weight or its gradient in Baton's layout."""
        return tensor

    def results(self, predictions: list[Tensor], noises: list[Tensor]) -> Tensors:
        errors = [(got - noise).flatten() for got, noise in zip(predictions, noises, strict=True)]
        loss = 10 * torch.cat(errors).square().mean()
        loss.backward()
        found = {"loss": loss, "times": torch.tensor(TIMES, dtype=torch.float64)}
        for name, weight in self.weights.items():
            if weight.grad is not None:
                found[f"weight/{name}.weight"] = self.stored(name, weight).float()
                found[f"gradient/{name}.weight"] = self.stored(name, weight.grad).float()
        return found


class AutoEncoder(Network):
    """Pictures are [3, height, width], and grids [channels, rows, columns]."""

    height, width, patch_height, patch_width = 6, 12, 2, 3
    latent_channels, encoder_width, decoder_width, layers = 3, 4, 6, 2

    def __init__(self, norm_axis: int) -> None:
        super().__init__()
        self.norm_axis = norm_axis

    def convolve(self, name: str, grid: Tensor, channels: int, side: int = 1) -> Tensor:
        weight = self.weight(name, channels, len(grid), side, side)
        return functional.conv2d(grid, weight, padding="same") / math.sqrt(weight[0].numel())

    def stored(self, name: str, tensor: Tensor) -> Tensor:
        if name.endswith(".up"):
            return tensor.permute(0, 2, 3, 1)
        if name.endswith(".down"):
            return tensor.permute(2, 3, 0, 1).flatten(0, 2)
        return tensor.flatten(1)

    def patches(self, picture: Tensor) -> Tensor:
        size = (self.patch_height, self.patch_width)
        columns = functional.unfold(picture, size, stride=size)
        return columns.view(len(columns), self.height // self.patch_height, -1)

    def blocks(self, group: str, grid: Tensor, level: float) -> Tensor:
        channels = len(grid)
        for index in range(self.layers):
            last = grid.movedim(self.norm_axis, -1)
            normal = functional.layer_norm(last, last.shape[-1:]).movedim(-1, self.norm_axis)
            normal = torch.cat([normal[:1] + level * math.sqrt(channels), normal[1:]])
            hidden = functional.gelu(self.convolve(f"{group}.{index}.up", normal, 4 * channels, 3))
            grid = grid + self.convolve(f"{group}.{index}.down", hidden, channels, 3)
        return grid

    def encode(self, picture: Tensor) -> Tensor:
        grid = self.convolve("enc_in.patches", self.patches(picture), self.encoder_width)
        return self.convolve("enc_out", self.blocks("enc_block", grid, 0), self.latent_channels)

    def predict(self, latent: Tensor, noisy: Tensor, time: float) -> Tensor:
        patches, size = self.patches(noisy), (self.patch_height, self.patch_width)
        grid = self.convolve("dec_in.patches", patches, self.decoder_width)
        grid = grid + self.convolve("dec_in.latents", latent, self.decoder_width)
        grid = self.blocks("dec_block", grid, log_snr(time) / 10)
        columns = self.convolve("dec_out", grid, len(patches)).flatten(1)
        return functional.fold(columns, (self.height, self.width), size, stride=size)

    def fixture(self) -> Tensors:
        pictures = [(torch.rand(3, self.height, self.width) - 0.5).double() for _ in TIMES]
        # A flat row of patches, for which a norm needs its epsilon.
        pictures[1][:, : self.patch_height] = 0.25
        noises = [draw(*picture.shape) for picture in pictures]
        latents = [self.encode(picture) for picture in pictures]
        predictions = [
            self.predict(latent, noised(picture, noise, time), time)
            for latent, picture, noise, time in zip(latents, pictures, noises, TIMES, strict=True)
        ]
        samples = [
            ddim(noise, partial(self.predict, latent))
            for latent, noise in zip(latents, noises, strict=True)
        ]
        grids = {"clean": pictures, "noise": noises, "latent": latents}
        grids |= {"prediction": predictions, "sample": samples}
        return self.results(predictions, noises) | {
            name: torch.stack(values).permute(0, 2, 3, 1).float() for name, values in grids.items()
        }


class Transformer(Network):
    width, latent_width, vocabulary, hidden, heads, key_width = 16, 3, 11, 24, 2, 4
    # Each example's tokens and latents.
    lengths = ((1, 6), (5, 1), (3, 4), (4, 7))

    def __init__(self, layers: int, value_width: int) -> None:
        super().__init__()
        self.layers, self.value_width = layers, value_width

    def linear(self, name: str, rows: Tensor, outputs: int) -> Tensor:
        inputs = rows.shape[-1]
        return rows @ self.weight(name, outputs, inputs).T / math.sqrt(inputs)

    def rotated(self, heads: Tensor) -> Tensor:
        pairs = torch.complex(*heads.chunk(2, dim=-1))
        count = pairs.shape[-1]
        rates = 10_000.0 ** -(torch.arange(count, dtype=torch.float64) / count)
        angles = torch.arange(len(heads))[:, None, None] * rates
        turned = pairs * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    def attention(self, name: str, asking: Tensor, clean: Tensor) -> Tensor:
        def heads(part: str, rows: Tensor, width: int) -> Tensor:
            return self.linear(f"{name}.{part}", rows, self.heads * width).view(
                len(rows), -1, width
            )

        queries = self.rotated(heads("query", asking, self.key_width))
        keys = self.rotated(heads("key", clean, self.key_width))
        scores = torch.einsum("qhd,khd->hqk", queries, keys) / math.sqrt(self.key_width)
        shares = (scores - 1e9 * torch.ones_like(scores).triu(1)).softmax(-1)
        mixed = torch.einsum("hqk,khd->qhd", shares, heads("value", clean, self.value_width))
        return self.linear(f"{name}.output", mixed.flatten(1), self.width)

    def mlp(self, name: str, rows: Tensor) -> Tensor:
        hidden = functional.leaky_relu(self.linear(f"{name}.mlp.up", rows, self.hidden), 0.01)
        return self.linear(f"{name}.mlp.down", hidden, self.width)

    def predict(self, tokens: Tensor, latents: Tensor, noisy: Tensor, time: float) -> Tensor:
        def norm(rows: Tensor) -> Tensor:
            deviation, mean = torch.std_mean(rows, dim=-1, correction=0, keepdim=True)
            return (rows - mean) / (deviation + 1e-3)

        embedded = self.weight("embed.tokens", self.vocabulary, self.width)[tokens]
        clean = torch.cat([embedded, self.linear("embed.clean", latents, self.width)])
        places = slice(len(tokens) - 1, len(tokens) - 1 + len(noisy))
        stream = torch.zeros_like(clean)
        stream[places] = self.linear("embed.noisy", noisy, self.width)
        stream[:, 0] = log_snr(time) / 10 * math.sqrt(self.width)
        stream[:, -1] = math.sqrt(self.width)
        for index in range(self.layers):
            name, known, asking = f"block.{index}", norm(clean), norm(stream)
            own = self.mlp(name, known) + self.attention(f"{name}.self_attention", known, known)
            cross = self.mlp(name, asking) + self.attention(
                f"{name}.cross_attention", asking, known
            )
            clean, stream = clean + own / (2 * self.layers), stream + cross / (2 * self.layers)
        return self.linear("head", stream[places], self.latent_width) + noisy

    def generate(self, tokens: Tensor, noise: Tensor) -> Tensor:
        known = noise[:0]
        for count in range(1, len(noise) + 1):
            known = torch.cat(
                [known, ddim(noise[:count], partial(self.predict, tokens, known))[-1:]]
            )
        return known

    def fixture(self) -> Tensors:
        found: Tensors = {}
        predictions, noises = [], []
        for index, ((prompt, count), time) in enumerate(zip(self.lengths, TIMES, strict=True)):
            tokens = torch.randint(self.vocabulary, (prompt,))
            clean, noise = draw(count, self.latent_width), draw(count, self.latent_width)
            prediction = self.predict(tokens, clean, noised(clean, noise, time), time)
            predictions.append(prediction)
            noises.append(noise)
            rows = {"clean": clean, "noise": noise, "prediction": prediction}
            rows["sample"] = self.generate(tokens, noise)
            found |= {f"{index}/{name}": values.float() for name, values in rows.items()}
            found[f"{index}/tokens"] = tokens
        return self.results(predictions, noises) | found


def write_pickles(folder: Path) -> None:
    """One example, as NumPy and Python may store it."""
    tokens = np.frombuffer(b"a ring", dtype=np.uint8).astype(np.int32)
    latents = (np.arange(24, dtype=np.float32) / 8 - 1).reshape(3, 8)
    folder.mkdir(exist_ok=True)
    for name, pair, protocol in [
        ("protocol-3", (tokens, latents), 3),
        ("protocol-4", (tokens, latents), 4),
        ("protocol-5", (tokens, latents), 5),
        ("wide-types", [tokens.astype(np.int64), latents.astype(np.float64)], 4),
        ("caption-and-fortran-order", ("a ring", np.asfortranarray(latents)), 4),
        ("list-and-fortran-order", (tokens.tolist(), np.asfortranarray(latents)), 5),
    ]:
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(pair, protocol))


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    networks: dict[str, AutoEncoder | Transformer] = {
        "auto-encoder": AutoEncoder(norm_axis=2),
        "transformer": Transformer(layers=3, value_width=4),
        "transformer-wide-values": Transformer(layers=1, value_width=6),
        "auto-encoder-channel-norm": AutoEncoder(norm_axis=0),
    }
    for seed, (name, network) in enumerate(networks.items()):
        torch.manual_seed(seed)
        tensors = {key: value.detach().contiguous() for key, value in network.fixture().items()}
        save_file(tensors, folder / f"{name}.safetensors")
    write_pickles(folder / "pickles")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Counts the floating-point operations that training FrozenInTime needs, from its shapes.

Only matrix products count, and only those that the loss depends on: no padding, no pair that a
mask hides, nothing recomputed, and in each tower's last layer only what reaches the class token.
"""

import statistics
from typing import Any


def training_flops(config: dict[str, Any], text: dict[str, Any], lengths: range) -> float:
    """Per sample, for a Baton config, its text model's config and captions of these lengths."""
    args = config["arch"]["args"]
    video = args["video_params"]
    frames = config["data_loader"]["training"]["video_params"]["num_frames"]
    pixels = frames * 3 * video["img_size"] ** 2
    patch_embedding = pixels * video["embed_dim"]
    projections = (video["embed_dim"] + text["dim"]) * args["projection_dim"]
    captions = statistics.mean(text_layers(text, length) for length in lengths)
    # Each product of the forward pass has two in the backward pass, but pixels need no gradient.
    return 2 * (3 * (video_blocks(video, frames) + captions + projections) + 2 * patch_embedding)


def video_blocks(video: dict[str, Any], frames: int) -> int:
    """Multiplications in the forward pass."""
    width, patches = video["embed_dim"], (video["img_size"] // video["patch_size"]) ** 2
    tokens = 1 + frames * patches

    def attention(group: int) -> int:
        pairs = tokens + (tokens - 1) * (1 + group)
        return 4 * tokens * width**2 + 2 * pairs * width

    feed_forward = 8 * width**2
    block = attention(frames) + attention(patches) + tokens * feed_forward
    last = attention(frames) + first_token_attention(tokens, width) + feed_forward
    return (video["num_layers"] - 1) * block + last


def text_layers(text: dict[str, Any], tokens: int) -> int:
    """Multiplications in the forward pass."""
    width = text["dim"]
    feed_forward = 2 * width * text["hidden_dim"]
    layer = tokens * (4 * width**2 + 2 * tokens * width + feed_forward)
    return (text["n_layers"] - 1) * layer + first_token_attention(tokens, width) + feed_forward


def first_token_attention(tokens: int, width: int) -> int:
    """Keys and values for all tokens; a query, its scores and an output for one."""
    return 2 * (tokens + 1) * width**2 + 2 * tokens * width

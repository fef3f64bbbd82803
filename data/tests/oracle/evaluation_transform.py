"""Writes the published evaluation transform of an image to standard output, as raw f32.

Usage: evaluation_transform.py IMAGE CENTER_CROP INPUT_RES
"""

import sys

import torch
from torchvision import io, transforms


def transform(path: str, center_crop: int, input_res: int) -> torch.Tensor:
    steps = transforms.Compose(
        [
            transforms.Resize(center_crop, antialias=False),
            transforms.CenterCrop(center_crop),
            transforms.Resize(input_res, antialias=False),
            transforms.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
        ]
    )
    return steps(io.read_image(path).float() / 255)


if __name__ == "__main__":
    image, crop, resolution = sys.argv[1:]
    sys.stdout.buffer.write(transform(image, int(crop), int(resolution)).numpy().tobytes())

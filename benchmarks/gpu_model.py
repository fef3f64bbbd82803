"""The peer as one would write it for a GPU: frames cross as bytes, on a stream of their own."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from frozen import FrozenInTime, Sizes
from gpu_runs import BATCH
from runs import CAPTION_TOKENS
from torch import Tensor, nn
from updates import Batch

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def sizes_of(config: dict[str, Any], text: dict[str, Any]) -> Sizes:
    """Of a config of Baton's and its text model's, whose towers are equally wide."""
    video = config["arch"]["args"]["video_params"]
    return Sizes(
        width=video["embed_dim"],
        heads=video["num_heads"],
        text_layers=text["n_layers"],
        video_blocks=video["num_layers"],
        image=video["img_size"],
        patch=video["patch_size"],
        projection=config["arch"]["args"]["projection_dim"],
    )


class PatchProduct(nn.Linear):
    """The patch embedding as one matrix product, which needs no cuDNN."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(3 * sizes.patch**2, sizes.width)
        self.side = sizes.patch

    def forward(self, frames: Tensor) -> Tensor:
        patches = frames.unfold(2, self.side, self.side).unfold(3, self.side, self.side)
        return super().forward(patches.permute(0, 2, 3, 1, 4, 5).flatten(3)).permute(0, 3, 1, 2)


class OnBytes(FrozenInTime):
    """It normalises frames that are bytes, and its loss is over each run of `pairs`."""

    scale: Tensor
    shift: Tensor

    def __init__(self, sizes: Sizes, pairs: int, cudnn: bool) -> None:
        super().__init__(sizes)
        self.pairs = pairs
        mean, deviation = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, DEVIATION))
        self.register_buffer("scale", 1 / (255 * deviation))
        self.register_buffer("shift", -mean / deviation)
        if not cudnn:
            self.video_model.patch_embed["proj"] = PatchProduct(sizes)

    def encode_video(self, video: Tensor) -> Tensor:
        if video.dtype != torch.uint8:
            return super().encode_video(video.to(self.scale.dtype))
        return super().encode_video(torch.addcmul(self.shift, video, self.scale))

    def loss(self, text: Tensor, video: Tensor) -> Tensor:
        if len(text) == self.pairs:
            return super().loss(text, video)
        text, video = (F.normalize(side).unflatten(0, (-1, self.pairs)) for side in (text, video))
        logits = self.logit_scale.exp() * text @ video.mT
        own = logits.log_softmax(1) + logits.log_softmax(2)
        return -own.diagonal(0, 1, 2).mean() / 2


class Feed(Sequence[Batch]):
    """One batch in pinned memory, as a `DataLoader` leaves it. Each reading of a micro-batch copies
    it to the device, while the kernels that were queued before it run."""

    def __init__(
        self,
        sizes: Sizes,
        frames: int,
        rows: int,
        device: torch.device,
        one_shape: bool,
        as_bytes: bool,
    ) -> None:
        """Captions are padded to each micro-batch's longest, or with `one_shape` to the batch's.
        Frames are bytes for training, and exact f32 for inference, as Baton's are."""
        self.parts: list[tuple[Tensor, Tensor]] = []
        self.stream = torch.cuda.Stream() if device.type == "cuda" else None
        shortest, longest = CAPTION_TOKENS[0], CAPTION_TOKENS[-1]
        for lengths in torch.randint(shortest, longest + 1, (BATCH, 1)).split(rows):
            mask = torch.arange(longest if one_shape else int(lengths.max())) < lengths
            text = torch.stack([torch.randint(1000, sizes.vocab, mask.shape) * mask, mask])
            shape = (rows, frames, 3, sizes.image, sizes.image)
            video = torch.randint(256, shape, dtype=torch.uint8) if as_bytes else torch.randn(shape)
            self.parts.append((text, video))
        if self.stream is not None:
            self.parts = [(text.pin_memory(), video.pin_memory()) for text, video in self.parts]

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, index: int) -> Batch:  # type: ignore[override]
        text, video = self.parts[index]
        if self.stream is not None:
            with torch.cuda.stream(self.stream):
                text, video = text.cuda(non_blocking=True), video.cuda(non_blocking=True)
            computing = torch.cuda.current_stream()
            computing.wait_stream(self.stream)
            text.record_stream(computing)
            video.record_stream(computing)
        return text[0], text[1], video

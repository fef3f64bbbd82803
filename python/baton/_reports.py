"""What a pipeline's calls return."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Report:
    """Says what one optimizer step did."""

    update: int
    """The step's number, from 1."""
    rows: int
    loss: float
    """The whole batch's loss, before the step."""
    lr: float
    """The learning rate, of the group with the highest."""
    grad_norm: float
    """The norm of all gradients, before clipping."""
    skipped: bool
    """The gradients were not finite, so no weight and no buffer has changed."""

    @staticmethod
    def _of(text: str) -> "Report":
        fields = json.loads(text).items()
        return Report(**{name: math.nan if value is None else value for name, value in fields})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Plan:
    """Says where the layers are and what a step takes. Print it for a table and a timetable."""

    loss: Literal["summed", "whole_batch", "micro_batch"]
    """How the loss is computed. The first two are exactly the whole batch's."""
    pipelined_layers: dict[str, list[int]]
    """Each layer's logical device, as `Pipeline` takes it."""
    python_modules: dict[str, str]
    """The modules that stay in Python, each with the reason."""
    figures: dict[str, Any]
    """The JSON of `baton plan`."""
    _text: str = field(repr=False)

    def __repr__(self) -> str:
        return self._text


@dataclass(frozen=True)
class Run:
    """Says how `Pipeline.fit` ended."""

    updates: int
    loss: float | None
    """The last step's loss."""
    validation_loss: float | None
    checkpoint: str
    """The folder of the last checkpoint."""

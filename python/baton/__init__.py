"""Trains any PyTorch model through a pipeline of devices. Start with `Pipeline`."""

# The native library uses the libtorch that torch has loaded, so torch comes first.
import torch as _torch

from . import _version

_version.check(_torch.__version__, _torch.__path__[0])

from ._errors import CaptureError
from ._fit import TrainerOptions
from ._optimizers import LAMB, SGD, AdamW, Optimizer
from ._options import Options
from ._pipeline import Pipeline, plan
from ._reports import Plan, Report, Run
from ._search import Encoder, Index, Match, load

__all__ = [
    "LAMB",
    "SGD",
    "AdamW",
    "CaptureError",
    "Encoder",
    "Index",
    "Match",
    "Optimizer",
    "Options",
    "Pipeline",
    "Plan",
    "Report",
    "Run",
    "TrainerOptions",
    "load",
    "plan",
]

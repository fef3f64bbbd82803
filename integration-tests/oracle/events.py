"""Prints a run's curves as TensorBoard reads them: {tag: [[step, value], ...]}.

Usage: events.py RUN
"""

import json
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

reader = EventAccumulator(sys.argv[1], size_guidance={"scalars": 0}).Reload()
tags = reader.Tags()["scalars"]
print(json.dumps({tag: [[it.step, it.value] for it in reader.Scalars(tag)] for tag in tags}))

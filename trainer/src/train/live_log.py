"""Logs to Weights & Biases the figures on standard input, which has a JSON object on each line.

The arguments are the project and the run's name. It answers with one line: `ready`, or a failure.
"""

import sys

# The working folder is on the path, and may have any files.
sys.path = [folder for folder in sys.path if folder]
answer, sys.stdout = sys.stdout, sys.stderr
try:
    import json

    import wandb

    run = wandb.init(project=sys.argv[1], name=sys.argv[2], group=sys.argv[2])
except Exception as error:  # noqa: BLE001 - Baton reports it
    print(" ".join(str(error).split()), file=answer, flush=True)
    sys.exit(1)
print("ready", file=answer, flush=True)
with run:
    run.define_metric("*", step_metric="update")
    for figures in map(json.loads, sys.stdin):
        run.log(figures)

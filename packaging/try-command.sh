#!/usr/bin/env bash
# Runs the `baton` that is on PATH in this folder, as a new user would.
set -euo pipefail

baton doctor
baton demo --json >demo.json
python3 -c 'import json, sys; sys.exit(json.load(sys.stdin)["metrics"]["t2v_metrics"]["R1"] < 50)' <demo.json
baton report baton-demo
baton bench baton-demo/config.json --processes 2 --updates 1

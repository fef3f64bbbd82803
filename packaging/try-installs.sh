#!/usr/bin/env bash
# Installs the last commit both ways from a clone, deletes the clone, and runs each copy's demo in
# an empty folder. It borrows this checkout's compiled dependencies, if there are any.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset LIBTORCH LD_LIBRARY_PATH

git clone --quiet "$root" "$work/clone"
cd "$work/clone"
mkdir target
[[ ! -d $root/target/release ]] || cp -a "$root/target/release" target/

make dist
python3 -m venv "$work/wheel"
"$work/wheel/bin/pip" install --quiet --no-compile target/dist/*.whl

# The README's own line.
line=$(grep -m 1 'cargo install' README.md)
CARGO_INSTALL_ROOT=$work/cargo CARGO_TARGET_DIR=$PWD/target bash -c "$line"

cd "$work"
rm -rf clone
for way in wheel cargo; do
  mkdir "empty-$way"
  (
    cd "empty-$way"
    PATH=$work/$way/bin:$PATH
    baton doctor | tee doctor.txt
    [[ $way != wheel ]] || grep -q "loaded in $work/wheel/" doctor.txt
    [[ $way != wheel ]] || python3 "$root/integration-tests/gpu/pytorch_model.py" language cpu
    baton demo --json >demo.json
    python3 -c 'import json, sys; sys.exit(json.load(sys.stdin)["metrics"]["t2v_metrics"]["R1"] < 50)' <demo.json
    baton report baton-demo
    baton bench baton-demo/config.json --processes 2 --updates 1
  )
  echo "The $way install works"
done

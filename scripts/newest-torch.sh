#!/usr/bin/env bash
# newest-torch.sh COMMAND...: runs it in target/newest, a copy of the checkout that is set to the
# newest torch. Cargo reads one lock file in a workspace, and that can hold only one version of tch.
set -euo pipefail

NEWEST=2.16
root=$(cd "$(dirname "$0")/.." && pwd)
copy=$root/target/newest

mkdir -p "$copy"
find "$copy" -mindepth 1 -maxdepth 1 ! -name target -exec rm -rf {} +
# The files keep their times, so cargo compiles only what has changed.
git -C "$root" ls-files -z --cached --others --exclude-standard |
  tar -C "$root" -c --format=posix --null --files-from=- --ignore-failed-read | tar -C "$copy" -x
cd "$copy"
mv Cargo.newest.lock Cargo.lock
sed -i -E "s/(torch|torch==|^TORCH = \")2\.[0-9]+/\1$NEWEST/" python/pyproject.toml python/baton/_version.py
exec "$@"

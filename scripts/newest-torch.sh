#!/usr/bin/env bash
# newest-torch.sh COMMAND...: runs it in target/newest, a copy of the checkout that is set to the
# newest torch. Cargo reads one lock file in a workspace, and that can hold only one version of tch.
set -euo pipefail

NEWEST=2.16
# The oldest Python that it runs on.
PYTHON=3.11
root=$(cd "$(dirname "$0")/.." && pwd)
copy=$root/target/newest

mkdir -p "$copy"
exec 9>"$copy.lock"
flock 9
# What git ignores there stays: builds, runs and the path of libtorch.
tracked() { git -C "$root" ls-files -z --cached --others --exclude-standard; }
tracked | cut -z -d / -f 1 | sort -zu | (cd "$copy" && xargs -0 rm -rf --)
# Files and folders keep their times, so cargo compiles only what has changed.
tracked | tar -C "$root" -c --format=posix --null --files-from=- --ignore-failed-read | tar -C "$copy" -x
cd "$copy"
find . -path ./target -prune -o -type d -exec touch -c -r "$root/{}" {} ';' 2>/dev/null
mv Cargo.newest.lock Cargo.lock
sed -i -E "s/(torch|torch==|^TORCH = \")2\.[0-9]+/\1$NEWEST/" python/pyproject.toml python/baton/_version.py
sed -i "s/^requires-python = .*/requires-python = \">=$PYTHON\"/" python/pyproject.toml
export LIBTORCH=${LIBTORCH_NEWEST:-}
[[ -n $LIBTORCH ]] || unset LIBTORCH
# The lock is this shell's alone, so a daemon that the command leaves does not hold it.
"$@" 9>&-

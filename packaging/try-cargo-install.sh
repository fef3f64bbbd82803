#!/usr/bin/env bash
# Installs the last commit with the README's line from a clone, deletes the clone, and runs the demo
# in an empty folder. It borrows this checkout's compiled dependencies, if there are any.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset LIBTORCH LD_LIBRARY_PATH

git clone --quiet "$root" "$work/clone"
cd "$work/clone"
mkdir target
[[ ! -d $root/target/release ]] || cp -a "$root/target/release" target/
CARGO_INSTALL_ROOT=$work/cargo CARGO_TARGET_DIR=$PWD/target bash -c "$(grep -m 1 'cargo install' README.md)"

cd "$work"
rm -rf clone
PATH=$work/cargo/bin:$PATH "$root/packaging/try-command.sh"
echo "cargo install works"

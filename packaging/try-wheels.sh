#!/usr/bin/env bash
# try-wheels.sh WHEEL...: installs each with pip in fresh Debian roots that have no FFmpeg and no
# compiler, and runs the demo and the README's Python example there. It needs root.
set -euo pipefail

read -ra releases <<<"${DEBIAN_RELEASES:-bookworm trixie}"
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT

# Runs a script in the root, with a clean environment. The mounts end with it.
inside() {
  unshare --mount sh -ec 'for it in proc sys dev; do mount --rbind /$it "$0/$it"; done
    exec chroot "$0" env -i HOME=/root PATH=/trial/venv/bin:/usr/bin bash -o pipefail -euc "$1"' "$debian" "$1"
}

for release in "${releases[@]}"; do
  debian=$work/$release
  debootstrap --variant=minbase --include=python3-venv,ca-certificates "$release" "$debian" >"$work/log" ||
    { tail "$work/log"; exit 1; }
  # pip there gets this system's certificates and settings.
  cp --parents /etc/ssl/certs/ca-certificates.crt "$debian"
  [[ ! -f /etc/pip.conf ]] || cp /etc/pip.conf "$debian/etc"
  unwanted=$(find "$debian/usr" -name cc -o -name gcc -type l -o -name 'libavcodec*')
  [[ -z $unwanted ]] || { echo "error: this root has $unwanted" >&2; exit 1; }

  for wheel in "$@"; do
    mkdir "$debian/trial"
    cp "$wheel" "$root/packaging/try-command.sh" "$debian/trial"
    grep '^transformers' "$root/scripts/python-tools.txt" >"$debian/trial/requirements.txt"
    sed -n '/^```python/,/^```$/{/^```/!p}' "$root/README.md" >"$debian/trial/example.py"
    inside 'cd /trial
      python3 -m venv venv
      venv/bin/pip install --quiet --no-compile ./*.whl
      ./try-command.sh
      venv/bin/python -c "import baton, huggingface_hub, safetensors.torch"
      venv/bin/pip install --quiet --no-compile -r requirements.txt
      venv/bin/python example.py | tee losses
      python3 -c "first, *_, last = map(float, open(\"losses\")); assert last < first"'
    rm -rf "$debian/trial"
    echo "$(basename "$wheel") works on Debian $release"
  done
  rm -rf --one-file-system "$debian"
done

#!/usr/bin/env bash
# Installs what a build needs and is missing: system packages and libtorch. Then records where
# libtorch is in .cargo/config.toml, so that plain cargo commands work.
set -euo pipefail

TORCH_VERSION=2.11.0
root=$(cd "$(dirname "$0")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/baton

fail() {
  printf 'error: %s\n' "$1" >&2
  exit 1
}

install_system_packages() {
  local wanted=(g++ clang libclang-dev pkg-config ca-certificates
    libavcodec-dev libavformat-dev libavutil-dev libswscale-dev "$@")
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu; the build needs the equivalents of: ${wanted[*]}" >&2
    return
  fi
  python3 -m pip --version >/dev/null 2>&1 || wanted+=(python3-pip)

  local missing=() package
  for package in "${wanted[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  local as_root=()
  if ((EUID != 0)); then
    sudo -n true 2>/dev/null || fail "system packages are missing. Run this, then try again:
  sudo apt-get update && sudo apt-get install -y ${missing[*]}"
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# Sets LIBTORCH to a copy in the user's cache. The PyPI wheel holds the libraries and headers. On
# a CPU it needs only two of its dependencies; with all of them it serves CUDA.
install_libtorch() {
  local flavour=cpu size="1.2 GB"
  local wheels=(--no-deps "torch==$TORCH_VERSION"
    nvidia-cuda-cupti==13.0.85 nvidia-cuda-runtime==13.0.96)
  if nvidia-smi -L >/dev/null 2>&1; then
    flavour=cuda size="5 GB" wheels=("torch==$TORCH_VERSION")
  fi
  local folder=$cache/libtorch-$TORCH_VERSION-$flavour
  if [[ ! -d $folder ]]; then
    echo "Installing libtorch $TORCH_VERSION ($flavour, $size) into $folder" >&2
    mkdir -p "$cache"
    partial=$(mktemp -d "$folder.XXXXXX")
    trap 'rm -rf "$partial"' EXIT
    python3 -m pip install --quiet --no-compile --no-cache-dir --target "$partial/wheels" \
      "${wheels[@]}" || fail "pip could not install libtorch; it needs Python 3.10 or newer.
Or set LIBTORCH to a libtorch $TORCH_VERSION that you already have."
    mv -T "$partial/wheels" "$folder"
  fi
  LIBTORCH=$folder/torch
}

check_libtorch() {
  [[ -f $LIBTORCH/lib/libtorch_cpu.so ]] ||
    fail "LIBTORCH is $LIBTORCH, which has no lib/libtorch_cpu.so. Correct it or unset it."
  grep -qsF "\"$TORCH_VERSION\"" "$LIBTORCH"/include/torch/{headeronly,csrc/api/include/torch}/version.h ||
    fail "LIBTORCH is $LIBTORCH, which is not libtorch $TORCH_VERSION. Correct it or unset it."
}

record_libtorch() {
  mkdir -p "$root/.cargo"
  printf "# Written by scripts/setup.sh.\n[env]\nLIBTORCH = '%s'\n" "$(realpath "$LIBTORCH")" \
    >"$root/.cargo/config.toml"
}

command -v cargo >/dev/null || fail "Rust is not installed; see https://rustup.rs"
install_system_packages "$@"
[[ -n ${LIBTORCH:-} ]] || install_libtorch
check_libtorch
record_libtorch

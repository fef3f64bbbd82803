#!/usr/bin/env bash
# Installs what a build needs and is missing: system packages and libtorch. Then records where
# libtorch is in .cargo/config.toml, so that plain cargo commands work, and prints that path.
set -euo pipefail

# What the `nccl` feature needs beyond the dependencies of torch.
NCCL_HEADERS=(nvidia-cuda-crt nvidia-cuda-cccl)
# Each of these packages has a service of its own name.
DAEMONS=(munge slurmctld slurmd)
root=$(cd "$(dirname "$0")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/baton
torch=$("$root/scripts/torch-version.sh")
constraints=$root/scripts/torch-$torch.txt
TORCH_VERSION=$(sed -n 's/^torch==//p' "$constraints")

fail() {
  printf 'error: %s\n' "$1" >&2
  exit 1
}

at_least() {
  [[ $(printf '%s\n' "$1" "$2" | sort -V | head -n 1) == "$1" ]]
}

check_rust() {
  local needed
  needed=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/Cargo.toml")
  command -v cargo >/dev/null || fail "Rust is not installed; see https://rustup.rs"
  at_least "$needed" "$(rustc -V | cut -d ' ' -f 2)" ||
    fail "Baton needs Rust $needed or newer. Run \`rustup update\`, or see https://rustup.rs"
}

# The wheel has kernels for compute capability 7.5 and later, and needs a driver for CUDA 13.
check_gpu() {
  local driver capability
  IFS=', ' read -r driver capability \
    < <(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader) || true
  at_least 580 "$driver" && at_least 7.5 "$capability" ||
    fail "this GPU (driver $driver, compute capability $capability) cannot run the default libtorch,
which needs driver 580 and capability 7.5. Set LIBTORCH to a libtorch $TORCH_VERSION for CUDA 12, or
set CUDA_VISIBLE_DEVICES= (empty) to use the CPU."
}

has_header() {
  "${CXX:-c++}" -E -x c++ - <<<"#include <$1>" >/dev/null 2>&1
}

# Tells whether the build will find what a package gives elsewhere, as in a module or a conda environment.
is_provided() {
  case $1 in
    g++) command -v "${CXX:-c++}" ;;
    libclang-dev) compgen -G "${LIBCLANG_PATH:-/nowhere}/libclang*.so*" || [[ -f ${LIBCLANG_PATH:-} ]] ;;
    libgloo-dev) has_header gloo/context.h ;;
    libav*-dev | libswscale-dev) [[ -d ${FFMPEG_DIR:-/nowhere}/include/${1%-dev} ]] || pkg-config --exists "${1%-dev}" ;;
    ca-certificates) [[ -f ${SSL_CERT_FILE:-} ]] ;;
    python3-pip) [[ -n ${LIBTORCH:-} ]] ;;
    python3-venv) python3 -c 'import ensurepip' ;;
    *) type -P "$1" ;;
  esac >/dev/null 2>&1
}

# On a terminal, sudo may ask for a password.
may_sudo() {
  command -v sudo >/dev/null || return 1
  sudo -n true 2>/dev/null && return
  [[ -t 0 && -t 2 ]] && echo "Installing $1 needs root" >&2 && sudo -v
}

install_system_packages() {
  local wanted=(g++ clang libclang-dev pkg-config ca-certificates libgloo-dev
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
    local needed=()
    for package in "${missing[@]}"; do
      is_provided "$package" || needed+=("$package")
    done
    ((${#needed[@]})) || return 0
    missing=("${needed[@]}")
    may_sudo "${missing[*]}" || fail "system packages are missing. Run this, or ask an administrator to, then try again:
  sudo apt-get update && sudo apt-get install -y ${missing[*]}
Copies of your own will also do; see \"Without root\" in docs/install.md."
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}"

  # Debian enables the daemons that it installs, but the tests start their own.
  command -v systemctl >/dev/null || return 0
  for package in "${missing[@]}"; do
    [[ " ${DAEMONS[*]} " == *" $package "* ]] || continue
    "${as_root[@]}" systemctl --quiet disable "$package"
    [[ ! -d /run/systemd/system ]] || "${as_root[@]}" systemctl stop "$package"
  done
}

# Sets LIBTORCH to a copy in the user's cache. The PyPI wheel holds the libraries and headers. On
# a CPU it needs only two of its dependencies; with all of them it serves CUDA.
install_libtorch() {
  local flavour=cpu size="1.2 GB"
  local wheels=(--no-deps torch nvidia-cuda-cupti nvidia-cuda-runtime)
  if [[ -n ${CUDA_VISIBLE_DEVICES-all} ]] && nvidia-smi -L >/dev/null 2>&1; then
    check_gpu
    flavour=cuda size="5 GB" wheels=(torch "${NCCL_HEADERS[@]}")
  fi
  local folder=$cache/libtorch-$TORCH_VERSION-$flavour
  if [[ ! -d $folder ]]; then
    local python
    python=$(sed -n 's/^requires-python = ">=\(.*\)"/\1/p' "$root/python/pyproject.toml")
    at_least "$python" "$(python3 -V | cut -d ' ' -f 2)" ||
      fail "fetching libtorch $TORCH_VERSION needs Python $python or newer. Or set LIBTORCH to a copy of it."
    echo "Installing libtorch $TORCH_VERSION ($flavour, $size) into $folder" >&2
    mkdir -p "$cache"
    partial=$(mktemp -d "$folder.XXXXXX")
    trap 'rm -rf "$partial"' EXIT
    # /tmp may be too small to unpack into.
    TMPDIR=$partial python3 -m pip install --quiet --no-compile --no-cache-dir \
      --constraint "$constraints" --target "$partial/wheels" "${wheels[@]}" ||
      fail "pip could not install libtorch. Try again, or set LIBTORCH to a libtorch $TORCH_VERSION."
    mv -T "$partial/wheels" "$folder"
  fi
  LIBTORCH=$folder/torch
}

check_libtorch() {
  [[ $LIBTORCH == /* ]] || fail "LIBTORCH must be an absolute path, not $LIBTORCH"
  [[ -f $LIBTORCH/lib/libtorch_cpu.so ]] ||
    fail "LIBTORCH is $LIBTORCH, which has no lib/libtorch_cpu.so. Correct it or unset it."
  grep -qsF "\"$torch." "$LIBTORCH"/include/torch/{headeronly,csrc/api/include/torch}/version.h ||
    fail "LIBTORCH is $LIBTORCH, which is not libtorch $torch. Correct it or unset it."
}

# The file is replaced in one step, since a cargo may be reading it.
record_libtorch() {
  local config=$root/.cargo/config.toml
  mkdir -p "$root/.cargo"
  printf "# Written by scripts/setup.sh.\n[env]\nLIBTORCH = '%s'\n" "$LIBTORCH" >"$config.$$"
  mv "$config.$$" "$config"
}

check_rust
install_system_packages "$@" >&2
[[ -n ${LIBTORCH:-} ]] || install_libtorch >&2
check_libtorch
record_libtorch
echo "$LIBTORCH"

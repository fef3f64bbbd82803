#!/usr/bin/env bash
# wheel.sh PROGRAM FOLDER: builds the wheel around a built `baton`, into FOLDER.
# maturin and auditwheel must be on PATH.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
ffmpeg=$("$root/packaging/ffmpeg.sh")
built=$root/python/baton_cli/built
plain=$(mktemp -d)
trap 'rm -rf "$built" "$plain"' EXIT

# auditwheel would take any other FFmpeg that it finds, which may be under the GPL.
for library in $(patchelf --print-needed "$1" | grep -E '^lib(av|sw)'); do
  [[ -f $ffmpeg/lib/$library ]] && continue
  echo "error: $1 needs $library, which is not the system's FFmpeg. Build it without FFMPEG_DIR and PKG_CONFIG_PATH" >&2
  exit 1
done

rm -rf "$built" && mkdir "$built"
cp -r "$ffmpeg/licenses" "$built"
cp "$root/LICENSE" "$built/licenses/Baton.txt"
python3 "$root/packaging/crate_licenses.py" >"$built/licenses/Rust-crates.txt"
strip -o "$built/baton" "$1"
# The build's own libtorch must not stand in for the one that pip installs.
patchelf --remove-rpath "$built/baton"

# maturin would repair only the library, and would copy libtorch into the wheel.
maturin build --manifest-path "$root/python/Cargo.toml" --release --locked \
  --auditwheel skip --compatibility linux --out "$plain"
# This copies FFmpeg in, and fails if any file needs a newer system than Ubuntu 22.04.
LD_LIBRARY_PATH=$ffmpeg/lib auditwheel repair --strip --plat "${WHEEL_PLATFORM:-manylinux_2_35_x86_64}" --only-plat \
  --exclude 'libtorch*' --exclude 'libc10*' --wheel-dir "$2" "$plain"/*.whl

"""Lays out the GPU bundle, and fails if it is too large.

Usage: gpu_bundle.py BUILD FOLDER, where BUILD has `baton`, `examples/gpu-check` and `libbaton_python.so`
"""

import lzma
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
MOST_MIB = 55
# These keep their places, so that the scripts find them as they do in a checkout.
FILES = [
    "configs/*-tiny.json",
    "configs/bench-*.json",
    "benchmarks/*.py",
    "benchmarks/text/*/*",
    "integration-tests/fixtures/tiny.json",
    "integration-tests/fixtures/golden/text/*",
]
# These go to the top, which makes the folder a program for Python.
SUITE = REPOSITORY / "integration-tests/gpu"


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def version() -> str:
    describe = ["git", "-C", str(REPOSITORY), "describe", "--always", "--dirty"]
    commit = subprocess.run(describe, capture_output=True, text=True, check=False).stdout.strip()
    return commit or "of no known commit"


def lay_out(folder: Path, build: Path) -> None:
    shutil.copytree(output_of(REPOSITORY / "packaging/ffmpeg.sh").strip(), folder)
    copy(REPOSITORY / "LICENSE", folder / "licenses/Baton.txt")
    crates = output_of(sys.executable, REPOSITORY / "packaging/crate_licenses.py")
    (folder / "licenses/Rust-crates.txt").write_text(crates)
    # Without its links to the other pages, which stay behind.
    manual = (REPOSITORY / "docs/gpu-bundle.md").read_text()
    (folder / "README.md").write_text(re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", manual))
    (folder / "VERSION").write_text(version() + "\n")
    for file in (file for pattern in FILES for file in REPOSITORY.glob(pattern)):
        copy(file, folder / file.relative_to(REPOSITORY))
    for file in SUITE.rglob("*.py"):
        copy(file, folder / file.relative_to(SUITE))
    with tempfile.TemporaryDirectory() as root:
        ignored = shutil.ignore_patterns("__pycache__")
        package = shutil.copytree(REPOSITORY / "python/baton", Path(root, "baton"), ignore=ignored)
        output_of("strip", "-o", package / "_native.abi3.so", build / "libbaton_python.so")
        shutil.make_archive(str(folder / "python"), "xztar", root, "baton")
    (folder / "bin").mkdir()
    for program in (build / "baton", build / "examples/gpu-check"):
        output_of("strip", "-o", folder / "bin" / program.name, program)
        # The build's own libtorch must not stand in for that of the Python that runs the bundle.
        output_of("patchelf", "--set-rpath", "$ORIGIN/../lib", folder / "bin" / program.name)
    check = folder / "bin/gpu-check"
    check.with_suffix(".xz").write_bytes(lzma.compress(check.read_bytes()))
    check.unlink()


def main() -> None:
    build, folder = map(Path, sys.argv[1:])
    if (folder / "licenses").exists():
        shutil.rmtree(folder)
    lay_out(folder, build)
    mib = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 2**20
    if mib > MOST_MIB:
        sys.exit(f"error: {folder} takes {mib:.1f} MiB, and may take {MOST_MIB}")
    print(f"{folder} takes {mib:.1f} MiB. To run it: python3 {folder} --help")


if __name__ == "__main__":
    main()

"""Packs a built program as a wheel, with the Python package whose library is beside it.

Usage: pack.py PROGRAM FOLDER
"""

import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
PACKAGE = "baton_cli"


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def lay_out_package(root: Path, build: Path) -> None:
    """Its library finds libtorch already loaded, since the package imports torch first."""
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(REPOSITORY / "python/baton", root / "baton", ignore=ignored)
    output_of("strip", "-o", package / "_native.abi3.so", build / "libbaton_python.so")


def lay_out(root: Path, program: Path) -> None:
    manifest = (REPOSITORY / "Cargo.toml").read_text()
    version = manifest.split('\nversion = "')[1].split('"')[0]
    package, about = root / PACKAGE, root / f"baton-{version}.dist-info"
    package.mkdir()
    about.mkdir()
    shutil.copy(REPOSITORY / "packaging/launcher.py", package / "__init__.py")
    shutil.copy(REPOSITORY / "LICENSE", about)
    output_of("strip", "-o", package / "baton", program)
    # The build's own libtorch must not stand in for the one that pip installs.
    output_of("patchelf", "--set-rpath", "$ORIGIN/../torch/lib", package / "baton")
    lay_out_package(root, program.parent)
    files = {
        "METADATA": [
            "Metadata-Version: 2.1",
            "Name: baton",
            f"Version: {version}",
            "Summary: Trains models through a pipeline of devices",
            "License: MIT",
            "Requires-Python: >=3.10",
            "Requires-Dist: torch==2.11.0",
        ],
        "WHEEL": [
            "Wheel-Version: 1.0",
            "Generator: pack.py",
            "Root-Is-Purelib: false",
            f"Tag: cp310-abi3-linux_{platform.machine()}",
        ],
        "entry_points.txt": ["[console_scripts]", f"baton = {PACKAGE}:main"],
    }
    for name, lines in files.items():
        (about / name).write_text("\n".join(lines) + "\n")


def main() -> None:
    program, folder = map(Path, sys.argv[1:])
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as root:
        lay_out(Path(root), program)
        subprocess.run([sys.executable, "-m", "wheel", "pack", root, "-d", folder], check=True)
    needed = output_of("patchelf", "--print-needed", program).split()
    of_system = [name for name in needed if not name.startswith(("libtorch", "libc10"))]
    print("It needs these system libraries:", *of_system)


if __name__ == "__main__":
    main()

"""With the wrong torch, the import and the command say which wheel to take."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from baton._version import TORCH, WHEELS
from support import REPOSITORY

(OTHER,) = set(WHEELS) - {TORCH}


def test_the_wheel_has_the_crates_version() -> None:
    (version,) = re.findall(r'\nversion = "(.*)"', (REPOSITORY / "Cargo.toml").read_text())
    assert (
        f'version = "{version}+torch{TORCH}"' in (REPOSITORY / "python/pyproject.toml").read_text()
    )


@pytest.mark.parametrize("program", ["import baton", "import baton_cli; baton_cli.main()"])
@pytest.mark.parametrize(
    "found, library, advice",
    [
        (f"{OTHER}.1+cu130", "cuda", f"Install the wheel `baton-*+torch{OTHER}-*.whl`"),
        (f"{OTHER}.0+cpu", "cpu", f"Install the wheel `baton-*+torch{OTHER}-*.whl`"),
        ("2.1.2", "cuda", "There are wheels for torch 2.11 and 2.16"),
        (f"{TORCH}.0+cpu", "cpu", "needs a torch with CUDA"),
    ],
)
def test_another_torch_is_refused(
    tmp_path: Path, program: str, found: str, library: str, advice: str
) -> None:
    for package in ["baton", "baton_cli"]:
        shutil.copytree(REPOSITORY / "python" / package, tmp_path / package)
    (tmp_path / "baton_cli/built").mkdir(exist_ok=True)
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / f"torch/lib/libtorch_{library}.so").touch()
    for file in ["__init__.py", "version.py"]:
        (tmp_path / "torch" / file).write_text(f"__version__ = {found!r}")
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and found in done.stderr and advice in done.stderr
    if not found.startswith(f"{TORCH}."):
        assert f"needs torch {TORCH}, and {found} is installed" in done.stderr

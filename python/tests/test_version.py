"""With the wrong torch, the import and the command say which wheel to take."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from baton._version import TORCH, WHEELS
from support import REPOSITORY

(OTHER,) = set(WHEELS) - {TORCH}


@pytest.mark.parametrize("program", ["import baton", "import baton_cli; baton_cli.main()"])
@pytest.mark.parametrize(
    "found, advice",
    [(f"{OTHER}.1+cu130", f"`baton-*+torch{OTHER}-*.whl`"), ("2.1.2", "torch 2.11 and 2.16")],
)
def test_another_torch_is_refused(tmp_path: Path, program: str, found: str, advice: str) -> None:
    (tmp_path / "torch").mkdir()
    for file in ["__init__.py", "version.py"]:
        (tmp_path / "torch" / file).write_text(f"__version__ = {found!r}")
    modules = {"PYTHONPATH": f"{tmp_path}:{REPOSITORY / 'python'}"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | modules, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert f"needs torch {TORCH}, and {found} is installed" in done.stderr
    assert advice in done.stderr

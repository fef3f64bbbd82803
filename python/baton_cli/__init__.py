"""The `baton` script of the wheel. It gives way to the program, with torch's libraries in reach.

It is a package of its own because importing `baton` imports torch, which takes seconds.
"""

import importlib.util
import os
import runpy
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent


def main() -> None:
    version = runpy.run_path(str(PACKAGE.with_name("baton") / "_version.py"))
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit(f"error: Baton needs torch. Run `pip install 'torch=={version['TORCH']}.*'`")
    torch = Path(spec.origin).parent
    try:
        version["check"](runpy.run_path(str(torch / "version.py"))["__version__"], str(torch))
    except ImportError as error:
        sys.exit(f"error: {error}")
    folders = [str(torch / "lib"), os.environ.get("LD_LIBRARY_PATH", "")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    os.environ.setdefault("BATON_PYTHON", sys.executable)
    os.execv(PACKAGE / "built/baton", ["baton", *sys.argv[1:]])

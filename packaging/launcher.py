"""The `baton` script of the wheel. It gives way to the program, with torch's libraries in reach."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

PROGRAM = Path(__file__).with_name("baton")


def main() -> None:
    # Importing torch would take seconds.
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        sys.exit("error: Baton needs torch. Run `pip install torch==2.11.0`")
    folders = [str(Path(torch.origin).with_name("lib")), os.environ.get("LD_LIBRARY_PATH", "")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    os.environ.setdefault("BATON_PYTHON", sys.executable)
    if sys.argv[1:2] == ["doctor"]:
        name_missing_libraries()
    os.execv(PROGRAM, ["baton", *sys.argv[1:]])


def name_missing_libraries() -> None:
    """Without them the program cannot start, and so cannot say this itself."""
    listing = subprocess.run(["ldd", PROGRAM], capture_output=True, text=True, check=False)
    missing = [line.strip() for line in listing.stdout.splitlines() if "not found" in line]
    if missing:
        found = "\n  ".join(missing)
        sys.exit(
            f"error: the program lacks system libraries:\n  {found}\n"
            "Install FFmpeg, as with `sudo apt-get install ffmpeg`. If they are still missing, "
            "the wheel was built for another release of Linux: run `make dist` on this one"
        )

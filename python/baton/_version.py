"""The version of torch that the native library and the command fit."""

from pathlib import Path

TORCH = "2.11"
# There is a wheel for each of these.
WHEELS = ("2.11", "2.16")


def check(found: str, folder: str) -> None:
    """With another version, the library would fail to load for want of a symbol, or crash. `folder` is
    torch's."""
    is_wheel = (Path(__file__).parent.with_name("baton_cli") / "built").is_dir()
    minor = ".".join(found.split(".")[:2])
    if minor != TORCH:
        if minor in WHEELS:
            other = f"Install the wheel `baton-*+torch{minor}-*.whl`"
        else:
            other = f"There are wheels for torch {' and '.join(WHEELS)}. Install one of them"
        raise ImportError(
            f"this build of Baton needs torch {TORCH}, and {found} is installed. "
            f"{other}, or run `pip install 'torch=={TORCH}.*'`"
        )
    if is_wheel and not Path(folder, "lib/libtorch_cuda.so").exists():
        raise ImportError(
            f"Baton's wheel needs a torch with CUDA, even where there is no GPU, and {found} has none. "
            f"Run `pip install --force-reinstall 'torch=={TORCH}.*'`"
        )

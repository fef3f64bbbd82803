"""The version of torch that the native library and the command fit."""

TORCH = "2.11"
# There is a wheel for each of these.
WHEELS = ("2.11", "2.16")


def check(found: str) -> None:
    """With another version, the library would fail to load for want of a symbol, or crash."""
    minor = ".".join(found.split(".")[:2])
    if minor == TORCH:
        return
    if minor in WHEELS:
        other = f"Install the wheel `baton-*+torch{minor}-*.whl`"
    else:
        other = f"There are wheels for torch {' and '.join(WHEELS)}. Install one of them"
    raise ImportError(
        f"this build of Baton needs torch {TORCH}, and {found} is installed. "
        f"{other}, or run `pip install 'torch=={TORCH}.*'`"
    )

"""The version of torch that the native library fits."""

TORCH = "2.11"


def check(found: str) -> None:
    """With another version, the library would fail to load for want of a symbol, or crash."""
    if found.split(".")[:2] != TORCH.split("."):
        raise ImportError(
            f"this build of Baton needs torch {TORCH}, and {found} is installed. "
            f"Run `pip install 'torch=={TORCH}.*'`"
        )

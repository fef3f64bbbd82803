"""The one exception of Baton's own."""


class CaptureError(ValueError):
    """Baton cannot run this model as eager PyTorch would. The message says where, and what to do."""


def place(module: str | None) -> str:
    """Names a module by its path. The model itself has the empty one, and the loss function none."""
    if module is None:
        return "the loss function"
    return f"`{module}`" if module else "the model's own `forward`"

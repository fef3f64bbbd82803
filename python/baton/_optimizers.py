"""Descriptions of optimizers. The runtime takes the steps, on the devices that own the weights."""

import fnmatch
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

Params = Iterable[Tensor | str | Mapping[str, Any]]


class Optimizer:
    """Holds what all optimizers share.

    `params` is as in `torch.optim`: parameters, and groups with their own `lr` and `weight_decay`. A
    pattern such as `"*.bias"` stands for the parameters of those names that no earlier group has. By
    default it has all, and one that it leaves out does not train.

    `lr_lambda` maps the number of steps taken to a factor on every rate, as in `LambdaLR`.
    `max_grad_norm` clips the norm of all gradients together, as `clip_grad_norm_` does.
    """

    def __init__(
        self,
        rule: dict[str, Any],
        params: Params | None,
        lr: float,
        weight_decay: float,
        lr_lambda: Callable[[int], float] | None,
        max_grad_norm: float | None,
    ) -> None:
        if isinstance(params, int | float | Tensor | str):
            raise TypeError("`params` is a list of parameters or of groups. Give a rate as `lr=`")
        entries = ["*"] if params is None else list(params)
        groups = [it if isinstance(it, Mapping) else {"params": [it]} for it in entries]
        self._groups = []
        for group in groups or [{"params": []}]:
            if "params" not in group or group.keys() - {"params", "lr", "weight_decay"}:
                raise ValueError(
                    f"a group has `params`, and may have `lr` and `weight_decay`, not {list(group)}"
                )
            members = group["params"]
            members = [members] if isinstance(members, Tensor | str) else list(members)
            rate = _number("lr", group.get("lr", lr))
            decay = _number("weight_decay", group.get("weight_decay", weight_decay))
            self._groups.append((members, rate, decay))
        self._peak = max(rate for _, rate, _ in self._groups)
        self._rule, self._lr_lambda = rule, lr_lambda
        self._limit = None if max_grad_norm is None else _number("max_grad_norm", max_grad_norm)
        if self._limit == 0:
            raise ValueError("`max_grad_norm` must be above 0. Leave it out for no clipping")

    def _rate(self, steps_taken: int) -> float:
        factor = 1.0 if self._lr_lambda is None else self._lr_lambda(steps_taken)
        return self._peak * _number(f"lr_lambda({steps_taken})", factor)

    def _description(self, model: nn.Module, *, scales_the_loss: bool) -> dict[str, Any]:
        """Returns what `src/optimizer.rs` reads."""
        first_names = {id(weight): name for name, weight in model.named_parameters()}
        named = model.named_parameters(remove_duplicate=False)
        aliases = {name: first_names[id(weight)] for name, weight in named}
        groups: dict[str, tuple[float, float]] = {}
        for members, rate, decay in self._groups:
            for member in members:
                if isinstance(member, str):
                    names = [aliases[name] for name in fnmatch.filter(aliases, member)]
                    if not names:
                        raise ValueError(f"no parameter's name matches the optimizer's {member!r}")
                elif id(member) in first_names:
                    names = [first_names[id(member)]]
                else:
                    raise ValueError(
                        "the optimizer has something that is no parameter of the model"
                    )
                for name in names:
                    groups.setdefault(name, (rate / (self._peak or 1), decay))
        return {
            "rule": self._rule,
            "max_grad_norm": self._limit,
            "scales_the_loss": scales_the_loss,
            "groups": groups,
        }


class AdamW(Optimizer):
    """Takes the steps of `torch.optim.AdamW`."""

    def __init__(
        self,
        params: Params | None = None,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        lr_lambda: Callable[[int], float] | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        rule = _adam(betas, eps, None)
        super().__init__(rule, params, lr, weight_decay, lr_lambda, max_grad_norm)


class LAMB(Optimizer):
    """Takes AdamW's steps, each parameter's times the norm of its weight over that of the step. That
    ratio is kept within `trust_ratio`."""

    def __init__(
        self,
        params: Params | None = None,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 1e-2,
        *,
        trust_ratio: tuple[float, float] = (0.01, 10.0),
        lr_lambda: Callable[[int], float] | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        least, most = (_number("trust_ratio", limit) for limit in trust_ratio)
        if least > most:
            raise ValueError(f"`trust_ratio` is the least and then the most, not {trust_ratio}")
        rule = _adam(betas, eps, (least, most))
        super().__init__(rule, params, lr, weight_decay, lr_lambda, max_grad_norm)


class SGD(Optimizer):
    """Takes the steps of `torch.optim.SGD`, without dampening."""

    def __init__(
        self,
        params: Params | None = None,
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        lr_lambda: Callable[[int], float] | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        rule = {"sgd": {"momentum": _number("momentum", momentum), "nesterov": bool(nesterov)}}
        super().__init__(rule, params, lr, weight_decay, lr_lambda, max_grad_norm)


def _adam(betas: tuple[float, float], eps: float, trust_ratio: object) -> dict[str, Any]:
    first, second = (_number("betas", beta, below=1) for beta in betas)
    rule = {"betas": [first, second], "eps": _number("eps", eps), "trust_ratio": trust_ratio}
    return {"adam": rule}


def _number(name: str, value: Any, below: float = math.inf) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__") or not 0 <= value < below:
        limit = "" if below == math.inf else f" and below {below}"
        raise ValueError(f"`{name}` must be a number from 0{limit}, not {value!r}")
    return float(value)

"""The numbers of the code that a GPU takes, on a CPU that stands in for one."""

import logging.handlers
from typing import Any

import torch
import torch.nn.functional as F
from support import assert_same_bits, class_loss, net, pipeline, points, python
from torch import Tensor


def test_graphs_replay_every_random_operator_with_the_same_bits() -> None:
    python(__file__, BATON_REHEARSE_GPU="1")


def noisy(x: Tensor) -> Tensor:
    rows = F.dropout(x, 0.2).view(-1, 1, 2, 4)
    attended = F.scaled_dot_product_attention(rows, rows, rows, dropout_p=0.3).flatten(1)
    return attended * torch.bernoulli(x.detach().sigmoid()) + torch.randn_like(x)


def trained(**options: Any) -> dict[str, Tensor]:
    with pipeline(net(noisy, noisy), points(8), class_loss, micro_batches=4, **options) as pipe:
        for update in range(3):
            pipe.step(points(8, seed=update))
        return pipe.state_dict()


if __name__ == "__main__":
    warnings = logging.handlers.BufferingHandler(100)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("baton").addHandler(warnings)
    plain = trained(devices=["cpu"])
    assert_same_bits(trained(cuda_graphs=True), plain)
    assert [record.getMessage() for record in warnings.buffer] == []
    assert not torch.equal(trained(cuda_graphs=True, seed=1)["head.bias"], plain["head.bias"])

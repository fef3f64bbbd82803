"""Drops an attention mask wherever a micro-batch's is causal or hides nothing.

A capture always has the whole mask, which rules out FlashAttention. So the host looks at each
micro-batch's, as an eager model does, and tells the layers its kind.
"""

from collections.abc import Collection
from enum import IntEnum

import torch
from torch import Tensor

from ._graph import Graph, Node, aten

MASK_PREFIX = "mask:"

# With more distinct masks than this, the host's time for them would outweigh the gain.
_MOST_MASKS = 4
# Below this, an added mask leaves a probability of exactly zero.
_HIDDEN = -1e4


class MaskKind(IntEnum):
    OPEN = 1
    CAUSAL = 2
    GENERAL = 3


def mask_field(index: int) -> str:
    return f"{MASK_PREFIX}{index}"


def kind_of(mask: Tensor) -> MaskKind:
    seen = mask if mask.dtype == torch.bool else mask == 0
    if seen.all():
        return MaskKind.OPEN
    is_square = seen.dim() > 1 and seen.shape[-1] == seen.shape[-2] > 1
    if not is_square or not torch.equal(
        seen, seen.new_ones(seen.shape[-2:]).tril().expand_as(seen)
    ):
        return MaskKind.GENERAL
    is_sharp = mask.dtype == torch.bool or (seen | (mask <= _HIDDEN)).all()
    return MaskKind.CAUSAL if is_sharp else MaskKind.GENERAL


def make_optional(graph: Graph, joined: Collection[Node]) -> list[Node]:
    """Makes attention read its mask's kind from a size field, and returns the masks."""
    glue, users = graph.glue(), dict[Node, list[Node]]()
    for node in graph.nodes:
        if node.is_a(aten.scaled_dot_product_attention) and node not in joined:
            mask = node.named()["attn_mask"]
            if mask in glue and not node.named()["is_causal"]:
                users.setdefault(mask, []).append(node)
    if len(users) > _MOST_MASKS:
        return []
    for index, (mask, attentions) in enumerate(users.items()):
        field = Node("field", name=mask_field(index))
        kind = Node("size", [field, 1])
        is_general = Node("arithmetic", [kind, int(MaskKind.GENERAL)], name="eq")
        is_causal = Node("arithmetic", [kind, int(MaskKind.CAUSAL)], name="eq")
        optional = Node("same", [mask], mask.value, when=is_general)
        graph.nodes.insert(graph.nodes.index(attentions[0]), optional)
        graph.nodes[:0] = [field, kind, is_general, is_causal]
        for node in attentions:
            changed = {**node.named(), "attn_mask": optional, "is_causal": is_causal}
            node.arguments = list(changed.values())
    return list(users)

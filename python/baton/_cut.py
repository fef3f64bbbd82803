"""Cuts a graph into layers. The cut depends on the model alone, and never on the placement."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from torch import nn

from ._errors import CaptureError, place
from ._graph import LEAVES, WEIGHTS, Graph, Node, is_number
from ._writes import base_of, written_by

# A block is one call of a member of a list of modules: the member's path, and the call's key.
Block: TypeAlias = tuple[str, str]
Homes: TypeAlias = dict[Node, int]
# Layers are in the order of their keys. Each has a block's number, and then -1 for what is in front of
# that block, 0 for the block, or for what follows it the count and the numbers of the blocks upstream.
_Key: TypeAlias = tuple[int, int, tuple[int, ...]]

_LISTS = (nn.ModuleList, nn.Sequential)


@dataclass
class Layer:
    # A block's group is its list. Another layer is named for its largest weight, and the loss not at all.
    group: str | None
    block: Block | None = None
    # These modules run in the layer.
    modules: set[str] = field(default_factory=set)
    weights: list[str] = field(default_factory=list)


def block_lists(model: nn.Module, path: str = "") -> list[str]:
    """Returns the outermost lists of modules. In a list of unlike stages, it returns their own lists."""
    children = {f"{path}.{name}".lstrip("."): child for name, child in model.named_children()}
    inner = [found for at, child in children.items() for found in block_lists(child, at)]
    sizes = [sum(weight.numel() for weight in child.parameters()) for child in children.values()]
    if not isinstance(model, _LISTS) or not any(sizes):
        return inner
    lists = [part for child in children.values() for part in (child, *child.children())]
    has_stages = len(set(sizes)) > 1 and any(map(_repeats_blocks, lists))
    return inner if has_stages else [path]


def _repeats_blocks(module: nn.Module) -> bool:
    members = list(module.children()) if isinstance(module, _LISTS) else []
    is_alike = len(members) > 1 and len({type(member) for member in members}) == 1
    return is_alike and any(True for _ in members[0].children())


def block_of(node: Node, lists: Collection[str]) -> Block | None:
    members = (it for it in node.modules if it[0] and it[0].rpartition(".")[0] in lists)
    return next(members, None)


def copied_nodes(graph: Graph) -> set[Node]:
    """Returns the nodes that every layer computes for itself: glue, numbers, and the views through which
    a tensor is changed."""

    def is_a_view(node: Node) -> bool:
        is_plain = node.kind == "call" and not written_by(node)
        return node.is_written and is_plain and base_of(node) is not None

    copied = graph.glue()
    for node in graph.nodes:
        picks = node.kind == "item" and node.arguments[0] in copied
        if node.kind in LEAVES or is_number(node) or is_a_view(node) or picks:
            copied.add(node)
    return copied


def _sources(graph: Graph, copied: set[Node]) -> dict[Node, list[Node]]:
    """Returns what each node reads, through the nodes that are copied: weights, and other layers' nodes."""
    sources: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        found = (
            sources[it] if it in copied and it.kind not in WEIGHTS else [it] for it in node.inputs()
        )
        sources[node] = list(dict.fromkeys(source for some in found for source in some))
    return sources


def _anchor(node: Node) -> Node:
    """Returns the node with which this one must stay."""
    return (
        node.arguments[-1]
        if node.kind == "same"
        else node.arguments[0]
        if node.kind == "item"
        else node
    )


def cut(graph: Graph, lists: Collection[str], loss: Collection[Node]) -> tuple[list[Layer], Homes]:
    """Returns the layers, producers first and the `loss` last, and the layer of each node not copied.

    Outside the blocks, nodes with the same blocks upstream are one layer. Those with none go in front of
    the first layer that needs them. So towers stay apart, in whatever order they ran.
    """
    copied = copied_nodes(graph) - set(graph.outputs.values())
    sources = _sources(graph, copied)
    own = [node for node in graph.nodes if node not in copied]
    blocks: dict[Block, int] = {}
    upstream: dict[Node, frozenset[int]] = {}
    before: dict[int, frozenset[int]] = defaultdict(frozenset)
    keys: dict[Node, _Key] = {}
    users = defaultdict(list)
    for node in own:
        reached: frozenset[int] = frozenset()
        for source in (it for it in sources[node] if it not in copied):
            users[source].append(node)
            is_in_block = source in keys and keys[source][1] == 0
            reached |= before[keys[source][0]] if is_in_block else upstream[source]
        upstream[node], block = reached, block_of(node, lists)
        number = None if block is None else blocks.get(block, len(blocks))
        if node in loss:
            keys[node] = (len(graph.nodes), 1, ())
        elif _anchor(node) in keys:
            keys[node] = keys[_anchor(node)]
        elif block is not None and number is not None and max(reached, default=0) <= number:
            blocks[block], keys[node] = number, (number, 0, ())
            before[number] |= reached | {number}
        elif reached:
            keys[node] = (max(reached), len(reached), tuple(sorted(reached)))
    following: _Key = (len(graph.nodes), 1, ())
    for node in reversed(own):
        if node not in keys:
            number, position, rest = min((keys[it] for it in users[node]), default=following)
            is_in_front = position == 0 or number == len(graph.nodes)
            keys[node] = (number, -1, ()) if is_in_front else (number, position, rest)
        following = keys[node]
    for node in own:
        keys[node] = keys.get(_anchor(node), keys[node])
    order = {key: index for index, key in enumerate(sorted(set(keys.values())))}
    homes = {node: order[keys[node]] for node in own}
    of_number = {number: block for block, number in blocks.items()}
    layers = [Layer("", of_number[key[0]] if key[1] == 0 else None) for key in order]
    _describe(layers, homes, sources)
    return layers, homes


def _describe(layers: list[Layer], homes: Homes, sources: dict[Node, list[Node]]) -> None:
    largest = [(-1, "")] * len(layers)
    for node, index in homes.items():
        weights = [source for source in sources[node] if source.kind in WEIGHTS]
        layer = layers[index]
        layer.modules.update(path for path, _ in node.modules)
        layer.weights += [it.name for it in weights if it.name not in layer.weights]
        size = sum(weight.value.numel() for weight in weights)
        largest[index] = max(largest[index], (size, node.module or ""), key=lambda it: it[0])
    taken = {it.block[0].rpartition(".")[0] for it in layers if it.block}
    for layer, (_, module) in zip(layers[:-1], largest, strict=False):
        if layer.block:
            layer.group = layer.block[0].rpartition(".")[0] or "layers"
        else:
            layer.group = f"{module}.forward".lstrip(".") if module in {"", *taken} else module
    layers[-1].group = None


def fit_to(graph: Graph, lists: Collection[str], layers: Sequence[Layer]) -> Homes:
    """Spreads another graph of the same model over its layers: each node goes to the first that can
    run it."""
    copied = copied_nodes(graph) - set(graph.outputs.values())
    sources, homes = _sources(graph, copied), Homes()
    of_block = {layer.block: index for index, layer in enumerate(layers) if layer.block}
    for node in (it for it in graph.nodes if it not in copied):
        weights = {source.name for source in sources[node] if source.kind in WEIGHTS}
        block = block_of(node, lists)
        earlier = [homes[source] for source in sources[node] if source in homes]
        first = max([of_block.get(block, 0) if block else 0, *earlier])
        able = (at for at in range(first, len(layers)) if weights.issubset(layers[at].weights))
        home = homes.get(_anchor(node), next(able, None))
        if home is None:
            raise CaptureError(
                f"{place(node.module)} uses {sorted(weights)} later than it does in training, so they "
                "are on no device that could run it. Load `state_dict()` into the model, and run that"
            )
        homes[node] = home
    return homes

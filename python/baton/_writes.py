"""Makes changes in place part of the dataflow, and finds the buffers that a model changes."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from ._errors import CaptureError, place
from ._graph import Graph, Node, aten, nodes_in, substituted

# These may return their argument, though their schemas do not say so.
_MAY_ALIAS = (aten.dropout, aten.feature_dropout, aten.type_as, aten._unsafe_view)


def base_of(node: Node) -> Node | None:
    """Returns the node whose memory this one may share."""
    if node.kind in ("item", "same") or node.is_a(*_MAY_ALIAS):
        return node.arguments[0]
    if node.operator is None or not any(it.alias_info for it in node.operator._schema.returns):
        return None
    marked = zip(node.operator._schema.arguments, node.arguments, strict=True)
    return next(nodes_in([value for argument, value in marked if argument.alias_info]), None)


def written_by(node: Node) -> list[Node]:
    if node.operator is None:
        return []
    marked = zip(node.operator._schema.arguments, node.arguments, strict=True)
    written = [value for it, value in marked if it.alias_info and it.alias_info.is_write]
    if uses_batch_statistics(node) or node.is_a(aten.instance_norm):
        named = node.named()
        if named.get("use_input_stats", True):
            written += [named["running_mean"], named["running_var"]]
    return list(nodes_in(written))


def changes_a_buffer(node: Node) -> bool:
    def storage(target: Node) -> Node:
        base = base_of(target)
        return target if base is None else storage(base)

    return any(storage(target).kind == "buffer" for target in written_by(node))


def uses_batch_statistics(node: Node) -> bool:
    return node.is_a(aten.batch_norm, aten.native_batch_norm) and node.named()["training"]


def order_writes(graph: Graph, buffers: Collection[str]) -> None:
    """Has each later reader of a changed storage depend on the change, and removes dead nodes.
    `buffers` are those that another graph changes."""
    last_use = {used: at for at, node in enumerate(graph.nodes) for used in node.inputs()}
    last_use |= dict.fromkeys(graph.outputs.values(), len(graph.nodes))
    root: dict[Node, Node] = {}
    sharers: dict[Node, list[Node]] = defaultdict(list)
    latest: dict[Node, Node] = {}
    nodes, changed = [], set()
    for at, node in enumerate(graph.nodes):
        base = base_of(node)
        root[node] = node if base is None else root[base]
        storages = list(dict.fromkeys(root[target] for target in written_by(node)))
        node.arguments = substituted(node.arguments, lambda it: latest.get(it, it))
        nodes.append(node)
        for storage in storages:
            changed.add(storage)
            if storage.kind in ("parameter", "constant", "buffer"):
                _make_a_buffer(storage, node)
                graph.effects.append(node)
            for sharer in (it for it in sharers[storage] if last_use.get(it, 0) > at):
                arguments = [latest.get(sharer, sharer), node]
                latest[sharer] = replace(
                    node, kind="same", arguments=arguments, operator=None, value=sharer.value
                )
                nodes.append(latest[sharer])
        sharers[root[node]].append(node)
    for node in graph.nodes:
        node.is_written = root[node] in changed
        if node.kind == "constant" and node.name in buffers:
            node.kind = "buffer"
    graph.outputs = {name: latest.get(node, node) for name, node in graph.outputs.items()}
    graph.nodes = nodes
    graph.prune()


def _make_a_buffer(leaf: Node, writer: Node) -> None:
    if leaf.kind == "parameter":
        raise CaptureError(
            f"{place(writer.module)} changes the parameter `{leaf.name}` in place. Compute a new "
            "tensor from it instead"
        )
    if not leaf.name:
        raise CaptureError(
            f"{place(writer.module)} changes a tensor that outlives the call and is no buffer. "
            "Register it with `register_buffer`"
        )
    leaf.kind = "buffer"

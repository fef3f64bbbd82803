"""Turns devices by module path into a device for every layer."""

import difflib
from collections.abc import Mapping, Sequence

from ._network import TRAIN, Network

Placement = Mapping[str, int | Sequence[int]]


def groups_of(network: Network) -> dict[str, list[int]]:
    """Returns each group's layers."""
    groups: dict[str, list[int]] = {}
    for index, layer in enumerate(network.layers):
        if layer.group is not None:
            groups.setdefault(layer.group, []).append(index)
    return groups


def resolved(network: Network, given: Placement) -> dict[str, list[int]]:
    """A layer that is not named goes with the last one that feeds it, or else the first that it feeds."""
    groups, devices = groups_of(network), dict[int, int]()
    # A longer path overrules the module around it.
    for path, chosen in sorted(given.items(), key=lambda entry: len(entry[0])):
        layers = _layers_at(network, groups, path)
        devices.update(zip(layers, _for_each(network, path, layers, chosen), strict=True))
    for group, layers in groups.items():
        if any(network.layers[it].block and it not in devices for it in layers):
            raise ValueError(f"`pipelined_layers` gives no device for `{group}`")
    steps = network.routes[TRAIN].steps
    makers = {name: step.layer for step in steps for name in step.outputs}
    feeding = {it.layer: {makers[name] for name in it.inputs if name in makers} for it in steps}
    for layer, producers in feeding.items():
        if placed := producers & devices.keys():
            devices.setdefault(layer, devices[max(placed)])
    for layer in reversed(feeding):
        fed = (other for other in feeding if layer in feeding[other] and other in devices)
        devices.setdefault(layer, devices.get(next(fed, -1), 0))
    return {group: [devices[layer] for layer in layers] for group, layers in groups.items()}


def _layers_at(network: Network, groups: dict[str, list[int]], path: str) -> list[int]:
    if path in groups:
        return groups[path]
    found = []
    for index, layer in enumerate(network.layers[:-1]):
        own = layer.block[0] if layer.block else f"{layer.group}"
        is_inside = f"{own}.".startswith(f"{path}.")
        is_part = not layer.block and path in layer.modules
        if is_inside or is_part:
            found.append(index)
    if not found:
        near = difflib.get_close_matches(path, groups, 1)
        hint = f" Did you mean `{near[0]}`?" if near else ""
        raise ValueError(
            f"`pipelined_layers` names `{path}`, which is no layer.{hint} The layers are in "
            f"{', '.join(groups)}. To cut at another list of modules, give it in `blocks`"
        )
    return found


def _for_each(
    network: Network, path: str, layers: list[int], chosen: int | Sequence[int]
) -> list[int]:
    """A list has a device for each layer, or for each member, of which some run twice or never."""
    devices = [chosen] * len(layers) if isinstance(chosen, int) else chosen
    if not isinstance(devices, Sequence) or not all(isinstance(it, int) for it in devices):
        raise ValueError(f"`pipelined_layers` has {chosen!r} for `{path}`. Give numbers of devices")
    if len(devices) == len(layers):
        return list(devices)
    members = network.members.get(path, [])
    if len(devices) != len(members):
        raise ValueError(
            f"`{path}` has {len(members or layers)} layers, and `pipelined_layers` places "
            f"{len(devices)}. Give a device for each, or one number for them all"
        )
    blocks = (network.layers[layer].block for layer in layers)
    return [devices[members.index(block[0])] for block in blocks if block]

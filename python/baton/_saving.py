"""Saves a pipeline's weights as `transformers` and `peft` do, with no process holding them all."""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ._devices import Devices
from ._hugging_face import is_a
from ._weights import INDEX, WHOLE

_SHARD_BYTES = 2 << 30
_ADAPTER = "adapter_model.safetensors"


def save_pretrained(devices: Devices, model: nn.Module, folder: Path) -> None:
    """All ranks share the folder. It keeps its earlier weights until the new ones are whole."""
    engine, first = devices.engine, devices.first
    is_adapter = is_a(model, "peft", "PeftModel")
    names = list(dict.fromkeys(first.names.values()))
    if is_adapter:
        names = _adapter_names(devices, model)
    on_devices = devices.job.network.weights
    own = [name for name in names if name not in on_devices or engine.holds(name)]
    held = [set(json.loads(text)) for text in engine.exchange(json.dumps(own), None)]
    own = [name for name in own if not any(name in earlier for earlier in held[: engine.rank])]
    draft = folder / "weights.partial"

    def value(name: str) -> Tensor:
        stored = devices.held_weight(name) if name in on_devices else None
        found = (
            devices.first_weight(name) if stored is None else devices.as_in_the_model(name, stored)
        )
        return found.to("cpu", first.tensors[name].dtype).contiguous()

    def write_shards() -> dict[str, list[str]]:
        draft.mkdir(parents=True, exist_ok=True)
        shards = {f"{engine.rank}-{at}": it for at, it in enumerate(_shards(own, first.tensors))}
        for file, members in shards.items():
            _write({name: value(name) for name in members}, draft / file)
        return shards

    def publish() -> None:
        if engine.rank == 0:
            (_publish_adapter if is_adapter else _publish_model)(model, draft, shards, folder)
            shutil.rmtree(draft)

    failure = "the model cannot be saved"
    shards = {
        file: it for own in devices.together(write_shards, failure) for file, it in own.items()
    }
    devices.together(publish, failure)


def _shards(names: list[str], tensors: dict[str, Tensor]) -> list[list[str]]:
    shards: list[list[str]] = []
    room = 0
    for name in names:
        if not shards or tensors[name].nbytes > room:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1].append(name)
        room -= tensors[name].nbytes
    return shards


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    from safetensors.torch import save_file

    save_file(tensors, path, metadata={"format": "pt"})


def _publish_model(model: Any, draft: Path, shards: dict[str, list[str]], folder: Path) -> None:
    count = len(shards)
    numbered = (f"model-{at:05}-of-{count:05}.safetensors" for at in range(1, count + 1))
    final = dict(zip(shards, [WHOLE] if count == 1 else numbered, strict=True))
    size = sum((draft / file).stat().st_size for file in shards)
    stale = {folder / WHOLE, folder / INDEX, *folder.glob("model-?????-of-?????.safetensors")}
    for file, name in final.items():
        stale.discard((draft / file).replace(folder / name))
    for path in stale:
        path.unlink(missing_ok=True)
    if count > 1:
        places = {name: final[file] for file, names in shards.items() for name in names}
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
    if is_a(model, "transformers", "PreTrainedModel"):
        config = type(model.config).from_dict(model.config.to_dict())
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)


def _adapter_names(devices: Devices, model: nn.Module) -> list[str]:
    """Returns the tensors that `peft` saves, and fails if that leaves out one that trains."""
    first = devices.first
    state = {key: first.tensors[name] for key, name in first.names.items()}
    saved = {id(it) for it in _adapter_state(model, state).values()}
    names = [name for name, tensor in first.tensors.items() if id(tensor) in saved]
    for name, (_, role) in devices.job.network.weights.items():
        if role == "trained" and name not in names:
            raise ValueError(
                f"`{name}` trains, and is no part of the adapter. List its module in the adapter's "
                "`modules_to_save`, or use `state_dict` or `save_checkpoint`"
            )
    return names


def _adapter_state(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    select = sys.modules["peft"].get_peft_model_state_dict
    return select(model, state, model.active_adapter, save_embedding_layers=False)


def _publish_adapter(model: Any, draft: Path, shards: dict[str, list[str]], folder: Path) -> None:
    from safetensors.torch import load_file

    state = model.state_dict()
    for file in shards:
        state.update(load_file(draft / file))
    _write(_adapter_state(model, state), draft / _ADAPTER)
    (draft / _ADAPTER).replace(folder / _ADAPTER)
    model.peft_config[model.active_adapter].save_pretrained(str(folder))

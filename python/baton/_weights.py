"""A model's first weights: its own, or those of safetensors files for what is on the meta device."""

import json
import os
from collections import defaultdict
from pathlib import Path

from torch import Tensor, nn

from ._hugging_face import pretrained_models

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class FirstWeights:
    """Reads one tensor at a time, by its first name in the model."""

    def __init__(self, model: nn.Module, source: str | os.PathLike[str] | None) -> None:
        self.tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
        first_names = {id(tensor): name for name, tensor in self.tensors.items()}
        # Each key of the model's state dict has its tensor's first name.
        self.names = {
            key: first_names[id(tensor)]
            for key, tensor in model.state_dict(keep_vars=True).items()
            if id(tensor) in first_names
        }
        self._stored: dict[str, tuple[Path, str]] = {}
        absent = defaultdict(list)
        for key, name in self.names.items():
            if self.tensors[name].is_meta:
                absent[name].append(key)
        if absent:
            self._find(model, absent, source)
        elif source is not None:
            raise ValueError(
                "`weights` is for a model on the meta device, and this one has its own"
            )

    def read(self, name: str) -> Tensor:
        if name not in self._stored:
            return self.tensors[name].detach()
        from safetensors import safe_open

        # An open file would keep the pages of every tensor that has been read.
        path, key = self._stored[name]
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)

    def stored_buffers(self) -> dict[str, Tensor]:
        buffers = (it for it in self._stored if not isinstance(self.tensors[it], nn.Parameter))
        return {name: self.read(name) for name in buffers}

    def _find(self, model: nn.Module, absent: dict[str, list[str]], source: object) -> None:
        _, pretrained = next(pretrained_models(model), ("", None))
        source = source or getattr(pretrained, "name_or_path", None)
        if not isinstance(source, str | os.PathLike) or not source:
            raise ValueError(
                f"`{next(iter(absent))}` is on the meta device. Give `weights`: a safetensors file, "
                "a folder of them, or a name on the Hugging Face hub"
            )
        # Some versions of transformers note the revision that a config came from.
        config = getattr(pretrained, "config", None)
        is_own = source == getattr(pretrained, "name_or_path", None)
        revision = getattr(config, "_commit_hash", None) if is_own else None
        stored = _contents(os.fspath(source), revision)
        prefix = f"{getattr(pretrained, 'base_model_prefix', '')}."
        for name, keys in absent.items():
            # peft wraps the model and its layers, and a checkpoint may be of a model without its head.
            plain = [
                it.removeprefix("base_model.model.").replace(".base_layer.", ".") for it in keys
            ]
            spellings = [*keys, *plain, *(it.removeprefix(prefix) for it in plain)]
            key = next((it for it in [*spellings, prefix + plain[0]] if it in stored), None)
            if key is None:
                raise ValueError(
                    f"{source} has no tensor for `{name}`, which is on the meta device. Give that "
                    "module real weights, or load the model with `from_pretrained`, which also "
                    "converts older layouts"
                )
            path, shape = stored[key]
            if shape != list(self.tensors[name].shape):
                wanted = list(self.tensors[name].shape)
                raise ValueError(f"{path} has `{key}` as {shape}, and the model as {wanted}")
            self._stored[name] = path, key


def _contents(source: str, revision: str | None) -> dict[str, tuple[Path, list[int]]]:
    """Returns each stored tensor's file and shape."""
    from safetensors import SafetensorError, safe_open

    contents: dict[str, tuple[Path, list[int]]] = {}
    for path in _files(source, revision):
        try:
            with safe_open(path, "pt") as file:
                keys = file.keys()
                contents |= {key: (path, file.get_slice(key).get_shape()) for key in keys}
        except (OSError, SafetensorError) as error:
            raise ValueError(f"{path} cannot be read as safetensors: {error}") from error
    return contents


def _files(source: str, revision: str | None) -> list[Path]:
    path = Path(source).expanduser()
    if not path.exists():
        path = _downloaded(source, revision)
    if path.is_dir():
        path = path / INDEX if (path / INDEX).exists() else path / WHOLE
    if path.suffix != ".json":
        return [path]
    names = set(json.loads(path.read_text())["weight_map"].values())
    return [path.with_name(name) for name in sorted(names)]


def _downloaded(name: str, revision: str | None) -> Path:
    """A `name` may end with a revision of its own, after an `@`."""
    from huggingface_hub import snapshot_download

    repository, _, given = name.partition("@")
    files = ["model*.safetensors", INDEX]
    try:
        return Path(snapshot_download(repository, revision=given or revision, allow_patterns=files))
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"{name} is no file or folder, and the hub says: {cause}") from error

"""Embeds and searches with a retrieval model of the `baton` command."""

import os
from collections.abc import Iterable
from typing import TypeAlias, TypedDict

import torch

from ._command import Command

_Path: TypeAlias = str | os.PathLike[str]


class _Times(TypedDict, total=False):
    start: float
    end: float


class Match(_Times):
    """One of a search's results. `score` is the cosine, and a segment has its times in seconds."""

    path: str
    score: float


class Encoder:
    """A model's two towers, as `load` gives them. Rows are f32 and have unit length."""

    def __init__(self, command: Command) -> None:
        self._command = command

    def embed_text(self, texts: str | Iterable[str]) -> torch.Tensor:
        """Returns a row for each sentence, or a vector for a lone one."""
        if isinstance(texts, str):
            return self.embed_text([texts])[0]
        return self._rows({"texts": list(texts)})

    def embed_video(self, files: _Path | Iterable[_Path]) -> torch.Tensor:
        """Returns a row for each video or picture file, or a vector for a lone one."""
        if isinstance(files, str | os.PathLike):
            return self.embed_video([files])[0]
        return self._rows({"files": [os.path.abspath(file) for file in files]})

    def close(self) -> None:
        """Frees the model's memory. A further call loads it again."""
        self._command.close()

    def _rows(self, request: object) -> torch.Tensor:
        values = torch.tensor(self._command.ask(request), dtype=torch.float32, device="cpu")
        return values.view(-1, self._command.greeting)


def load(path: _Path, *, config: _Path | None = None) -> Encoder:
    """Loads what `baton index` takes as `--checkpoint`: an export, a run, or a name on the hub."""
    options = [] if config is None else [f"--config={os.fspath(config)}"]
    return Encoder(Command(*options, "--", os.fspath(path)))


class Index:
    """An index that `baton index` wrote, as it is now. It stays loaded between searches."""

    def __init__(self, path: _Path) -> None:
        self._command = Command("--index", "--", os.fspath(path))

    def __len__(self) -> int:
        """Counts the files."""
        return int(self._command.greeting)

    def search(
        self, text: str | None = None, *, like: _Path | None = None, top: int = 5
    ) -> list[Match]:
        """Returns the `top` best matches for a sentence, or for the picture or clip `like`."""
        if (text is None) == (like is None) or top < 1:
            raise ValueError("give either a sentence or `like`, and a `top` of at least 1")
        query = {"text": text} if like is None else {"like": os.path.abspath(like)}
        matches: list[Match] = self._command.ask({"query": query, "top": top})
        return matches

    def close(self) -> None:
        """Frees the index's memory. A further search loads it again."""
        self._command.close()

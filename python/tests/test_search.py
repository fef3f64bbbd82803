"""`baton.load` and `baton.Index` give the command's own numbers."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import baton
import pytest
import torch
from safetensors.torch import load_file
from support import REPOSITORY

FIXTURES = REPOSITORY / "integration-tests/fixtures"
CLIPS = FIXTURES / "released/inputs/clips"
CAPTIONS = ["a dog", "the cat", "a man", "a dog and a cat"]


def command(*arguments: str | Path) -> Any:
    program = Path(baton.__file__).with_name("baton")
    variables = os.environ | {"FIXTURES": str(FIXTURES), "CLIPS": ".", "XDG_CACHE_HOME": "cache"}
    done = subprocess.run(
        [program, *arguments, "--json"], env=variables, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


def test_a_moved_export_and_an_index_give_the_commands_numbers(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(tmp_path)
    files = sorted(CLIPS.iterdir())
    rows = "".join(f"{file},{text}\n" for file, text in zip(files, CAPTIONS, strict=True))
    for name in ["train.csv", "test.csv"]:
        Path(name).write_text(f"path,caption\n{rows}")
    changes = ["arch.args.image_text_model=$FIXTURES/siglip", "data_loader.inference.subsample=1"]
    command("train", FIXTURES / "tiny.json", *(f"--set={it}" for it in changes), "--out", "run")
    command("embed", "run", "--out", "rows.safetensors")
    command("export", "run", "--best", "--folder", "model")
    Path("model").rename("moved")
    command("index", CLIPS, "--checkpoint", "moved", "--segments", "1", "--out", "index")

    model, expected = baton.load("moved"), load_file("rows.safetensors")
    torch.testing.assert_close(model.embed_text(CAPTIONS), expected["text"])
    torch.testing.assert_close(model.embed_video(files), expected["video"])
    with pytest.raises(ValueError, match=r"gone\.mp4: no such file"):
        model.embed_video("gone.mp4")
    model.close()
    torch.testing.assert_close(model.embed_text(CAPTIONS[1]), expected["text"][1])
    assert model.embed_text([]).shape == (0, 24)

    index = baton.Index("index")
    by_text = command("search", "index", "a dog", "--top", "3")["results"]
    by_clip = command("search", "index", "--like", files[2])["results"]
    assert index.search("a dog", top=3) == by_text and index.search(like=files[2]) == by_clip
    # Nothing is read again.
    Path("index").rename("gone")
    assert len(index) == 4 and index.search("a dog", top=3) == by_text
    with pytest.raises(ValueError, match="index"):
        baton.Index("index")
    with pytest.raises(ValueError, match="index"):
        baton.load("index")

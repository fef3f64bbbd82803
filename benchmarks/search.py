"""Times SigLIP on two CPU cores: indexing and fine-tuning beside `transformers`, and queries.

    python search.py [index] [query] [train]

The peer decodes with PyAV as the loader's benchmark does, seeking to each frame. Both sides take four
frames of each clip, and compute in f32.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from loader import KILOBITS, ROOT, Peer, make_clip
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

MODEL = "google/siglip-base-patch16-224"
BATON = ROOT / "target/release/baton"
FRAMES, BATCH, UPDATES, INDEXED, ROWS, QUERIES = 4, 8, 3, 32, 100_000, 40
CAPTION = "a pattern number {} drifts over a rough ground"


def baton(*arguments: object) -> tuple[Any, float]:
    """Returns a command's JSON and its seconds."""
    start = time.perf_counter()
    command = [str(word) for word in (BATON, *arguments, "--json")]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    if ended.returncode != 0:
        sys.exit(ended.stderr)
    return json.loads(ended.stdout), time.perf_counter() - start


def clips(folder: Path, count: int) -> list[Path]:
    """Lists so many links to the loader's clips."""
    sources = [ROOT / f"target/bench-loader/{kilobits}k.mp4" for kilobits in KILOBITS]
    for source, kilobits in zip(sources, KILOBITS, strict=True):
        if not source.exists():
            source.parent.mkdir(exist_ok=True)
            make_clip(source, kilobits)
    folder.mkdir(exist_ok=True)
    links = [folder / f"{number}.mp4" for number in range(count)]
    for number, link in enumerate(links):
        if not link.exists():
            link.symlink_to(sources[number % len(sources)])
    return links


def batches(files: list[Path], size: int) -> Iterator[Tensor]:
    processor, peer = transformers.AutoImageProcessor.from_pretrained(MODEL), Peer(FRAMES, True)
    for first in range(0, len(files), size):
        frames = [frame for file in files[first : first + size] for frame in peer.decode(file)]
        rgb = [peer.converter.reformat(it, format="rgb24", threads=1).to_ndarray() for it in frames]
        yield processor(rgb, return_tensors="pt")["pixel_values"]


def video_features(model: transformers.PreTrainedModel, pixels: Tensor) -> Tensor:
    frames = normalize(model.get_image_features(pixels).pooler_output)
    return normalize(frames.unflatten(0, (-1, FRAMES)).mean(1))


@torch.inference_mode()
def index_with_peer(folder: Path, threads: int) -> float:
    """Returns the clips a second, without the start. With one thread, two processes share the work."""
    torch.set_num_threads(threads)
    model, files = transformers.AutoModel.from_pretrained(MODEL), clips(folder, INDEXED)
    own = files[: len(files) * threads // 2]
    video_features(model, next(batches(own, 1)))
    print("ready", flush=True)
    sys.stdin.readline()
    start = time.perf_counter()
    for pixels in batches(own, 2):
        video_features(model, pixels)
    return len(own) / (time.perf_counter() - start)


def train_with_peer(folder: Path, has_time: bool) -> float:
    """Returns the samples a second of one process with two threads, after one update."""
    torch.set_num_threads(2)
    model = transformers.AutoModel.from_pretrained(MODEL).train()
    if has_time:
        sys.path.append(str(ROOT / "integration-tests/oracle"))
        __import__("image_text").add_time_attention(model, FRAMES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-6, fused=True)
    print("ready", flush=True)
    sys.stdin.readline()
    ends = []
    for pixels in batches(clips(folder, BATCH * UPDATES), BATCH):
        captions = [CAPTION.format(number) for number in range(BATCH)]
        ids = tokenizer(captions, padding="max_length", return_tensors="pt")["input_ids"]
        text = normalize(model.get_text_features(ids).pooler_output)
        logits = text @ video_features(model, pixels).T * model.logit_scale.exp() + model.logit_bias
        (-logsigmoid((2 * torch.eye(BATCH) - 1) * logits).sum(1).mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    return BATCH * (UPDATES - 1) / (ends[-1] - ends[0])


def peers(count: int, *arguments: object) -> float:
    """Starts so many processes of the peer together, and adds up their speeds."""
    command = [sys.executable, __file__, "--peer", json.dumps(arguments, default=str)]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    started: list[Any] = [subprocess.Popen(command, **pipes) for _ in range(count)]
    assert all(process.stdout.readline() == "ready\n" for process in started)
    for process in started:
        print(file=process.stdin, flush=True)
    return sum(float(process.communicate()[0]) for process in started)


def time_index(work: Path) -> None:
    """Baton's start is taken off as the time for a folder of two clips."""
    clips(work / "few", 2)
    clips(work / "many", 2 + INDEXED)
    seconds = []
    for name in ["few", "few", "many"]:
        shutil.rmtree(work / "index", ignore_errors=True)
        seconds.append(baton("index", work / name, "--out", work / "index")[1])
    ours = INDEXED / (seconds[2] - seconds[1])
    print(f"index: Baton {ours:.3f} clips a second, and {seconds[1]:.1f} s for two clips")
    for name, count in [("one process", 1), ("two processes", 2)]:
        theirs = peers(count, "index", work / "many", 2 // count)
        print(f"  {name}: {theirs:.3f}, a ratio of {ours / theirs:.2f}", flush=True)


def time_queries(work: Path) -> None:
    """Gives an index random rows, and marks it as format 1, which has no checksums."""
    index = work / "large"
    clips(work / "few", 2)
    baton("index", work / "few", "--out", index)
    description = json.loads((index / "index.json").read_text()) | {"format_version": 1}
    del description["checksum"]
    (index / "index.json").write_text(json.dumps(description))
    paths = "".join(f"{number}.mp4\0" for number in range(ROWS)).encode()
    tensors = load_file(index / "videos.safetensors") | {
        "video": normalize(torch.randn(ROWS, 768)),
        "stamps": torch.zeros(ROWS, 3, dtype=torch.int64),
        "paths": torch.frombuffer(bytearray(paths), dtype=torch.uint8),
    }
    save_file(tensors, index / "videos.safetensors")
    seconds = []
    for count in [1, 1, 1 + QUERIES]:
        (work / "queries.txt").write_text("\n".join(map(CAPTION.format, range(count))))
        seconds.append(baton("search", index, "--queries", work / "queries.txt")[1])
    further = (seconds[2] - seconds[1]) / QUERIES
    print(f"query: {seconds[1]:.2f} s for the first on {ROWS:,} rows, then {further:.3f} s each")


def time_training(work: Path) -> None:
    rows = enumerate(clips(work / "train", BATCH * UPDATES))
    table = "".join(f"{file},{CAPTION.format(number)}\n" for number, file in rows)
    (work / "train.csv").write_text(f"path,caption\n{table}")
    changes = {
        "arch.precision": "32.32",
        "data_loader.training.data_dir": work,
        "data_loader.training.batch_size": 1,
        "data_loader.inference": "null",
        "pipeline.training.gradientAccumulation": BATCH,
        "trainer": '{"epochs": 1}',
    }
    options = [f"--set={key}={value}" for key, value in changes.items()]
    baton("train", ROOT / "configs/siglip.json", *options, "--replicas=2", "--out", work / "run")
    lines = map(json.loads, (work / "run/metrics.jsonl").read_text().splitlines()[1:])
    ours = statistics.harmonic_mean(line["samples_per_second"] for line in lines)
    print(f"train: Baton {ours:.3f} samples a second, with time attention", flush=True)
    for name, has_time in [("the same model", True), ("without time attention", False)]:
        theirs = peers(1, "train", work / "train", has_time)
        print(f"  {name}: {theirs:.3f}, a ratio of {ours / theirs:.2f}", flush=True)


def main() -> None:
    sections = {"index": time_index, "query": time_queries, "train": time_training}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections))
    parser.add_argument("--peer", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    if args.peer:
        name, folder, option = args.peer
        print((index_with_peer if name == "index" else train_with_peer)(Path(folder), option))
        return
    with tempfile.TemporaryDirectory(dir=ROOT / "target") as work:
        for name in args.sections:
            sections[name](Path(work))


if __name__ == "__main__":
    main()

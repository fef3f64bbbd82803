"""Times Baton's loader beside PyAV on clips of WebVid's shape and on their prepared shards.

Each has one thread. Both take the middle frames of equal segments through the inference transform,
and their pixels are compared. Then a pipeline trains on the clips as one rank and as two, each on
one core. `make bench-loader` builds Baton's side and runs this.
"""

import argparse
import io
import json
import os
import shutil
import statistics
import subprocess
import tarfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from torch.nn.functional import interpolate

ROOT = Path(__file__).resolve().parent.parent
KILOBITS = (500, 700, 900, 1100)
CENTER_CROP, INPUT_RES = 256, 224
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1) * 255
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1) * 255
# On a scale of 255. The two sides may be linked to different versions of FFmpeg.
COLOUR_ROUNDING = 3.01
# A turn on shards has this many times the passes of one on files, to last about as long.
SHARD_PASSES = 30


def make_clip(path: Path, kilobits: int) -> None:
    """A camera that pans over a textured ground, an object that moves, and sensor noise."""
    pace = kilobits / 2400
    ground = (
        "nullsrc=s=120x68:d=0.04,format=yuv444p,"
        "geq=random(1)*255:96+random(1)*64:96+random(1)*64,"
        "scale=1192:672,noise=c0s=24,format=yuv420p,loop=499:1,setpts=N/25/TB,"
        f"crop=596:336:298+200*sin({pace}*t):168+100*sin(1.5*{pace}*t)"
    )
    scene = (
        f"{ground}[ground];testsrc2=s=160x120:d=20[object];"
        "[ground][object]overlay=218+200*sin(t):108+100*cos(t/2),noise=alls=4:allf=t"
    )
    encoding = f"-c:v libx264 -b:v {kilobits}k -g 250 -sc_threshold 0 -movflags faststart -f mp4"
    draft = path.with_suffix(".partial")
    command = ["ffmpeg", "-v", "error", "-y", "-filter_complex", scene, *encoding.split()]
    subprocess.run([*command, draft], check=True)
    draft.rename(path)


class Member(io.RawIOBase):
    """One file of a tar file, read in place."""

    def __init__(self, shard: Path, info: tarfile.TarInfo) -> None:
        self.descriptor = os.open(shard, os.O_RDONLY)
        self.start, self.size, self.position = info.offset_data, info.size, 0

    def read(self, size: int = -1) -> bytes:
        left = self.size - self.position
        wanted = left if size < 0 else min(size, left)
        data = os.pread(self.descriptor, wanted, self.start + self.position)
        self.position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


Clip = Path | Member


class Peer:
    """Seeks to the keyframe before each frame, and stops at that frame's packet.

    It trusts the header's frame count and rate, probes as little as PyAV allows, keeps its colour
    converter, and converts only the frames that it returns. With `skips`, it also has the decoder
    pass over unwanted frames that nothing refers to.
    """

    def __init__(self, frames: int, skips: bool) -> None:
        self.frames = frames
        self.skips = skips
        self.converter = VideoReformatter()

    def load(self, source: Clip) -> torch.Tensor:
        """Returns [frames, 3, INPUT_RES, INPUT_RES]."""
        pictures = [
            self.converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            for frame in self.decode(source)
        ]
        clip = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).float()
        height, width = clip.shape[2:]
        clip = interpolate(clip, (CENTER_CROP, CENTER_CROP * width // height), mode="bilinear")
        left = round((clip.shape[3] - CENTER_CROP) / 2)
        clip = interpolate(clip[..., left : left + CENTER_CROP], INPUT_RES, mode="bilinear")
        return clip.contiguous().sub_(MEAN).div_(STD)

    def decode(self, clip: Clip) -> list[av.VideoFrame]:
        if isinstance(clip, Member):
            clip.seek(0)
        with av.open(clip, "r", format="mp4", container_options={"probesize": "32"}) as container:
            stream = container.streams.video[0]
            assert stream.average_rate and stream.time_base
            decoder = stream.codec_context
            decoder.thread_count = 1
            ticks = 1 / (stream.average_rate * stream.time_base)
            edges = [part * stream.frames // self.frames for part in range(self.frames + 1)]
            middles = [(edges[part] + edges[part + 1] - 1) // 2 for part in range(self.frames)]
            # Frames that share a keyframe are decoded in one go.
            runs: dict[int, set[int]] = {}
            for pts in (int(middle * ticks) for middle in middles):
                runs.setdefault(stream.index_entries.search_timestamp(pts), set()).add(pts)

            frames: list[av.VideoFrame] = []
            for wanted in runs.values():
                container.seek(min(wanted), stream=stream)
                unsent = set(wanted)
                for packet in container.demux(stream):
                    if self.skips:
                        decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
                    frames += [frame for frame in decoder.decode(packet) if frame.pts in wanted]
                    unsent.discard(packet.pts)
                    if not unsent:
                        break
                frames += [frame for frame in decoder.decode(None) if frame.pts in wanted]
            return frames

    def seconds(self, clips: Sequence[Clip]) -> float:
        start = time.perf_counter()
        for clip in clips:
            self.load(clip)
        return time.perf_counter() - start


def write_config(folder: Path, manifest: Path, frames: int) -> Path:
    """A model of the published input size, and so small that training waits for the loader."""
    config = json.loads((ROOT / "integration-tests/fixtures/tiny.json").read_text())
    model = config["arch"]["args"]
    model["video_params"] |= {"img_size": INPUT_RES, "patch_size": 56, "num_frames": frames}
    model["text_params"]["model"] = str(ROOT / "integration-tests/fixtures/golden/text")
    loader = {"dataset_name": "Manifest", "data_dir": str(folder), "manifest": manifest.name}
    config["data_loader"] = {"training": loader | {"batch_size": 8, "num_workers": 1}}
    config["trainer"] = {"epochs": 1}
    path = manifest.with_suffix(".json")
    path.write_text(json.dumps(config))
    return path


def write_manifest(path: Path, clips: list[Path]) -> Path:
    path.write_text("path,caption\n" + "".join(f"{clip.name},a\n" for clip in clips))
    return path


def baton(options: argparse.Namespace, *arguments: object, cores: int = 0) -> dict[str, Any]:
    """Runs a command whose --out is made afresh, on so many cores, or on all."""
    out = options.folder / "out"
    shutil.rmtree(out, ignore_errors=True)
    allowed = sorted(os.sched_getaffinity(0))[: cores or None]
    command = [options.baton, *map(str, arguments), "--out", out, "--json"]
    done = subprocess.run(
        command,
        check=False,
        capture_output=True,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    )
    if done.returncode:
        raise SystemExit(done.stderr)
    result: dict[str, Any] = json.loads(done.stdout)
    return result


def report(title: str, rounds: list[dict[str, float]]) -> None:
    """Prints each contender's rate, and its ratio to the first one's in the same round."""
    first = next(iter(rounds[0]))
    print(f"\n{title:34}  clips/s  ratio to the first: median (least to most)")
    for name in rounds[0]:
        rate = statistics.median(rates[name] for rates in rounds)
        ratios = [rates[name] / rates[first] for rates in rounds]
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:34}  {rate:7.1f}  {statistics.median(ratios):.2f} {spread}")


def compare_loaders(options: argparse.Namespace, clips: list[Path]) -> None:
    manifest = write_manifest(options.folder / "clips.csv", clips)
    config = write_config(options.folder, manifest, options.frames)
    prepared = baton(options, "prepare", config)["training"]
    print(f"The shards take {prepared['bytes'] / prepared['source_bytes']:.2f} of the files' space")
    shards, pixels = options.folder / "out/training", options.folder / "pixels.f32"
    with tarfile.open(shards / "00000.tar") as archive:
        videos = [info for info in archive if info.name.endswith(".mp4")]
    members = [Member(shards / "00000.tar", info) for info in videos]

    def own_rate(data: Path, passes: int) -> float:
        command = [options.example, data, str(options.frames), str(passes), pixels]
        return passes * len(clips) / float(subprocess.check_output(command))

    def peer_rate(peer: Peer, turn: Sequence[Clip]) -> float:
        return len(turn) / peer.seconds(turn)

    seeking, skipping = Peer(options.frames, skips=False), Peer(options.frames, skips=True)
    forms: list[tuple[str, Path, Sequence[Clip], int, dict[str, Peer]]] = [
        ("files", manifest, clips, 1, {"seeking": seeking, "seeking and skipping": skipping}),
        ("shards", shards, members, SHARD_PASSES, {"seeking": seeking}),
    ]
    loaders: dict[str, Callable[[], float]] = {}
    for form, data, sources, factor, peers in forms:
        passes = factor * options.passes
        own_rate(data, 1)
        loaders[f"{form}: Baton"] = partial(own_rate, data, passes)
        for name, peer in peers.items():
            expected = torch.stack([peer.load(clip) for clip in sources])
            actual = torch.from_numpy(np.fromfile(pixels, np.float32)).view_as(expected)
            worst = ((actual - expected) * STD).abs().max().item()
            if not worst <= COLOUR_ROUNDING:
                raise SystemExit(f"the loaders' pixels of the {form} differ by {worst:.2f} of 255")
            loaders[f"{form}: PyAV, {name}"] = partial(peer_rate, peer, [*sources] * passes)
    rounds = [{name: rate() for name, rate in loaders.items()} for _ in range(options.rounds)]
    report(f"{options.frames} frames; PyAV {av.__version__}", rounds)


def compare_ranks(options: argparse.Namespace, clips: list[Path]) -> None:
    copies = [options.folder / f"copy-{number}.mp4" for number in range(120)]
    for number, copy in enumerate(copies):
        copy.unlink(missing_ok=True)
        copy.hardlink_to(clips[number // 2 % len(clips)])
    manifest = write_manifest(options.folder / "copies.csv", copies)
    config = write_config(options.folder, manifest, options.frames)

    def rate(ranks: int) -> float:
        arguments = ["--processes", ranks, "--devices", 1, "--threads", 1, "--accelerator", "cpu"]
        return float(baton(options, "train", config, *arguments, cores=ranks)["samples_per_second"])

    turns = range(options.rank_rounds)
    report("Training", [{"one rank, one core": rate(1), "two ranks": rate(2)} for _ in turns])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=2, help="frames in a sample")
    parser.add_argument("--rounds", type=int, default=15, help="turns that each loader takes")
    parser.add_argument("--passes", type=int, default=2, help="passes over the clips in a turn")
    parser.add_argument("--rank-rounds", type=int, default=3, help="runs of one and of two ranks")
    parser.add_argument("--folder", type=Path, default=ROOT / "target/bench-loader")
    parser.add_argument("--baton", type=Path, default=ROOT / "target/release/baton")
    options = parser.parse_args()
    options.example = options.baton.parent / "examples/load_clips"
    options.folder = options.folder.resolve()
    torch.set_num_threads(1)

    options.folder.mkdir(parents=True, exist_ok=True)
    clips = [options.folder / f"{kilobits}k.mp4" for kilobits in KILOBITS]
    for clip, kilobits in zip(clips, KILOBITS, strict=True):
        if not clip.exists():
            make_clip(clip, kilobits)
    compare_loaders(options, clips)
    if options.rank_rounds:
        compare_ranks(options, clips)


if __name__ == "__main__":
    main()

"""Times Baton's loader beside PyAV on clips of WebVid's shape, with one thread each.

Both take the middle frames of equal segments through the inference transform, and their pixels
are compared. `make bench-loader` builds Baton's side and runs this.
"""

import argparse
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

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
    partial = path.with_suffix(".partial")
    command = ["ffmpeg", "-v", "error", "-y", "-filter_complex", scene, *encoding.split()]
    subprocess.run([*command, partial], check=True)
    partial.rename(path)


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

    def load(self, path: Path) -> torch.Tensor:
        """Returns [frames, 3, INPUT_RES, INPUT_RES]."""
        pictures = [
            self.converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            for frame in self.decode(path)
        ]
        clip = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).float()
        height, width = clip.shape[2:]
        clip = interpolate(clip, (CENTER_CROP, CENTER_CROP * width // height), mode="bilinear")
        left = round((clip.shape[3] - CENTER_CROP) / 2)
        clip = interpolate(clip[..., left : left + CENTER_CROP], INPUT_RES, mode="bilinear")
        return clip.contiguous().sub_(MEAN).div_(STD)

    def decode(self, path: Path) -> list[av.VideoFrame]:
        with av.open(path, format="mp4", container_options={"probesize": "32"}) as container:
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

    def seconds(self, clips: list[Path]) -> float:
        start = time.perf_counter()
        for clip in clips:
            self.load(clip)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=2, help="frames in a sample")
    parser.add_argument("--rounds", type=int, default=15, help="turns that each loader takes")
    parser.add_argument("--passes", type=int, default=2, help="passes over the clips in a turn")
    parser.add_argument("--folder", type=Path, default=ROOT / "target/bench-loader")
    parser.add_argument("--baton", type=Path, default=ROOT / "target/release/examples/load_clips")
    options = parser.parse_args()
    torch.set_num_threads(1)

    options.folder.mkdir(parents=True, exist_ok=True)
    clips = [options.folder / f"{kilobits}k.mp4" for kilobits in KILOBITS]
    for clip, kilobits in zip(clips, KILOBITS, strict=True):
        if not clip.exists():
            make_clip(clip, kilobits)
    manifest, pixels = options.folder / "clips.csv", options.folder / "pixels.f32"
    manifest.write_text("path,caption\n" + "".join(f"{clip.name},a\n" for clip in clips))

    def baton() -> float:
        sizes = [str(options.frames), str(options.passes)]
        return float(subprocess.check_output([options.baton, manifest, *sizes, pixels]))

    seeking, skipping = Peer(options.frames, skips=False), Peer(options.frames, skips=True)
    baton()
    for peer in seeking, skipping:
        expected = torch.stack([peer.load(clip) for clip in clips])
        actual = torch.from_numpy(np.fromfile(pixels, np.float32)).view_as(expected)
        worst = ((actual - expected) * STD).abs().max().item()
        if not worst <= COLOUR_ROUNDING:
            raise SystemExit(f"the loaders' pixels differ by {worst:.2f} of 255")

    turn = clips * options.passes
    loaders: dict[str, Callable[[], float]] = {
        "Baton": baton,
        "PyAV, seeking": lambda: seeking.seconds(turn),
        "PyAV, seeking and skipping": lambda: skipping.seconds(turn),
    }
    rounds = [
        {name: len(turn) / seconds() for name, seconds in loaders.items()}
        for _ in range(options.rounds)
    ]
    print(f"PyAV {av.__version__}; {options.frames} frames; pixels within {worst:.2f} of 255")
    print(f"{'':26}  clips/s  Baton's ratio: median (least to most)")
    for name in loaders:
        rate = statistics.median(rates[name] for rates in rounds)
        ratios = [rates["Baton"] / rates[name] for rates in rounds]
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:26}  {rate:7.1f}  {statistics.median(ratios):.2f} {spread}")


if __name__ == "__main__":
    main()

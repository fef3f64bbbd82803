"""The models that the steps run, as arguments of `baton`, and their generated clips."""

import json
import random
import shutil
from pathlib import Path

from gpu_runs import Workload

from .machine import BUNDLE, Machine
from .scratch import Scratch, gpu_check


def settings(prefix: str = "", **values: object) -> str:
    return "".join(f" --set {prefix}{key}={value}" for key, value in values.items())


UNSPLIT = settings("pipeline.", num_devices=1)
RECOMPUTED = " --schedule gpipe" + settings("pipeline.", num_devices=4, recompute="always")
ALTERNATING = " --schedule 1f1b" + settings("pipeline.", num_devices=2, batches_per_step=1)
ALL_KEPT = " --schedule zero-bubble" + settings("pipeline.", num_devices=3, recompute="never")
NO_GRAPHS = settings("pipeline.", cuda_graphs="false")
GRAPHS = settings("pipeline.", cuda_graphs="true")

FROZEN = (
    "$BUNDLE/integration-tests/fixtures/tiny.json"
    + settings("pipeline.", pipelined_layers="null")
    + settings("trainer.", epochs=9)
)
# 393 tokens a clip, and heads of 64: the shapes at which attention has its fused kernels.
LARGE_CLIPS = (
    FROZEN
    + settings("arch.args.video_params.", img_size=224, patch_size=16, embed_dim=128, num_heads=2)
    + settings("data_loader.inference.tsfm_params.", center_crop=224)
)
PLAIN_BERT = "$BUNDLE/configs/bert-tiny.json"
BERT = PLAIN_BERT + settings(
    "bert_model_config.", hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1
)
PLAIN_GNMT = "$BUNDLE/configs/gnmt-tiny.json"
GNMT = PLAIN_GNMT + settings("decoder_params.", decoder_dp_input_keep_prob=0.8)
AUTO_ENCODER = "$BUNDLE/configs/diffusion-tiny.json --model diffusion_auto_encoder"
TRANSFORMER = "$BUNDLE/configs/diffusion-tiny.json --model transformer_ardm"
BF16 = settings("arch.", precision="bf16")
TF32 = settings("pipeline.", tf32="true")

MODELS = {
    "FrozenInTime in f32": FROZEN,
    "FrozenInTime in f16": FROZEN
    + settings("arch.", precision="16.16")
    + settings("optimizer.args.", loss_scaling="dynamic"),
    "FrozenInTime in TF32, with negatives in pairs": FROZEN
    + TF32
    + settings("loss.args.", negatives=2),
    "FrozenInTime on large clips in f32": LARGE_CLIPS,
    "FrozenInTime on large clips in bf16": LARGE_CLIPS + BF16,
    "BERT in f32": BERT,
    "BERT in bf16 with LAMB": BERT
    + settings("deepspeed.", bf16='{"enabled":true}', optimizer='{"type":"Lamb"}'),
    "GNMT in f32": GNMT,
    "GNMT in f16": GNMT + settings(dtype="mixed", loss_scaling="Backoff"),
    "the auto-encoder in f32": AUTO_ENCODER,
    "the auto-encoder in bf16": AUTO_ENCODER
    + settings("diffusion_auto_encoder.train.", precision="bf16"),
    "the diffusion transformer in f32": TRANSFORMER,
    "the diffusion transformer in bf16": TRANSFORMER
    + settings("transformer_ardm.train.", precision="bf16"),
}

# The tiny model's tokenizer knows these.
WORDS = ["slowly", "over", "the", "water", "and", "under", "a", "table", "near"]


def write_clips(scratch: Scratch, side: int = 32) -> Path:
    """144 mp4 files with their manifests, for `FROZEN`. No two have the same pixels, and captions
    differ in length, so a pass that is given stale inputs changes the result."""
    folder = scratch.folder / "clips"
    scratch.succeed(scratch.start([gpu_check(), "clips", folder, str(side)]))
    draw = random.Random(0)
    for manifest in folder.glob("*.csv"):
        header, *rows = manifest.read_text().splitlines()
        longer = [" ".join([row, *draw.sample(WORDS, draw.randrange(len(WORDS)))]) for row in rows]
        manifest.write_text("\n".join([header, *longer]))
    scratch.environment["CLIPS"] = str(folder)
    return folder


def prepare(scratch: Scratch, model: str) -> None:
    if model.startswith(FROZEN):
        write_clips(scratch)


def full_model(machine: Machine, folder: Path) -> Workload:
    """`bench-base`, or in its place `bench-small` with two layers a tower, in this folder."""
    size = "small" if machine.small else "base"
    config = json.loads((BUNDLE / f"configs/bench-{size}.json").read_text())
    text = json.loads((BUNDLE / f"benchmarks/text/{size}/config.json").read_text())
    if machine.small:
        config["arch"]["args"]["video_params"]["num_layers"] = text["n_layers"] = 2
    config["arch"]["args"]["text_params"]["model"] = str(folder / "text")
    shutil.copytree(BUNDLE / "integration-tests/fixtures/golden/text", folder / "text")
    (folder / "text/config.json").write_text(json.dumps(text))
    (folder / "config.json").write_text(json.dumps(config))
    return Workload(folder / "config.json", machine.accelerator)

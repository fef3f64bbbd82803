"""The CUDA path, on GPUs that run libtorch's code and compute nothing."""

import json
import resource
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import baton
import pytest
import torch
import transformers as hf
from support import REPOSITORY, class_loss, net, pipeline, points, python
from zoo import ZOO

# Dry GPUs read only zeros, and the experts' and the masked patches' shapes depend on values.
BY_VALUE = {"mixtral", "mixtral_balanced", "videomae_pretraining"}


def on_dry_gpus(folder: Path, gpus: int, *arguments: object) -> tuple[str, Counter[str]]:
    """Runs a case of this file, which must give no fault. Returns its output and its counts."""
    variables = {"DRY_GPUS": str(gpus), "DRY_GPU_REPORT": str(folder / "report")}
    runner = REPOSITORY / "integration-tests/dry-gpu/run"
    output = python(__file__, *arguments, before=[runner], PYTHON=sys.executable, **variables)
    counts: Counter[str] = Counter()
    for report in folder.glob("report.*.tsv"):
        for line in report.read_text().splitlines():
            count, row = sorted(line.split("\t"), key=lambda part: not part.isdigit())
            counts[row] += int(count)
    assert [row for row in counts if row.startswith("fault:")] == []
    return output, counts


def launches(counts: Counter[str], kernel: str) -> int:
    return sum(count for row, count in counts.items() if kernel in row)


def test_a_causal_model_gets_flash_attention_and_the_host_is_left_alone(tmp_path: Path) -> None:
    _, counts = on_dry_gpus(tmp_path, 4, "causal")
    assert launches(counts, "flash_fwd") > 0 < launches(counts, "flash_bwd")
    assert counts["graph_launches"] > 0


@pytest.mark.full
def test_the_zoo_trains_on_four_gpus_in_bf16(tmp_path: Path) -> None:
    output, counts = on_dry_gpus(tmp_path, 4, "zoo")
    assert output.split() == [name for name in ZOO if name not in BY_VALUE]
    assert launches(counts, "multi_tensor_apply") > 0


@pytest.mark.full
def test_eight_billion_parameters_take_a_step_from_a_sparse_file(tmp_path: Path) -> None:
    with torch.device("meta"):
        shapes = {name: it.shape for name, it in large_llama().state_dict().items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * shape.numel()]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    output, counts = on_dry_gpus(tmp_path, 8, "large", tmp_path)
    print(output)
    assert "8,030,261,248 parameters" in output
    assert launches(counts, "flash_bwd") >= 32 * 8


@pytest.mark.full
def test_eight_billion_parameters_are_planned_for_absent_cards_in_2_gib() -> None:
    *plan, peak = python(__file__, "plan").splitlines()
    print(*plan, f"It took {peak} GiB", sep="\n")
    assert "8,030,261,248 parameters on 8 logical devices" in plan[0]
    assert float(peak) < 2


def plan() -> None:
    with torch.device("meta"):
        model = large_llama()
    batch = dict.fromkeys(["input_ids", "labels"], torch.randint(128256, (32, 2048)))
    print(baton.plan(model, batch, gpu="h100", devices=8, precision="bf16", micro_batches=32))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)


def large_llama() -> Any:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, vocab_size=128256))


def steps(
    name: str, batch: dict[str, torch.Tensor] | None = None, **options: Any
) -> baton.Pipeline:
    specimen = ZOO[name]
    model, batch = specimen.build(), batch or specimen.make_batch(8, 16)
    pipe = pipeline(
        model, batch, specimen.loss, devices=4, micro_batches=4, precision="bf16", **options
    )
    assert [pipe.step(batch).update for _ in range(3)] == [1, 2, 3]
    assert all(peak <= predicted for peak, predicted in pipe.peak_memory())
    return pipe


def zoo() -> None:
    for name in (name for name in ZOO if name not in BY_VALUE):
        steps(name).close()
        print(name, flush=True)


def causal() -> None:
    # Building a specimen seeds every generator so.
    torch.manual_seed(0)
    state, ids = torch.cuda.get_rng_state(1), torch.randint(2, 100, (8, 16))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    pipe = steps("gpt2", batch, cuda_graphs=True)
    pipe.step(ZOO["gpt2"].make_batch(8, 16))
    assert torch.equal(torch.cuda.get_rng_state(1), state)
    assert not torch.are_deterministic_algorithms_enabled()

    def pooled(x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.adaptive_max_pool2d(x.view(-1, 1, 2, 4), (2, 4)).flatten(1)

    with pytest.raises(ValueError, match=r"blocks\[1\].* no deterministic CUDA kernel"):
        pipeline(net(pooled), points(8), class_loss, devices=2)
    pipeline(net(pooled), points(8), class_loss, devices=2, deterministic=False).step(points(8))

    # Its layer reads the batch's number on the host, which no CUDA graph may do.
    noisy = net(lambda x: x + torch.randn_like(x))
    pipeline(noisy, points(8), class_loss, devices=2, cuda_graphs=True).evaluate([points(8)] * 4)


def large(folder: str) -> None:
    with torch.device("meta"):
        model = large_llama()
    ids, started = torch.randint(128256, (8, 2048)), time.monotonic()
    batch = {"input_ids": ids, "labels": ids}
    pipe = pipeline(model, batch, weights=folder, devices=8, precision="bf16")
    assert pipe.step(batch).update == 1
    assert all(peak <= predicted for peak, predicted in pipe.peak_memory())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(pipe.plan(), f"It took {time.monotonic() - started:.0f} s and {peak:.1f} GiB", sep="\n")


if __name__ == "__main__":
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    cases: dict[str, Any] = {"causal": causal, "zoo": zoo, "large": large, "plan": plan}
    cases[sys.argv[1]](*sys.argv[2:])

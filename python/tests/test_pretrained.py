"""Weights come from files for a model on the meta device, and go back to Hugging Face's libraries."""

import os
import sys
from pathlib import Path
from typing import Any

import baton
import peft
import pytest
import torch
import transformers as hf
from support import assert_same_bits, pipeline, torchrun
from zoo import ZOO, causal_text

HUB_MODEL = "distilbert/distilgpt2"


def on_meta(source: Path | str) -> Any:
    with torch.device("meta"):
        return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(source))


def stepped(model: Any, **options: Any) -> baton.Pipeline:
    torch.manual_seed(0)
    batch = causal_text(4, 7)
    pipe = pipeline(model, batch, micro_batches=2, **options)
    pipe.step(batch)
    return pipe


def test_a_model_on_the_meta_device_trains_from_shards_and_loads_back(tmp_path: Path) -> None:
    real = ZOO["llama"].build()
    real.save_pretrained(tmp_path / "start", max_shard_size="50KB")  # type: ignore[operator]
    pipe = stepped(on_meta(tmp_path / "start"))
    assert_same_bits(pipe.state_dict(), stepped(real).state_dict())
    pipe.save_pretrained(tmp_path / "start")
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "start")
    assert_same_bits(loaded.state_dict(), pipe.state_dict())
    prompt = {"input_ids": causal_text(2, 5)["input_ids"]}
    (output,) = pipe.infer([prompt])
    torch.testing.assert_close(output.logits, loaded(**prompt).logits)


def test_files_that_do_not_fit_are_named(tmp_path: Path) -> None:
    ZOO["llama"].build().save_pretrained(tmp_path / "llama")  # type: ignore[operator]
    ZOO["gpt2"].build().save_pretrained(tmp_path / "gpt2")  # type: ignore[operator]
    (tmp_path / "cut.safetensors").write_bytes(b"\x08" + bytes(20))
    for weights, message in [
        ("gpt2", "no tensor for `model.embed_tokens"),
        ("cut.safetensors", "cannot be read as safetensors"),
    ]:
        with pytest.raises(ValueError, match=message):
            stepped(on_meta(tmp_path / "llama"), weights=tmp_path / weights)


def test_the_hub_is_asked_for_the_models_revision(monkeypatch: pytest.MonkeyPatch) -> None:
    def download(name: str, revision: str, **_: object) -> None:
        raise OSError(f"no {revision} of {name}")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with torch.device("meta"):
        model: Any = ZOO["llama"].construct()
    model.name_or_path, model.config._commit_hash = "a/model", "abc"
    for weights, message in [(None, "no abc of a/model"), ("a/model@v2", "no v2 of a/model")]:
        with pytest.raises(ValueError, match=message):
            stepped(model, weights=weights)


def test_an_adapter_loads_back(tmp_path: Path) -> None:
    pipe = stepped(ZOO["lora"].build())
    pipe.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(ZOO["llama"].build(), tmp_path)
    assert_same_bits(loaded.state_dict(), pipe.state_dict())


@pytest.mark.full
def test_each_rank_reads_and_writes_its_own_weights(tmp_path: Path) -> None:
    real = ZOO["llama"].build()
    real.save_pretrained(tmp_path / "start")  # type: ignore[operator]
    torchrun(2, __file__, tmp_path)
    assert len(list((tmp_path / "end").glob("model-*.safetensors"))) == 2
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "end")
    assert_same_bits(loaded.state_dict(), stepped(real).state_dict())
    loaded = peft.PeftModel.from_pretrained(ZOO["llama"].build(), tmp_path / "adapter")
    assert_same_bits(loaded.state_dict(), stepped(ZOO["lora"].build()).state_dict())


@pytest.mark.full
@pytest.mark.parametrize("with_lora", [False, True])
def test_a_real_model_follows_eager_pytorch_and_loads_back(with_lora: bool, tmp_path: Path) -> None:
    text = Path(os.environ["BATON_SAMPLES"], "text/shakespeare.txt").read_text()[:30_000]
    ids = torch.tensor(hf.AutoTokenizer.from_pretrained(HUB_MODEL)(text).input_ids)
    batches = [{"input_ids": it, "labels": it} for it in ids[: 20 * 4 * 32].view(20, 4, 32)]
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    model = hf.AutoModelForCausalLM.from_pretrained(HUB_MODEL, **no_dropout).train()
    if with_lora:
        torch.manual_seed(0)
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        )
        given = model
    else:
        with torch.device("meta"):
            given = hf.AutoModelForCausalLM.from_config(model.config)
    rate = 1e-3 if with_lora else 2e-5
    pipe = pipeline(given, batches[0], micro_batches=2, optimizer=baton.AdamW(lr=rate))
    optimizer, errors = torch.optim.AdamW(model.parameters(), rate), []
    for batch in batches:
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        errors.append(abs(pipe.step(batch).loss - loss.item()))
    print(f"The largest difference between the losses is {max(errors):.1e}")
    assert max(errors) < 1e-4

    pipe.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded(**batches[0]).loss.item() == pytest.approx(pipe.evaluate(batches[:1]), abs=1e-5)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    stepped(on_meta(folder / "start"), devices=["cpu"]).save_pretrained(folder / "end")
    stepped(ZOO["lora"].build(), devices=["cpu"]).save_pretrained(folder / "adapter")

"""Tiny random versions of real PyTorch architectures, each with a batch maker and a reference loss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

Batch = dict[str, Tensor]
BatchMaker = Callable[[int, int], Batch]
Loss = Callable[[nn.Module, Batch], Tensor]

VOCABULARY, WIDTH, HEADS, DEPTH, POSITIONS = 101, 32, 4, 4, 64
IMAGE, PATCH, FRAMES, CLASSES, MEL_BINS, AUDIO_STEPS = 16, 8, 4, 10, 8, 24
PAD, START, END, IGNORED = 0, 1, VOCABULARY - 1, -100

ENCODER: dict[str, Any] = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_attention_heads": HEADS,
    "num_hidden_layers": DEPTH,
}
TOKENS: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "pad_token_id": PAD,
    "bos_token_id": START,
    "eos_token_id": END,
}
TEXT: dict[str, Any] = {**ENCODER, **TOKENS, "max_position_embeddings": POSITIONS}
VISION: dict[str, Any] = {**ENCODER, "image_size": IMAGE, "patch_size": PATCH}
DECODER: dict[str, Any] = {**TEXT, "num_key_value_heads": 2, "tie_word_embeddings": True}


def own_loss(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch).loss


def uncached_loss(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch, use_cache=False).loss


def contrastive_loss(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch, return_loss=True).loss


def class_loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch["pixel_values"]), batch["labels"])


def returned_loss(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch)


@dataclass(frozen=True)
class Specimen:
    """One architecture. `make_batch(rows, tokens)` draws from torch's global generator."""

    construct: Callable[[], nn.Module]
    make_batch: BatchMaker
    loss: Loss
    # The module lists whose members are the layers.
    blocks: tuple[str, ...]
    # The fields whose second dimension may change between micro-batches.
    sequences: tuple[str, ...] = ()
    # What makes one row's result depend on the others, if anything.
    couples_rows: Literal["", "loss", "batch norm"] = field(default="", kw_only=True)

    def build(self, seed: int = 0, *, dropout: bool = True) -> nn.Module:
        """The model in training mode. Without `dropout`, its loss is a function of the batch."""
        torch.manual_seed(seed)
        model = self.construct().train()
        if not dropout:
            remove_dropout(model)
        return model


def remove_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if ("dropout" in name or name == "drop_prob") and isinstance(value, float):
                setattr(module, name, 0.0)


def text(rows: int, tokens: int) -> Batch:
    """Rows of unequal length, each closed by the end token. The first has no padding."""
    lengths = torch.randint(min(2, tokens), tokens + 1, (rows, 1))
    lengths[0] = tokens
    mask = (torch.arange(tokens) < lengths).long()
    ids = torch.randint(START + 1, END, (rows, tokens)).scatter(1, lengths - 1, END)
    return {"input_ids": ids * mask, "attention_mask": mask}


def targets(batch: Batch) -> Tensor:
    return batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)


def causal_text(rows: int, tokens: int) -> Batch:
    batch = text(rows, tokens)
    return {**batch, "labels": targets(batch)}


def masked_text(rows: int, tokens: int) -> Batch:
    batch = text(rows, tokens)
    hidden = torch.rand(rows, tokens) < 0.3
    hidden[:, 0] = True
    ids = batch["input_ids"].masked_fill(hidden, START)
    return {**batch, "input_ids": ids, "labels": targets(batch).masked_fill(~hidden, IGNORED)}


def text_pairs(rows: int, tokens: int) -> Batch:
    return {**text(rows, tokens), "labels": targets(text(rows, tokens + 2))}


def speech(rows: int, tokens: int) -> Batch:
    features = torch.randn(rows, MEL_BINS, AUDIO_STEPS)
    return {"input_features": features, "labels": targets(text(rows, tokens))}


def images(rows: int, _: int, side: int = IMAGE) -> Batch:
    pixels = torch.randn(rows, 3, side, side)
    return {"pixel_values": pixels, "labels": torch.randint(CLASSES, (rows,))}


def larger_images(rows: int, tokens: int) -> Batch:
    """A ResNet halves them five times, and batch norm needs more than one value a channel."""
    return images(rows, tokens, side=64)


def clips(rows: int) -> Tensor:
    return torch.randn(rows, FRAMES, 3, IMAGE, IMAGE)


def labelled_clips(rows: int, _: int) -> Batch:
    return {"pixel_values": clips(rows), "labels": torch.randint(CLASSES, (rows,))}


def masked_clips(rows: int, _: int) -> Batch:
    patches = FRAMES // 2 * (IMAGE // PATCH) ** 2
    hidden = torch.rand(rows, patches).argsort(1) < patches // 2
    return {"pixel_values": clips(rows).sigmoid(), "bool_masked_pos": hidden}


def captioned_images(rows: int, tokens: int) -> Batch:
    return {**text(rows, tokens), "pixel_values": torch.randn(rows, 3, IMAGE, IMAGE)}


def captioned_clips(rows: int, tokens: int) -> Batch:
    return {**text(rows, tokens), "pixel_values": clips(rows)}


def frozen_pairs(rows: int, tokens: int) -> Batch:
    ids, mask = text(rows, tokens).values()
    return {"ids": ids, "mask": mask, "video": clips(rows)}


def gpt2() -> nn.Module:
    sizes = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": DEPTH, "n_positions": POSITIONS}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **TOKENS))


def llama() -> nn.Module:
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))


def qwen3() -> nn.Module:
    return hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=WIDTH // HEADS))


def mixtral(balancing_loss: bool = False) -> nn.Module:
    config = hf.MixtralConfig(**DECODER, num_local_experts=4, output_router_logits=balancing_loss)
    return hf.MixtralForCausalLM(config)


def lora() -> nn.Module:
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=4,
        lora_dropout=0.1,
        target_modules=["q_proj", "v_proj"],
        init_lora_weights=False,  # A factor of zeros would leave the other without a gradient.
    )
    return peft.get_peft_model(llama(), config)


def bert() -> nn.Module:
    return hf.BertForMaskedLM(hf.BertConfig(**TEXT))


def t5() -> nn.Module:
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 2 * WIDTH, "num_heads": HEADS, "num_layers": 2}
    config = hf.T5Config(**sizes, vocab_size=VOCABULARY, decoder_start_token_id=PAD)
    return hf.T5ForConditionalGeneration(config)


def whisper() -> nn.Module:
    stack = {"layers": 2, "attention_heads": HEADS, "ffn_dim": 2 * WIDTH}
    config = hf.WhisperConfig(
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in stack.items()},
        **TOKENS,
        d_model=WIDTH,
        num_mel_bins=MEL_BINS,
        max_source_positions=AUDIO_STEPS // 2,
        max_target_positions=POSITIONS,
        decoder_start_token_id=START,
    )
    return hf.WhisperForConditionalGeneration(config)


def vit() -> nn.Module:
    return hf.ViTForImageClassification(hf.ViTConfig(**VISION, num_labels=CLASSES))


def videomae() -> nn.Module:
    config = hf.VideoMAEConfig(**VISION, num_frames=FRAMES, num_labels=CLASSES)
    return hf.VideoMAEForVideoClassification(config)


def videomae_pretraining() -> nn.Module:
    decoder = {f"decoder_{key}": size for key, size in ENCODER.items()}
    return hf.VideoMAEForPreTraining(hf.VideoMAEConfig(**VISION, **decoder, num_frames=FRAMES))


def clip() -> nn.Module:
    return hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=16))


def siglip() -> nn.Module:
    return hf.SiglipModel(hf.SiglipConfig(text_config=TEXT, vision_config=VISION))


def xclip() -> nn.Module:
    across_frames = {f"mit_{key}": size for key, size in ENCODER.items()}
    vision = {**VISION, **across_frames, "mit_num_hidden_layers": 1, "num_frames": FRAMES}
    config = hf.XCLIPConfig(
        text_config=TEXT, vision_config=vision, projection_dim=WIDTH, prompt_layers=1
    )
    model = hf.XCLIPModel(config)
    # The prompt generator's weights start with a standard deviation of 1. Eager PyTorch's own
    # gradients are then up to 3.5e-5 from those in f64, which is too inexact to compare with.
    for module in model.prompts_generator.modules():
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=module.in_features**-0.5)
    return model


def torchvision_resnet() -> nn.Module:
    from torchvision.models.resnet import BasicBlock, ResNet

    return ResNet(BasicBlock, [1, 1, 1, 1], num_classes=CLASSES)


def timm_resnet() -> nn.Module:
    import timm

    return timm.create_model(
        "resnet10t", num_classes=CLASSES, channels=(8, 16, 16, 32), drop_path_rate=0.1
    )


def frozen() -> nn.Module:
    from frozen import FrozenInTime, Sizes

    depths = {"text_layers": 2, "video_blocks": DEPTH, "positions": POSITIONS, "projection": 16}
    return FrozenInTime(Sizes(WIDTH, HEADS, image=IMAGE, patch=PATCH, vocab=VOCABULARY, **depths))


PROMPT = ("input_ids", "attention_mask")
LABELLED = (*PROMPT, "labels")
TOWERS = ("text_model.encoder.layers", "vision_model.encoder.layers")
STAGES = ("layer1", "layer2", "layer3", "layer4")

ZOO: dict[str, Specimen] = {
    "gpt2": Specimen(gpt2, causal_text, uncached_loss, ("transformer.h",), LABELLED),
    "llama": Specimen(llama, causal_text, uncached_loss, ("model.layers",), LABELLED),
    "qwen3": Specimen(qwen3, causal_text, uncached_loss, ("model.layers",), LABELLED),
    "mixtral": Specimen(mixtral, causal_text, uncached_loss, ("model.layers",), LABELLED),
    "mixtral_balanced": Specimen(
        lambda: mixtral(balancing_loss=True),
        causal_text,
        uncached_loss,
        ("model.layers",),
        LABELLED,
        couples_rows="loss",
    ),
    "lora": Specimen(
        lora, causal_text, uncached_loss, ("base_model.model.model.layers",), LABELLED
    ),
    "bert": Specimen(bert, masked_text, own_loss, ("bert.encoder.layer",), LABELLED),
    "t5": Specimen(t5, text_pairs, uncached_loss, ("encoder.block", "decoder.block"), LABELLED),
    "whisper": Specimen(
        whisper,
        speech,
        uncached_loss,
        ("model.encoder.layers", "model.decoder.layers"),
        ("labels",),
    ),
    "vit": Specimen(vit, images, own_loss, ("vit.layers",)),
    "videomae": Specimen(videomae, labelled_clips, own_loss, ("videomae.encoder.layer",)),
    "videomae_pretraining": Specimen(
        videomae_pretraining,
        masked_clips,
        own_loss,
        ("videomae.encoder.layer", "decoder.decoder_layers"),
    ),
    "clip": Specimen(clip, captioned_images, contrastive_loss, TOWERS, PROMPT, couples_rows="loss"),
    "siglip": Specimen(
        siglip, captioned_images, contrastive_loss, TOWERS, PROMPT, couples_rows="loss"
    ),
    "xclip": Specimen(
        xclip, captioned_clips, contrastive_loss, TOWERS, PROMPT, couples_rows="loss"
    ),
    "torchvision_resnet": Specimen(
        torchvision_resnet, larger_images, class_loss, STAGES, couples_rows="batch norm"
    ),
    "timm_resnet": Specimen(
        timm_resnet, larger_images, class_loss, STAGES, couples_rows="batch norm"
    ),
    "frozen": Specimen(
        frozen,
        frozen_pairs,
        returned_loss,
        ("text_model.transformer.layer", "video_model.blocks"),
        ("ids", "mask"),
        couples_rows="loss",
    ),
}

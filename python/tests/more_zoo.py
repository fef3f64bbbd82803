"""Further architectures, which were chosen after the capture had been written."""

import torch
import transformers as hf
from torch import nn
from zoo import (
    CLASSES,
    DECODER,
    ENCODER,
    IMAGE,
    LABELLED,
    PAD,
    POSITIONS,
    START,
    TEXT,
    TOKENS,
    VISION,
    VOCABULARY,
    WIDTH,
    Batch,
    Specimen,
    causal_text,
    class_loss,
    images,
    larger_images,
    masked_text,
    own_loss,
    text,
    text_pairs,
    uncached_loss,
)


def bart() -> nn.Module:
    stack = {"layers": 2, "attention_heads": 4, "ffn_dim": 2 * WIDTH}
    sizes = {f"{side}_{key}": it for side in ("encoder", "decoder") for key, it in stack.items()}
    config = hf.BartConfig(
        **sizes,
        **TOKENS,
        d_model=WIDTH,
        max_position_embeddings=POSITIONS,
        decoder_start_token_id=START,
    )
    return hf.BartForConditionalGeneration(config)


def swin() -> nn.Module:
    sizes = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}
    config = hf.SwinConfig(**sizes, image_size=IMAGE, patch_size=2, num_labels=CLASSES)
    return hf.SwinForImageClassification(config)


def convnext() -> nn.Module:
    config = hf.ConvNextConfig(
        num_stages=2, hidden_sizes=[8, 16], depths=[2, 2], num_labels=CLASSES
    )
    return hf.ConvNextForImageClassification(config)


def segformer() -> nn.Module:
    stages = {"depths": [2, 2], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "mlp_ratios": [2, 2]}
    patches = {"patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2]}
    config = hf.SegformerConfig(
        **stages, **patches, num_encoder_blocks=2, decoder_hidden_size=16, num_labels=CLASSES
    )
    return hf.SegformerForSemanticSegmentation(config)


def wav2vec2() -> nn.Module:
    convolutions = {"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [8, 3]}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(
        **ENCODER,
        **convolutions,
        **positions,
        mask_time_prob=0.0,
        layerdrop=0.0,
        num_labels=CLASSES,
    )
    return hf.Wav2Vec2ForSequenceClassification(config)


def mamba() -> nn.Module:
    config = hf.MambaConfig(**TOKENS, hidden_size=WIDTH, state_size=4, num_hidden_layers=2)
    return hf.MambaForCausalLM(config)


def gemma2() -> nn.Module:
    return hf.Gemma2ForCausalLM(hf.Gemma2Config(**DECODER, head_dim=8, sliding_window=4))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = (
            nn.Embedding(VOCABULARY, WIDTH, PAD),
            nn.Linear(WIDTH, VOCABULARY),
        )
        self.cells = nn.ModuleList(nn.LSTM(WIDTH, WIDTH, batch_first=True) for _ in range(2))

    def forward(self, batch: Batch) -> torch.Tensor:
        hidden = self.embedding(batch["input_ids"])
        for cell in self.cells:
            hidden, _ = cell(hidden)
        return nn.functional.cross_entropy(self.head(hidden).transpose(1, 2), batch["labels"])


def efficientnet() -> nn.Module:
    import timm

    return timm.create_model("test_efficientnet", num_classes=CLASSES)


def answers(rows: int, tokens: int) -> Batch:
    ends = torch.randint(2, (2, rows))
    return {**text(rows, tokens), "start_positions": ends[0], "end_positions": ends[1]}


def segmented(rows: int, tokens: int) -> Batch:
    return {**images(rows, tokens, 32), "labels": torch.randint(CLASSES, (rows, 32, 32))}


def sounds(rows: int, tokens: int) -> Batch:
    return {
        "input_values": torch.randn(rows, 40 * tokens),
        "labels": torch.randint(CLASSES, (rows,)),
    }


def unlabelled(rows: int, tokens: int) -> Batch:
    noise = torch.rand(rows, 4)
    return {"pixel_values": images(rows, tokens)["pixel_values"], "noise": noise}


def vit_mae() -> nn.Module:
    decoder = {f"decoder_{key}": size for key, size in ENCODER.items()}
    return hf.ViTMAEForPreTraining(hf.ViTMAEConfig(**VISION, **decoder, mask_ratio=0.5))


MORE: dict[str, Specimen] = {
    "albert": Specimen(
        lambda: hf.AlbertForMaskedLM(hf.AlbertConfig(**TEXT, embedding_size=16)),
        masked_text,
        own_loss,
        (),
        LABELLED,
    ),
    "bart": Specimen(bart, text_pairs, uncached_loss, (), LABELLED),
    "convnext": Specimen(convnext, images, own_loss, ()),
    "deberta": Specimen(
        lambda: hf.DebertaV2ForQuestionAnswering(
            hf.DebertaV2Config(**TEXT, relative_attention=True)
        ),
        answers,
        own_loss,
        (),
    ),
    "efficientnet": Specimen(
        efficientnet, larger_images, class_loss, (), couples_rows="batch norm"
    ),
    "gemma2": Specimen(gemma2, causal_text, own_loss, (), LABELLED),
    "lstm": Specimen(Recurrent, causal_text, lambda model, batch: model(batch), (), LABELLED),
    "mamba": Specimen(mamba, causal_text, own_loss, (), LABELLED),
    "segformer": Specimen(segformer, segmented, own_loss, (), couples_rows="batch norm"),
    "swin": Specimen(swin, images, own_loss, ()),
    "vit_mae": Specimen(vit_mae, unlabelled, own_loss, ()),
    "wav2vec2": Specimen(wav2vec2, sounds, own_loss, ()),
}

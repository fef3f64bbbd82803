use std::num::NonZeroU32;

use crate::nn::Activation;

/// These are the sizes of a FrozenInTime. The default is Graphcore's: DistilBERT and ViT-B/32.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// This says which networks the towers are.
    pub towers: Towers,
    /// These are the sizes of the text tower.
    pub text: TextConfig,
    /// These are the sizes of the video tower.
    pub video: VideoConfig,
    /// This is the width of the space that both towers project into.
    pub projection_dim: i64,
    /// If this is false, the loss compares the towers' own features. Their widths, and
    /// `projection_dim`, are then equal.
    pub projects: bool,
    /// This is the form of the contrastive loss.
    pub loss: LossKind,
    /// This is the loss's temperature, or its first value if it is learned.
    pub temperature: f64,
    /// This says which pairs count as negatives.
    pub negatives: Negatives,
    /// With this, pairs whose captions have the same tokens are each other's matches, and not negatives.
    pub same_captions_match: bool,
}

/// These are the networks that the two towers can be.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Towers {
    /// These are DistilBERT and the SpaceTimeTransformer, as published.
    DistilBert,
    /// These are BERT with its pooler, and the SpaceTimeTransformer.
    Bert,
    /// These are SigLIP's. Its captions must be padded to `max_tokens`, as they were in its training.
    Siglip,
    /// These are CLIP's.
    Clip,
}

impl Towers {
    /// Tells whether the towers are those of one image-text model. Its parameters have Hugging Face's
    /// names, and a clip's embedding is the mean of its frames' unit embeddings.
    pub fn are_image_text(self) -> bool {
        matches!(self, Self::Siglip | Self::Clip)
    }
}

/// These are the sizes of the text tower.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct TextConfig {
    /// The word embedding has this many rows.
    pub vocabulary: i64,
    /// The position embedding has this many rows.
    pub positions: i64,
    /// This is the width of a token, a multiple of `heads`.
    pub width: i64,
    /// This is the width inside the feed-forward part.
    pub hidden: i64,
    /// This is the number of attention heads.
    pub heads: i64,
    /// This is the number of transformer layers, which is at least one.
    pub layers: usize,
    /// This dropout comes after the embeddings and after each feed-forward part.
    pub dropout: f64,
    /// This dropout is on the attention probabilities.
    pub attention_dropout: f64,
    /// This is the epsilon of every LayerNorm.
    pub epsilon: f64,
    /// Memory is planned for captions of this many tokens.
    pub max_tokens: i64,
    /// This is the activation of the feed-forward parts.
    pub activation: Activation,
}

/// These are the sizes of the video tower.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct VideoConfig {
    /// This is the side of a frame, a multiple of `patch_size`.
    pub image_size: i64,
    /// This is the side of a patch.
    pub patch_size: i64,
    /// This is the width of a token, a multiple of `heads`.
    pub width: i64,
    /// This is the number of attention heads.
    pub heads: i64,
    /// This is the number of blocks, which is at least one.
    pub layers: usize,
    /// The temporal embedding has this many rows, so a clip may have at most this many frames.
    pub max_frames: i64,
    /// This says whether time attention starts out adding nothing, so that a pretrained ViT is
    /// undisturbed.
    pub zero_time_attention: bool,
    /// Time and memory are planned for this many frames per clip.
    pub planned_frames: i64,
    /// In clips that come as bytes, this is subtracted from red, green and blue, on a scale of 0 to 1.
    pub norm_mean: [f32; 3],
    /// Each channel is divided by this after `norm_mean` has been subtracted.
    pub norm_std: [f32; 3],
    /// This is the width inside the feed-forward parts of an [image-text model](Towers::are_image_text).
    pub hidden: i64,
    /// This is the epsilon of such a model's LayerNorms.
    pub epsilon: f64,
    /// This is such a model's activation.
    pub activation: Activation,
    /// Without this, or with only one frame, such a model has no attention over time.
    pub attends_over_time: bool,
}

/// These are the losses over the cosines of captions and clips.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LossKind {
    /// Graphcore's loss is the mean of both directions' cross-entropies, with a learned temperature (`logit_scale`).
    CrossEntropy,
    /// The original's loss is the sum of the directions, with a fixed temperature.
    NormSoftmax,
    /// SigLIP's loss is a binary cross-entropy of every caption with every clip, with a learned
    /// temperature and offset (`logit_bias`).
    Sigmoid,
}

/// This says what a pair is contrasted with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Negatives {
    /// A pair is contrasted with the other pairs of its micro-batch, as published.
    MicroBatch,
    /// A pair is contrasted with all other pairs of the update.
    Batch,
    /// A pair is contrasted with the others of its run, where each micro-batch is cut into runs of this
    /// many pairs and a shorter last one. That is the loss of micro-batches of this size.
    RunInMicroBatch(NonZeroU32),
    /// This is like `RunInMicroBatch`, but the whole update is cut into runs, so a run may span
    /// micro-batches. It is scheduled like [`Batch`](Self::Batch), which takes more memory.
    RunInBatch(NonZeroU32),
}

impl Negatives {
    /// Returns whether the loss takes all micro-batches at once.
    pub(super) fn span_micro_batches(self) -> bool {
        matches!(self, Self::Batch | Self::RunInBatch(_))
    }

    /// Returns the longest run among the `pairs` that the loss takes at once.
    pub(super) fn run_length(self, pairs: i64) -> i64 {
        match self {
            Self::MicroBatch | Self::Batch => pairs,
            Self::RunInMicroBatch(run) | Self::RunInBatch(run) => pairs.min(run.get().into()),
        }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            towers: Towers::DistilBert,
            text: TextConfig {
                vocabulary: 30522,
                positions: 512,
                width: 768,
                hidden: 3072,
                heads: 12,
                layers: 6,
                dropout: 0.1,
                attention_dropout: 0.1,
                epsilon: 1e-6,
                max_tokens: 77,
                activation: Activation::Gelu,
            },
            video: VideoConfig {
                image_size: 224,
                patch_size: 32,
                width: 768,
                heads: 12,
                layers: 12,
                max_frames: 4,
                zero_time_attention: false,
                planned_frames: 4,
                norm_mean: [0.485, 0.456, 0.406],
                norm_std: [0.229, 0.224, 0.225],
                hidden: 3072,
                epsilon: 1e-6,
                activation: Activation::Gelu,
                attends_over_time: true,
            },
            projection_dim: 256,
            projects: true,
            loss: LossKind::CrossEntropy,
            temperature: 0.07,
            negatives: Negatives::MicroBatch,
            same_captions_match: false,
        }
    }
}

impl VideoConfig {
    /// Returns the number of patches per frame.
    pub(super) fn patches(&self) -> i64 {
        (self.image_size / self.patch_size).pow(2)
    }

    /// Returns the planned number of tokens per clip, the class token included.
    pub(super) fn planned_tokens(&self) -> u64 {
        1 + (self.planned_frames * self.patches()) as u64
    }
}

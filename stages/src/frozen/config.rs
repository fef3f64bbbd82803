use std::num::NonZeroU32;

/// The sizes of a FrozenInTime. The default is Graphcore's: DistilBERT and ViT-B/32.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The text tower.
    pub text: TextConfig,
    /// The video tower.
    pub video: VideoConfig,
    /// The width of the space that both towers project into.
    pub projection_dim: i64,
    /// False compares the towers' own features. Their widths, and `projection_dim`, are then equal.
    pub projects: bool,
    /// The form of the contrastive loss.
    pub loss: LossKind,
    /// The loss's temperature, or its first value if it is learned.
    pub temperature: f64,
    /// Which pairs count as negatives.
    pub negatives: Negatives,
}

/// A DistilBERT.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct TextConfig {
    /// Rows of the word embedding.
    pub vocabulary: i64,
    /// Rows of the position embedding.
    pub positions: i64,
    /// The width of a token, a multiple of `heads`.
    pub width: i64,
    /// The width inside the feed-forward part.
    pub hidden: i64,
    /// Attention heads.
    pub heads: i64,
    /// Transformer layers, at least one.
    pub layers: usize,
    /// After the embeddings and after each feed-forward part.
    pub dropout: f64,
    /// On the attention probabilities.
    pub attention_dropout: f64,
    /// Of every LayerNorm.
    pub epsilon: f64,
    /// The longest caption to plan memory for.
    pub max_tokens: i64,
}

/// A SpaceTimeTransformer.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct VideoConfig {
    /// The side of a frame, a multiple of `patch_size`.
    pub image_size: i64,
    /// The side of a patch.
    pub patch_size: i64,
    /// The width of a token, a multiple of `heads`.
    pub width: i64,
    /// Attention heads.
    pub heads: i64,
    /// Blocks, at least one.
    pub layers: usize,
    /// Rows of the temporal embedding: the most frames that a clip may have.
    pub max_frames: i64,
    /// Whether time attention starts out adding nothing, so that a pretrained ViT is undisturbed.
    pub zero_time_attention: bool,
    /// The frames per clip to plan time and memory for.
    pub planned_frames: i64,
    /// For clips that come as bytes: subtracted from red, green and blue, on a scale of 0 to 1.
    pub norm_mean: [f32; 3],
    /// Divides each channel after that.
    pub norm_std: [f32; 3],
}

/// The two published losses. Both are a cross-entropy over cosines, in both directions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LossKind {
    /// Graphcore's: the mean of the directions, with a learned temperature (`logit_scale`).
    CrossEntropy,
    /// The original's: the sum of the directions, with a fixed temperature.
    NormSoftmax,
}

/// What a pair is contrasted with.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Negatives {
    /// The other pairs of its micro-batch, as published.
    MicroBatch,
    /// All other pairs of the update.
    Batch,
    /// The others of its run, where each micro-batch is cut into runs of this many pairs and a
    /// shorter last one. That is the loss of micro-batches of this size.
    RunInMicroBatch(NonZeroU32),
    /// The same, but the whole update is cut into runs, so a run may span micro-batches. It is
    /// scheduled like [`Batch`](Self::Batch), which takes more memory.
    RunInBatch(NonZeroU32),
}

impl Negatives {
    /// Whether the loss takes all micro-batches at once.
    pub(super) fn span_micro_batches(self) -> bool {
        matches!(self, Self::Batch | Self::RunInBatch(_))
    }

    /// The longest run among the `pairs` that the loss takes at once.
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
            },
            projection_dim: 256,
            projects: true,
            loss: LossKind::CrossEntropy,
            temperature: 0.07,
            negatives: Negatives::MicroBatch,
        }
    }
}

impl VideoConfig {
    /// Per frame.
    pub(super) fn patches(&self) -> i64 {
        (self.image_size / self.patch_size).pow(2)
    }

    /// Per clip, the class token included.
    pub(super) fn planned_tokens(&self) -> u64 {
        1 + (self.planned_frames * self.patches()) as u64
    }
}

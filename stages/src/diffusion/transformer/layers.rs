//! The layers. Between them go two streams `[sequences, rows, width]`, in f32.
//!
//! The clean stream has the prompt and all latents but the last. The noisy stream has a row for each
//! latent, at the position of the clean row before that latent.

use baton_runtime::{Context, Layer, LayerCost, LayerError, Parameter, Scope};
use tch::{Kind, Tensor};

use super::Config;
use super::attention::{Attention, Memory, Places};
use crate::diffusion::scaled::{STANDARD_NORMAL, Scaled};
use crate::nn::{FLOAT, linear_cost};

/// Epsilon is added to the deviation.
const EPSILON: f64 = 1e-3;

/// A block keeps its memory for the queries of each stream under these names.
const FOR_CLEAN: &str = "self-attention";
const FOR_NOISY: &str = "cross-attention";

/// This layer turns noisy latents and their levels into the noisy stream. Given tokens, latents and
/// which of the two each row is, it also makes the clean stream.
pub struct Embed {
    tokens: Parameter,
    clean: Scaled,
    noisy: Scaled,
    config: Config,
}

impl Embed {
    pub fn new(scope: &mut Scope, config: &Config) -> Self {
        let &Config { width, latent_width, vocabulary, .. } = config;
        Self {
            tokens: scope.parameter("embed.tokens.weight", &[vocabulary, width], STANDARD_NORMAL),
            clean: Scaled::new(scope, "embed.clean", &[width, latent_width]),
            noisy: Scaled::new(scope, "embed.noisy", &[width, latent_width]),
            config: *config,
        }
    }
}

impl Layer for Embed {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let (width, (sequences, rows, _)) = (self.config.width, inputs[0].size3()?);
        let root = (width as f64).sqrt();
        // The level and a constant take the place of the first channel and of the last.
        let level = (&inputs[1] * root).view([-1, 1, 1]).expand([sequences, rows, 1], false);
        let middle = self.noisy.apply(context, &inputs[0]).narrow(2, 1, width - 2);
        let constant = level.full_like(root);
        let mut streams = vec![Tensor::cat(&[level, middle.to_kind(Kind::Float), constant], 2)];
        if let [tokens, latents, is_latent] = &inputs[2..] {
            let latents = self.clean.apply(context, latents).to_kind(Kind::Float);
            streams.push(latents.where_self(is_latent, &context.embedding(self.tokens, tokens)));
        }
        Ok(streams)
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let Config { width, latent_width, planned_tokens, planned_latents, .. } = self.config;
        linear_cost(rows as u64 * (planned_tokens + 2 * planned_latents), [width, latent_width])
    }

    fn cost_key(&self) -> Option<String> {
        Some(String::new())
    }
}

/// A block updates the noisy stream, and the clean one too if it is given and a later block will read
/// it.
///
/// Its inputs say what it does:
/// - both streams and the noisy rows' positions: whole sequences;
/// - both streams: the clean rows follow those it has kept, and the noisy row follows them;
/// - the noisy stream alone: its row follows the kept ones.
pub struct Block {
    up: Scaled,
    down: Scaled,
    cross_attention: Attention,
    /// The last block has no self-attention.
    self_attention: Option<Attention>,
    config: Config,
}

impl Block {
    pub fn new(scope: &mut Scope, config: &Config, index: usize) -> Self {
        let (name, &Config { width, hidden, layers, .. }) = (format!("block.{index}"), config);
        Self {
            up: Scaled::new(scope, &format!("{name}.mlp.up"), &[hidden, width]),
            down: Scaled::new(scope, &format!("{name}.mlp.down"), &[width, hidden]),
            cross_attention: Attention::new(scope, &format!("{name}.cross_attention"), config),
            self_attention: (index + 1 < layers)
                .then(|| Attention::new(scope, &format!("{name}.self_attention"), config)),
            config: *config,
        }
    }

    /// Returns what the noisy stream attends to, and the new clean stream.
    fn read_clean(
        &self,
        context: &mut Context,
        clean: &Tensor,
        keeps: bool,
    ) -> (Memory, Option<Tensor>) {
        let earlier = keeps.then(|| Memory::kept(context, FOR_NOISY)).flatten();
        let first = earlier.map_or(0, |memory| memory.rows());
        let (normal, places) =
            (normalised(clean), Places::from(first, clean, self.config.key_width));
        let memorise = |context: &mut Context, attention: &Attention, name| {
            let memory = attention.memorise(context, &normal, &places);
            if keeps { memory.appended(context, name) } else { memory }
        };
        let updated = self.self_attention.as_ref().map(|attention| {
            let memory = memorise(context, attention, FOR_CLEAN);
            let attended = attention.attend(context, &normal, &places, &memory);
            self.updated(context, clean, &normal, attended)
        });
        (memorise(context, &self.cross_attention, FOR_NOISY), updated)
    }

    /// Adds the attention's and the MLP's results to a stream. Both streams share the MLP, which works
    /// beside the attention and not after it.
    fn updated(
        &self,
        context: &mut Context,
        stream: &Tensor,
        normal: &Tensor,
        attended: Tensor,
    ) -> Tensor {
        let hidden = self.up.apply(context, normal).leaky_relu();
        stream + (self.down.apply(context, &hidden) + attended) / (2 * self.config.layers) as f64
    }
}

impl Layer for Block {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let (noisy, clean, positions) = (&inputs[0], inputs.get(1), inputs.get(2));
        let (memory, clean) = match clean {
            Some(clean) => self.read_clean(context, clean, positions.is_none()),
            None => (Memory::kept(context, FOR_NOISY).ok_or("it has kept no prompt")?, None),
        };
        let places = match positions {
            Some(positions) => Places::new(positions, self.config.key_width),
            None => Places::from(memory.rows() - 1, noisy, self.config.key_width),
        };
        let normal = normalised(noisy);
        let attended = self.cross_attention.attend(context, &normal, &places, &memory);
        Ok([self.updated(context, noisy, &normal, attended)].into_iter().chain(clean).collect())
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let Config { width, hidden, heads, key_width, value_width, .. } = self.config;
        let length = self.config.planned_tokens + self.config.planned_latents;
        let (width, hidden) = (width as u64, hidden as u64);
        let (all_heads, streams) = (
            (heads * (key_width + value_width)) as u64,
            1 + self.self_attention.iter().len() as u64,
        );
        let stream_rows = rows as u64 * length * streams;
        let products = 2 * width * (hidden + all_heads) + length * all_heads;
        let mut cost = LayerCost::from_flops(2.0 * stream_rows as f64 * products as f64);
        cost.output_bytes = FLOAT * rows as u64 * length * width;
        cost.saved_bytes = FLOAT * stream_rows * (2 * width + 2 * hidden + 3 * all_heads);
        cost.deferred_bytes = cost.saved_bytes;
        cost.input_backward_scratch_bytes = cost.saved_bytes;
        cost
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{} heads", self.config.heads))
    }
}

/// This layer gives the predicted noise, as a correction of the noisy latents.
pub struct Head {
    map: Scaled,
    config: Config,
}

impl Head {
    pub fn new(scope: &mut Scope, config: &Config) -> Self {
        let map = Scaled::new(scope, "head", &[config.latent_width, config.width]);
        Self { map, config: *config }
    }
}

impl Layer for Head {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Ok(vec![self.map.apply(context, &inputs[0]) + &inputs[1]])
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let Config { width, latent_width, planned_latents, .. } = self.config;
        linear_cost(rows as u64 * planned_latents, [latent_width, width])
    }

    fn cost_key(&self) -> Option<String> {
        Some(String::new())
    }
}

fn normalised(stream: &Tensor) -> Tensor {
    let centred = stream - stream.mean_dim(2, true, None);
    let deviation = centred.norm_scalaropt_dim(2, [2], true) / (stream.size()[2] as f64).sqrt();
    centred * (deviation + EPSILON).reciprocal()
}

//! The two heads, and the losses on their logits.

use baton_runtime::{Context, Init, Layer, LayerCost, LayerError, Parameter, Scope};
use baton_torch_ext::kernels;
use tch::{Kind, Reduction, Tensor};

use super::EMBEDDINGS;
use crate::encoder::{Design, Embeddings};
use crate::nn::{LayerNorm, Linear, LinearInit, linear_cost};

pub const TOKEN_BIAS: &str = "cls.predictions.bias";
pub const IGNORED_LABEL: i64 = -100;

/// The heads take `[tokens, width]` and the rows to read, and give logits for just those rows.
pub struct Heads {
    final_norm: Option<LayerNorm>,
    transform: Linear,
    transform_norm: LayerNorm,
    words: Parameter,
    token_bias: Parameter,
    pooler: Linear,
    next: Linear,
    vocabulary: i64,
    design: Design,
}

impl Heads {
    pub fn new(scope: &mut Scope, vocabulary: i64, design: Design) -> Self {
        let (Design { width, epsilon, .. }, init) = (design, LinearInit::Normal(design.deviation));
        let name = |part| format!("cls.predictions.transform.{part}");
        let final_norm = || LayerNorm::new(scope, "bert.encoder.FinalLayerNorm", width, epsilon);
        Self {
            final_norm: design.normalises_first.then(final_norm),
            transform: Linear::new(scope, &name("dense"), &[width, width], init),
            transform_norm: LayerNorm::new(scope, &name("LayerNorm"), width, epsilon),
            words: Embeddings::table(scope, EMBEDDINGS, "word", vocabulary, &design),
            token_bias: scope.parameter(TOKEN_BIAS, &[vocabulary], Init::Constant(0.0)),
            pooler: Linear::new(scope, "bert.pooler.dense", &[width, width], init),
            next: Linear::new(scope, "cls.seq_relationship", &[2, width], init),
            vocabulary,
            design,
        }
    }
}

impl Layer for Heads {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let mut rows = inputs[0].index_select(0, &Tensor::cat(&inputs[1..], 0));
        if let Some(norm) = &self.final_norm {
            rows = norm.apply(context, &rows);
        }
        let parts = rows.split_with_sizes([inputs[1].size()[0], inputs[2].size()[0]], 0);
        let transformed = kernels::gelu(&self.transform.apply(context, &parts[0]));
        let transformed = self.transform_norm.apply(context, &transformed);
        let tokens = context.linear(&transformed, self.words, Some(self.token_bias));
        let pooled = self.pooler.apply(context, &parts[1]).tanh();
        Ok(vec![tokens, self.next.apply(context, &pooled)])
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?}", self.design))
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let masked = (0.15 * self.design.max_tokens as f64).ceil() as u64;
        linear_cost(rows as u64 * masked, [self.vocabulary, self.design.width])
    }
}

/// The loss takes both heads' logits and labels, and gives the sum of each cross-entropy.
pub struct Loss;

impl Layer for Loss {
    fn forward(&self, _: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Ok((0..2)
            .map(|head| cross_entropy(&inputs[head], &inputs[2 + head], Reduction::Sum))
            .collect())
    }

    fn cost_key(&self) -> Option<String> {
        Some(String::new())
    }
}

/// This layer takes both heads' logits and labels, and gives [`SCORES`](super::SCORES).
pub struct Scores;

impl Layer for Scores {
    fn forward(&self, _: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let of_head = |head: usize| {
            let (logits, labels) = (&inputs[head], &inputs[2 + head]);
            let hits = logits.argmax(1, false).eq_tensor(labels).to_kind(Kind::Float);
            [cross_entropy(logits, labels, Reduction::None), hits]
        };
        Ok((0..2).flat_map(of_head).collect())
    }

    fn cost_key(&self) -> Option<String> {
        Some(String::new())
    }
}

fn cross_entropy(logits: &Tensor, labels: &Tensor, reduction: Reduction) -> Tensor {
    logits.log_softmax(1, Kind::Float).g_nll_loss::<Tensor>(labels, None, reduction, IGNORED_LABEL)
}

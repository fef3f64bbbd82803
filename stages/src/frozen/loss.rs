//! The contrastive loss, in tiles, so that its memory grows linearly with the number of pairs.

use baton_runtime::{Context, Init, Layer, LayerCost, LayerError, Parameter, Scope};
use tch::{Kind, Tensor};

use super::{Config, LossKind, Negatives};
use crate::nn::{FLOAT, unit_rows};

/// Rows and columns of one tile of the similarity matrix.
const TILE: i64 = 1024;

pub const LOGIT_SCALE: &str = "logit_scale";

/// Text and video embeddings, each `[pairs, projection]`, to a scalar: the mean over the pairs
/// for the whole batch, or their sum for one micro-batch of a summed loss.
pub struct Contrastive {
    /// The log of one over the temperature, if that is learned.
    logit_scale: Option<Parameter>,
    config: Config,
}

impl Contrastive {
    pub fn new(scope: &mut Scope, config: &Config) -> Self {
        let start = Init::Constant(-config.temperature.ln());
        let learned = config.loss == LossKind::CrossEntropy;
        Self {
            logit_scale: learned.then(|| scope.parameter(LOGIT_SCALE, &[], start)),
            config: config.clone(),
        }
    }
}

impl Layer for Contrastive {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let (text, video) = (unit_rows(&inputs[0]), unit_rows(&inputs[1]));
        let (captions, clips) = (text.size()[0], video.size()[0]);
        if captions != clips {
            return Err(format!("{captions} captions do not pair with {clips} clips").into());
        }
        let (text, directions) = match self.logit_scale {
            Some(logit_scale) => (text * context.parameter(logit_scale).exp(), 2),
            None => (text / self.config.temperature, 1),
        };
        let pairs = if self.config.negatives == Negatives::Batch { clips } else { 1 };
        Ok(vec![cross_entropy_both_ways(&text, &video, TILE) / (directions * pairs) as f64])
    }

    fn cost_key(&self) -> Option<String> {
        Some(String::new())
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let (rows, width) = (rows as u64, self.config.projection_dim as u64);
        let mut cost = LayerCost::from_flops(8.0 * (rows as f64).powi(2) * width as f64);
        (cost.input_backward, cost.weight_backward) = (0.0, 0.0);
        cost.saved_bytes = FLOAT * 7 * rows * width;
        cost.forward_scratch_bytes =
            cost.saved_bytes + FLOAT * 4 * (rows * width + rows.min(TILE as u64).pow(2));
        cost
    }
}

/// For the logits `left` times `right` transposed: the cross-entropy of every row plus that of
/// every column, each with its diagonal element as the target.
///
/// Autograd would keep every tile. So the gradients are worked out here, tile by tile, and handed
/// to autograd as the coefficients of a term whose value is zero.
fn cross_entropy_both_ways(left: &Tensor, right: &Tensor, tile: i64) -> Tensor {
    let (plain_left, plain_right) = (left.detach(), right.detach());
    let (lefts, rights) = (plain_left.split(tile, 0), plain_right.split(tile, 0));
    let tiles =
        || (0..lefts.len()).flat_map(|row| (0..rights.len()).map(move |column| (row, column)));
    let logits = |row: usize, column: usize| lefts[row].mm(&rights[column].tr());

    let nothing_yet = |rows: &Tensor| rows.select(1, 0).full_like(f64::NEG_INFINITY);
    let mut row_norms: Vec<_> = lefts.iter().map(nothing_yet).collect();
    let mut column_norms: Vec<_> = rights.iter().map(nothing_yet).collect();
    let mut targets = Vec::new();
    for (row, column) in tiles() {
        let logits = logits(row, column);
        row_norms[row] = row_norms[row].logaddexp(&logits.logsumexp([1], false));
        column_norms[column] = column_norms[column].logaddexp(&logits.logsumexp([0], false));
        if row == column {
            targets.push(logits.diag(0));
        }
    }
    let [all_rows, all_columns, targets] =
        [&row_norms, &column_norms, &targets].map(|parts| Tensor::cat(parts, 0));
    let loss = ((all_rows - &targets) + (all_columns - &targets)).sum(Kind::Float);

    let (left_gradient, right_gradient) = (plain_left.zeros_like(), plain_right.zeros_like());
    let (mut left_parts, mut right_parts) =
        (left_gradient.split(tile, 0), right_gradient.split(tile, 0));
    for (row, column) in tiles() {
        let logits = logits(row, column);
        let gradient =
            (&logits - row_norms[row].unsqueeze(1)).exp() + (logits - &column_norms[column]).exp();
        if row == column {
            let mut diagonal = gradient.diagonal(0, 0, 1);
            diagonal -= 2.0;
        }
        let _ = left_parts[row].addmm_(&gradient, &rights[column]);
        let _ = right_parts[column].addmm_(&gradient.tr(), &lefts[row]);
    }
    let linear =
        (left * left_gradient).sum(Kind::Float) + (right * right_gradient).sum(Kind::Float);
    loss + (&linear - linear.detach())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_tile_size_gives_the_loss_and_gradients_of_the_whole_matrix() {
        let results = |loss: &dyn Fn(&Tensor, &Tensor) -> Tensor| {
            let wave = Tensor::arange(2 * 11 * 4, tch::kind::FLOAT_CPU).square().sin() * 2.0;
            let sides = wave.view([2, 11, 4]).set_requires_grad(true);
            let loss = loss(&sides.get(0), &sides.get(1));
            loss.backward();
            (loss, sides.grad())
        };
        let (expected_loss, expected_gradient) = results(&|left, right| {
            let logits = left.mm(&right.tr());
            -(logits.log_softmax(0, None) + logits.log_softmax(1, None)).trace()
        });
        for tile in [1, 3, 11, 1024] {
            let (loss, gradient) =
                results(&|left, right| cross_entropy_both_ways(left, right, tile));
            assert!(loss.allclose(&expected_loss, 1e-5, 0.0, false), "tile {tile}");
            assert!(gradient.allclose(&expected_gradient, 1e-4, 1e-5, false), "tile {tile}");
        }
    }
}

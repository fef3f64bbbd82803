//! The contrastive loss. A large similarity matrix is computed in tiles, so that memory grows
//! linearly with the number of pairs.

use baton_runtime::{Context, Init, Layer, LayerCost, LayerError, Parameter, Scope};
use tch::{Kind, Tensor};

use super::{Config, LossKind};
use crate::nn::{FLOAT, unit_rows};

/// One tile of the similarity matrix has this many rows and columns.
const TILE: i64 = 1024;

pub const LOGIT_SCALE: &str = "logit_scale";

/// This loss takes text and video embeddings, each `[pairs, projection]`, and gives a scalar: the mean
/// over the pairs for the whole batch, or their sum for one micro-batch of a summed loss.
pub struct Contrastive {
    /// This is the log of one over the temperature, if that is learned.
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
        let (captions, clips) = (inputs[0].size()[0], inputs[1].size()[0]);
        if captions != clips {
            return Err(format!("{captions} captions do not pair with {clips} clips").into());
        }
        // As one tensor, the two sides take half the kernels.
        let sides = unit_rows(&Tensor::stack(inputs, 0)).unbind(0);
        let (text, directions) = match self.logit_scale {
            Some(logit_scale) => (&sides[0] * context.parameter(logit_scale).exp(), 2),
            None => (&sides[0] / self.config.temperature, 1),
        };
        let negatives = self.config.negatives;
        let sum = log_likelihood_of_runs(&text, &sides[1], negatives.run_length(clips), TILE);
        let pairs = if negatives.span_micro_batches() { clips } else { 1 };
        Ok(vec![sum / -(directions * pairs) as f64])
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?}", self.config.negatives))
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let run = self.config.negatives.run_length(rows as i64) as u64;
        let (rows, width) = (rows as u64, self.config.projection_dim as u64);
        let mut cost = LayerCost::from_flops(8.0 * rows as f64 * (run * width) as f64);
        (cost.input_backward, cost.weight_backward) = (0.0, 0.0);
        let (kept_logits, logits) =
            if run <= TILE as u64 { (2 * rows * run, rows * run) } else { (0, TILE.pow(2) as u64) };
        cost.saved_bytes = FLOAT * (7 * rows * width + kept_logits);
        cost.forward_scratch_bytes = cost.saved_bytes + FLOAT * 4 * (rows * width + logits);
        cost
    }
}

/// Cuts both sides `[pairs, width]` into runs of `run` pairs and a shorter last one, and adds up
/// the [`log_likelihood`] of each.
fn log_likelihood_of_runs(left: &Tensor, right: &Tensor, run: i64, tile: i64) -> Tensor {
    let pairs = left.size()[0];
    if pairs > run && pairs % run > 0 {
        let lengths = [pairs - pairs % run, pairs % run];
        let [left, right] = [left, right].map(|side| side.split_with_sizes(lengths, 0));
        return log_likelihood_of_runs(&left[0], &right[0], run, tile)
            + log_likelihood_of_runs(&left[1], &right[1], lengths[1], tile);
    }
    let [left, right] = [left, right].map(|side| side.unflatten(0, [-1, run]));
    if run <= tile {
        return log_likelihood(&left, &right);
    }
    let runs = left.unbind(0).into_iter().zip(right.unbind(0));
    runs.map(|(left, right)| log_likelihood_in_tiles(&left, &right, tile)).sum()
}

/// Adds up the log-probability of each diagonal logit in its row and in its column. Both sides are
/// `[runs, pairs, width]`, and a run's logits are its `left` times its `right` transposed.
fn log_likelihood(left: &Tensor, right: &Tensor) -> Tensor {
    let logits = left.bmm(&right.transpose(1, 2));
    let both_ways = logits.log_softmax(2, None) + logits.log_softmax(1, None);
    both_ways.diagonal(0, 1, 2).sum(None)
}

/// Computes the [`log_likelihood`] of one run, whose sides are `[pairs, width]`.
///
/// Autograd would keep every tile. So the gradients are worked out here, tile by tile, and handed
/// to autograd as the coefficients of a term whose value is zero.
fn log_likelihood_in_tiles(left: &Tensor, right: &Tensor, tile: i64) -> Tensor {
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
    -(loss + (&linear - linear.detach()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_run_and_tile_give_the_value_and_gradients_of_each_runs_own_matrix() {
        let results = |sum: &dyn Fn(&Tensor, &Tensor) -> Tensor| {
            let wave = Tensor::arange(2 * 11 * 4, tch::kind::FLOAT_CPU).square().sin() * 2.0;
            let sides = wave.view([2, 11, 4]).set_requires_grad(true);
            let sum = sum(&sides.get(0), &sides.get(1));
            sum.backward();
            (sum, sides.grad())
        };
        for run in [2, 4, 6, 11] {
            let (expected_sum, expected_gradient) = results(&|left, right| {
                let of_run = |(left, right): (Tensor, Tensor)| {
                    let logits = left.mm(&right.tr());
                    (logits.log_softmax(0, None) + logits.log_softmax(1, None)).trace()
                };
                left.split(run, 0).into_iter().zip(right.split(run, 0)).map(of_run).sum()
            });
            for tile in [1, 3, 5, 11, 1024] {
                let (sum, gradient) =
                    results(&|left, right| log_likelihood_of_runs(left, right, run, tile));
                let case = format!("runs of {run}, tiles of {tile}");
                assert!(sum.allclose(&expected_sum, 1e-5, 0.0, false), "{case}");
                assert!(gradient.allclose(&expected_gradient, 1e-4, 1e-5, false), "{case}");
            }
        }
    }
}

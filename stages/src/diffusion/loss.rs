//! Ten times the mean squared error of the predicted noise, so that predicting zeros scores 10.

use baton_runtime::{Batch, Context, Graph, Layer, LayerCost, LayerError, LayerId, Result};
use tch::{Kind, Tensor};

use super::schedule::{LOG_SNR_LIMIT, shares};
use super::{COUNTED, NOISE, Noised, PREDICTION, field};

/// The loss's weight is half the rate at which the log signal-to-noise ratio falls.
const WEIGHT: f64 = LOG_SNR_LIMIT;

pub(super) struct NoiseError;

impl NoiseError {
    /// Ends a graph that has made [`PREDICTION`].
    pub fn end(graph: Graph, layer: LayerId) -> Graph {
        graph.summed_loss(layer, &[NOISE, COUNTED, PREDICTION], &[values])
    }
}

impl Layer for NoiseError {
    fn forward(&self, _: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Ok(vec![weighted_sum(&inputs[0], &inputs[1], &inputs[2])])
    }

    fn estimate(&self, _: usize) -> LayerCost {
        LayerCost::default()
    }

    fn cost_key(&self) -> Option<String> {
        Some(String::new())
    }
}

fn weighted_sum(noise: &Tensor, counted: &Tensor, prediction: &Tensor) -> Tensor {
    ((prediction - noise) * counted).square().sum(None) * WEIGHT
}

/// Returns how many values a micro-batch has, without its padding.
fn values(batch: &Batch) -> f64 {
    let count = |(noise, counted): (&Tensor, &Tensor)| {
        counted.sum(Kind::Double).double_value(&[]) * (noise.numel() / counted.numel()) as f64
    };
    batch.field(NOISE).zip(batch.field(COUNTED)).map_or(0.0, count)
}

/// Returns a micro-batch's part of the loss, from its outputs of [`PREDICT`](super::PREDICT): a sum,
/// and the number of values to divide it by.
pub fn loss_terms(batch: &Batch, outputs: &Batch) -> Result<(f64, f64)> {
    let prediction = field(outputs, PREDICTION)?.f_to_kind(Kind::Double)?;
    let sum = weighted_sum(&field(batch, NOISE)?, &field(batch, COUNTED)?, &prediction);
    Ok((sum.f_double_value(&[])?, values(batch)))
}

/// This measures the loss of the best predictor that only scales the noisy value, by a factor that
/// depends on the time. A model that does no better has learned nothing of the data but its size.
#[derive(Debug, Default)]
pub struct ScalingBaseline {
    /// This has each example's time, and its sums of noisy², noisy x noise and noise².
    examples: Vec<(f64, [f64; 3])>,
    clean_squares: f64,
    values: usize,
}

impl ScalingBaseline {
    /// Counts an example.
    pub fn add(&mut self, example: &Noised) -> Result<()> {
        let dot = |a: &Tensor, b: &Tensor| a.f_mul(b)?.f_sum(Kind::Double)?.f_double_value(&[]);
        let (noisy, Noised { clean, noise, time }) = (example.noisy()?, example);
        self.examples
            .push((*time, [dot(&noisy, &noisy)?, dot(&noisy, noise)?, dot(noise, noise)?]));
        self.clean_squares += dot(clean, clean)?;
        self.values += clean.numel();
        Ok(())
    }

    /// Returns the loss on the examples so far, with the factor `s / (a² m + s²)` for their mean square
    /// `m`.
    pub fn loss(&self) -> f64 {
        let mean_square = self.clean_squares / self.values as f64;
        let error = |&(time, [noisy, mixed, noise]): &(f64, [f64; 3])| {
            let (a, s) = shares(time);
            let factor = s / (a * a * mean_square + s * s);
            factor * factor * noisy - 2.0 * factor * mixed + noise
        };
        WEIGHT * self.examples.iter().map(error).sum::<f64>() / self.values as f64
    }
}

#[cfg(test)]
mod tests {
    use baton_torch_ext::random::normal;

    use super::*;

    /// For normal data of variance `v` the error at a time is `sigmoid(log_snr + ln v)`.
    #[test]
    fn the_baseline_has_its_closed_form_on_normal_data() {
        let draw = |seed, deviation| {
            normal(Tensor::empty([2000], tch::kind::FLOAT_CPU), seed, deviation).unwrap()
        };
        for deviation in [1.0, 0.2] {
            let mut baseline = ScalingBaseline::default();
            for index in 0..200 {
                let (clean, noise) = (draw(2 * index, deviation), draw(2 * index + 1, 1.0));
                baseline.add(&Noised { clean, noise, time: (index as f64 + 0.5) / 200.0 }).unwrap();
            }
            let expected = 5.0 + deviation.ln();
            assert!((baseline.loss() - expected).abs() < 0.05, "{}", baseline.loss());
        }
    }
}

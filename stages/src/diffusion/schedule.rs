//! How noisy a value is at each time, and the sampler that walks back from pure noise.
//!
//! At time `t` in `0..=1`, a value `y` with the noise `e` is `a y + s e`, where `a² + s² = 1`.

use tch::Tensor;

/// The log signal-to-noise ratio falls evenly from this to minus this.
pub(super) const LOG_SNR_LIMIT: f64 = 10.0;

/// Returns the log signal-to-noise ratio, `ln(a² / s²)`.
fn log_snr(time: f64) -> f64 {
    LOG_SNR_LIMIT * level(time)
}

/// Returns what a model is told of the time: the log signal-to-noise ratio, on a scale from 1 to -1.
pub fn level(time: f64) -> f64 {
    1.0 - 2.0 * time
}

/// Returns `(a, s)`, the shares of the value and of the noise at that time.
pub fn shares(time: f64) -> (f64, f64) {
    let root_of_sigmoid = |value: f64| (1.0 + (-value).exp()).sqrt().recip();
    (root_of_sigmoid(log_snr(time)), root_of_sigmoid(-log_snr(time)))
}

/// Samples by deterministic DDIM, which takes `noise` from time 1 to time 0 in equal steps. `predict`
/// gives the noise in a value at a time.
pub fn sample<E>(
    noise: &Tensor,
    steps: usize,
    mut predict: impl FnMut(&Tensor, f64) -> Result<Tensor, E>,
) -> Result<Tensor, E> {
    let mut value = noise.shallow_clone();
    for step in (1..=steps).rev() {
        let [now, next] = [step, step - 1].map(|step| step as f64 / steps as f64);
        let ((signal, noise), (next_signal, _)) = (shares(now), shares(next));
        let removed = noise * ((log_snr(now) - log_snr(next)) / 2.0).exp_m1();
        value = (predict(&value, now)? * removed + &value) * (next_signal / signal);
    }
    Ok(value)
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use tch::Kind;

    use super::*;

    fn sampled(noise: &Tensor, steps: usize, predict: impl Fn(&Tensor, f64) -> Tensor) -> Tensor {
        let Ok(value) =
            sample(noise, steps, |value, time| Ok::<_, Infallible>(predict(value, time)));
        value
    }

    fn values(values: &[f64]) -> Tensor {
        Tensor::from_slice(values)
    }

    #[test]
    fn the_schedule_has_its_published_ends() {
        let (signal, noise) = shares(0.0);
        assert!((signal - 0.999_977_300_8).abs() < 1e-10);
        assert!((noise - 0.006_737_794_1).abs() < 1e-10);
        assert_eq!(shares(1.0), (noise, signal));
        assert_eq!([0.0, 0.25, 1.0].map(log_snr), [10.0, 5.0, -10.0]);
    }

    #[test]
    fn each_step_estimates_the_clean_value_and_puts_less_noise_back() {
        let (start, steps) = (values(&[0.3, -1.2, 2.0]), 7);
        let predict = |value: &Tensor, time: f64| (value * (1.0 + time)).sin();
        let mut expected = start.copy();
        for step in (1..=steps).rev() {
            let time = step as f64 / steps as f64;
            let ((a, s), (next_a, next_s)) = (shares(time), shares(time - 1.0 / steps as f64));
            let noise = predict(&expected, time);
            expected = (&expected - &noise * s) / a * next_a + noise * next_s;
        }
        assert!(sampled(&start, steps, predict).allclose(&expected, 1e-9, 0.0, false));
    }

    #[test]
    fn a_point_mass_is_reached_in_any_number_of_steps() {
        let (point, start) = (values(&[0.5, -0.25, 3.0]), values(&[0.3, -1.2, 2.0]));
        let ideal = |value: &Tensor, time: f64| (value - &point * shares(time).0) / shares(time).1;
        let expected = &point * shares(0.0).0 + ideal(&start, 1.0) * shares(0.0).1;
        for steps in [1, 2, 20, 333] {
            assert!(sampled(&start, steps, ideal).allclose(&expected, 0.0, 1e-10, false));
        }
    }

    #[test]
    fn the_ideal_prediction_for_normal_data_gives_its_mean_and_deviation() {
        let (mean, variance) = (-2.0, 2.25);
        let ideal = |value: &Tensor, time: f64| {
            let (a, s) = shares(time);
            (value - a * mean) * (s / (a * a * variance + s * s))
        };
        // The map is affine, so the images of 0 and 1 tell both.
        let ends = sampled(&values(&[0.0, 1.0]), 2000, ideal).to_kind(Kind::Double);
        let (got_mean, deviation) =
            (ends.double_value(&[0]), ends.double_value(&[1]) - ends.double_value(&[0]));
        // Time 1 still has 0.0067 of the signal, which a start from pure noise lacks.
        let left_out = shares(1.0).0 * mean * variance.sqrt();
        assert!((got_mean - (mean - left_out)).abs() < 1e-3, "{got_mean}");
        assert!((deviation - variance.sqrt()).abs() < 5e-3, "{deviation}");
    }
}

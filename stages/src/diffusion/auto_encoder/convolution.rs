//! 3x3 convolutions with zero padding over `[images, rows, columns, channels]`, each as one product.
//!
//! Both shift the narrower side, so that neither copies the wide one nine times.

use baton_runtime::{Context, Scope};
use tch::{Kind, Tensor};

use crate::diffusion::scaled::Scaled;

const OFFSETS: [i64; 3] = [-1, 0, 1];

/// This convolution puts each position's neighbours side by side, and then multiplies. Its weight is
/// `[out, 3, 3, in]`.
pub struct Widening(Scaled);

impl Widening {
    pub fn new(scope: &mut Scope, name: &str, from: i64, to: i64) -> Self {
        Self(Scaled::new(scope, name, &[to, 3, 3, from]))
    }

    pub fn apply(&self, context: &mut Context, input: &Tensor) -> Tensor {
        let across = Tensor::cat(&OFFSETS.map(|right| shifted(input, 0, right)), 3);
        let around = Tensor::cat(&OFFSETS.map(|down| shifted(&across, down, 0)), 3);
        self.0.apply(context, &around)
    }
}

/// This convolution multiplies for all nine taps, and then adds up what each position's neighbours have
/// for it. Its weight is `[3 * 3 * out, in]`.
pub struct Narrowing(Scaled);

impl Narrowing {
    pub fn new(scope: &mut Scope, name: &str, from: i64, to: i64) -> Self {
        Self(Scaled::new(scope, name, &[9 * to, from]).summed_over(9.0))
    }

    pub fn apply(&self, context: &mut Context, input: &Tensor) -> Tensor {
        let rows = self.0.apply(context, input).to_kind(Kind::Float).chunk(3, 3);
        let columns = (shifted(&rows[0], -1, 0) + &rows[1] + shifted(&rows[2], 1, 0)).chunk(3, 3);
        shifted(&columns[0], 0, -1) + &columns[1] + shifted(&columns[2], 0, 1)
    }
}

/// Gives each position the value that lies this far from it, or zero beyond the edge.
fn shifted(grid: &Tensor, down: i64, right: i64) -> Tensor {
    match (down, right) {
        (0, 0) => grid.shallow_clone(),
        _ => grid.constant_pad_nd([0, 0, -right, right, -down, down]),
    }
}

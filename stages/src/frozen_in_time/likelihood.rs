//! The log-likelihood of the matches among captions and clips. A large similarity matrix is computed in
//! tiles, so that memory grows linearly with the number of pairs.

use tch::{Kind, Tensor};

/// One tile of the similarity matrix has this many rows and columns.
pub const TILE: i64 = 1024;

/// These are pairs whose logits are `left` times `right` transposed, each side `[pairs, width]`.
pub struct Pairs {
    pub left: Tensor,
    pub right: Tensor,
    /// Pairs with equal keys `[pairs]` match each other. Without keys, each matches only itself.
    pub keys: Option<Tensor>,
}

#[derive(Clone, Copy)]
pub enum Likelihood<'a> {
    /// This is the probability of a row's matches under its softmax, and the same for each column.
    Softmax,
    /// This is the probability that each logit, plus this scalar, tells a match from a negative.
    Sigmoid(&'a Tensor),
}

impl Pairs {
    /// Cuts the pairs into runs of `run` and a shorter last one, and adds up the log-likelihood of each.
    pub fn log_likelihood(&self, kind: Likelihood, run: i64, tile: i64) -> Tensor {
        let pairs = self.left.size()[0];
        if pairs > run && pairs % run > 0 {
            let lengths = [pairs - pairs % run, pairs % run];
            let parts = self.parts(|all| all.split_with_sizes(lengths, 0));
            return parts[0].log_likelihood(kind, run, tile)
                + parts[1].log_likelihood(kind, lengths[1], tile);
        }
        let runs = self.parts(|all| vec![all.unflatten(0, [-1, run])]).remove(0);
        if run <= tile {
            return runs.at_once(kind);
        }
        runs.parts(|all| all.unbind(0)).iter().map(|run| run.in_tiles(kind, tile)).sum()
    }

    fn parts(&self, cut: impl Fn(&Tensor) -> Vec<Tensor>) -> Vec<Self> {
        let mut keys = self.keys.iter().flat_map(&cut);
        let sides = cut(&self.left).into_iter().zip(cut(&self.right));
        sides.map(|(left, right)| Self { left, right, keys: keys.next() }).collect()
    }

    /// Takes runs, so all tensors have a first dimension for those.
    fn at_once(&self, kind: Likelihood) -> Tensor {
        let logits = self.left.bmm(&self.right.transpose(1, 2));
        match (kind, &self.keys) {
            (Likelihood::Softmax, None) => {
                let both_ways = logits.log_softmax(2, None) + logits.log_softmax(1, None);
                both_ways.diagonal(0, 1, 2).sum(None)
            }
            (Likelihood::Softmax, Some(keys)) => {
                let of_matches = only(&logits, &matches(keys, keys));
                let along =
                    |axis| of_matches.logsumexp([axis], false) - logits.logsumexp([axis], false);
                (along(2) + along(1)).sum(None)
            }
            (Likelihood::Sigmoid(bias), _) => {
                let keys = self.keys_or_places();
                ((logits + bias) * signs(&matches(&keys, &keys))).log_sigmoid().sum(None)
            }
        }
    }

    fn keys_or_places(&self) -> Tensor {
        let pairs = self.left.size()[self.left.dim() - 2];
        let places = || Tensor::arange(pairs, (Kind::Int64, self.left.device()));
        self.keys.as_ref().map_or_else(places, Tensor::shallow_clone)
    }

    /// Computes the log-likelihood of one run.
    ///
    /// Autograd would keep every tile. So the gradients are worked out here, tile by tile, and handed
    /// to autograd as the coefficients of a term whose value is zero.
    fn in_tiles(&self, kind: Likelihood, tile: i64) -> Tensor {
        let (left, right) = (self.left.detach(), self.right.detach());
        let keys = self.keys_or_places().split(tile, 0);
        let tiles = Tiles { lefts: left.split(tile, 0), rights: right.split(tile, 0), keys };
        let (left_gradient, right_gradient) = (left.zeros_like(), right.zeros_like());
        let (mut left_parts, mut right_parts) =
            (left_gradient.split(tile, 0), right_gradient.split(tile, 0));
        let mut add = |[row, column]: [usize; 2], gradient: &Tensor| {
            let _ = left_parts[row].addmm_(gradient, &tiles.rights[column]);
            let _ = right_parts[column].addmm_(&gradient.tr(), &tiles.lefts[row]);
        };
        let value = match kind {
            Likelihood::Softmax => tiles.softmax(self.keys.is_some(), &mut add),
            Likelihood::Sigmoid(bias) => tiles.sigmoid(bias, &mut add),
        };
        let linear = (&self.left * left_gradient).sum(Kind::Float)
            + (&self.right * right_gradient).sum(Kind::Float);
        value + (&linear - linear.detach())
    }
}

/// Holds one run's sides and keys in pieces, without autograd.
struct Tiles {
    lefts: Vec<Tensor>,
    rights: Vec<Tensor>,
    keys: Vec<Tensor>,
}

/// Takes a tile's row and column, and the log-likelihood's gradient in its logits.
type Add<'a> = &'a mut dyn FnMut([usize; 2], &Tensor);

impl Tiles {
    /// Yields each tile's row and column, with its logits.
    fn logits(&self) -> impl Iterator<Item = ([usize; 2], Tensor)> {
        let count = self.lefts.len();
        let places = (0..count * count).map(move |tile| [tile / count, tile % count]);
        places.map(|[row, column]| ([row, column], self.lefts[row].mm(&self.rights[column].tr())))
    }

    fn matches(&self, [row, column]: [usize; 2]) -> Tensor {
        matches(&self.keys[row], &self.keys[column])
    }

    fn softmax(&self, has_keys: bool, add: Add) -> Tensor {
        let may_match = |[row, column]: [usize; 2]| has_keys || row == column;
        let (mut of_all, mut of_matches) = (Norms::new(self), Norms::new(self));
        for (place, logits) in self.logits() {
            of_all.add(place, &logits);
            if may_match(place) {
                of_matches.add(place, &only(&logits, &self.matches(place)));
            }
        }
        for (place, logits) in self.logits() {
            let mut gradient = -of_all.probabilities(place, &logits);
            if may_match(place) {
                gradient += of_matches.probabilities(place, &only(&logits, &self.matches(place)));
            }
            add(place, &gradient);
        }
        let [of_all, of_matches] = [of_all, of_matches].map(|norms| Tensor::cat(&norms.0, 0));
        (of_matches - of_all).sum(Kind::Float)
    }

    fn sigmoid(&self, bias: &Tensor, add: Add) -> Tensor {
        let (mut values, mut slopes, plain_bias) = (Vec::new(), Vec::new(), bias.detach());
        for (place, logits) in self.logits() {
            let signs = signs(&self.matches(place));
            let margins = (logits + &plain_bias) * &signs;
            let gradient = (-&margins).sigmoid() * signs;
            values.push(margins.log_sigmoid().sum(None));
            slopes.push(gradient.sum(None));
            add(place, &gradient);
        }
        let [value, slope] = [values, slopes].map(|parts| Tensor::stack(&parts, 0).sum(None));
        value + (bias - plain_bias) * slope
    }
}

/// These are the logarithms of sums of exponentials: first over each tile's rows, then over its columns.
struct Norms(Vec<Tensor>);

impl Norms {
    fn new(tiles: &Tiles) -> Self {
        let nothing_yet = |rows: &Tensor| rows.select(1, 0).full_like(f64::NEG_INFINITY);
        Self(tiles.lefts.iter().chain(&tiles.rights).map(nothing_yet).collect())
    }

    fn add(&mut self, [row, column]: [usize; 2], logits: &Tensor) {
        for (at, axis) in [(row, 1), (self.0.len() / 2 + column, 0)] {
            self.0[at] = self.0[at].logaddexp(&logits.logsumexp([axis], false));
        }
    }

    /// Adds each logit's probability in its row to that in its column.
    fn probabilities(&self, [row, column]: [usize; 2], logits: &Tensor) -> Tensor {
        (logits - self.0[row].unsqueeze(1)).exp()
            + (logits - &self.0[self.0.len() / 2 + column]).exp()
    }
}

/// Compares keys `[.., rows]` with keys `[.., columns]`.
fn matches(rows: &Tensor, columns: &Tensor) -> Tensor {
    rows.unsqueeze(-1).eq_tensor(&columns.unsqueeze(-2))
}

fn only(logits: &Tensor, kept: &Tensor) -> Tensor {
    logits.where_scalarother(kept, f64::NEG_INFINITY)
}

fn signs(matches: &Tensor) -> Tensor {
    matches.to_kind(Kind::Float) * 2.0 - 1.0
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Works the sum out from each run's own matrix.
    fn plainly(pairs: &Pairs, kind: Likelihood, run: i64) -> Tensor {
        let of_run = |run: &Pairs| {
            let (logits, keys) = (run.left.mm(&run.right.tr()), run.keys_or_places());
            let labels = keys.view([-1, 1]).eq_tensor(&keys).to_kind(Kind::Float);
            let Likelihood::Sigmoid(bias) = kind else {
                let along = |axis| {
                    (logits.softmax(axis, None) * &labels).sum_dim_intlist(axis, false, None)
                };
                return (along(0).log() + along(1).log()).sum(None);
            };
            -(logits + bias).binary_cross_entropy_with_logits::<Tensor>(
                &labels,
                None,
                None,
                tch::Reduction::Sum,
            )
        };
        pairs.parts(|all| all.split(run, 0)).iter().map(of_run).sum()
    }

    #[test]
    fn any_run_and_tile_give_the_value_and_gradients_of_each_runs_own_matrix() {
        for (is_sigmoid, has_keys) in [(false, false), (false, true), (true, false), (true, true)] {
            let results = |sum: &dyn Fn(&Pairs, Likelihood) -> Tensor| {
                let wave =
                    Tensor::arange(2 * 11 * 4 + 1, tch::kind::FLOAT_CPU).square().sin() * 2.0;
                let wave = wave.set_requires_grad(true);
                let (sides, bias) = (wave.narrow(0, 0, 88).view([2, 11, 4]), wave.get(88));
                let keys =
                    has_keys.then(|| Tensor::from_slice(&[7_i64, 7, 1, 2, 3, 7, 2, 4, 5, 5, 1]));
                let kind =
                    if is_sigmoid { Likelihood::Sigmoid(&bias) } else { Likelihood::Softmax };
                let sum = sum(&Pairs { left: sides.get(0), right: sides.get(1), keys }, kind);
                sum.backward();
                (sum, wave.grad())
            };
            for run in [2, 4, 6, 11] {
                let (expected_sum, expected_gradient) =
                    results(&|pairs, kind| plainly(pairs, kind, run));
                for tile in [1, 3, 5, 11, 1024] {
                    let (sum, gradient) =
                        results(&|pairs, kind| pairs.log_likelihood(kind, run, tile));
                    let case = format!("{is_sigmoid}, {has_keys}, runs of {run}, tiles of {tile}");
                    assert!(sum.allclose(&expected_sum, 1e-5, 0.0, false), "{case}");
                    assert!(gradient.allclose(&expected_gradient, 1e-4, 1e-5, false), "{case}");
                }
            }
        }
    }
}

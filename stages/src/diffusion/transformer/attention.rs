//! Causal attention over the clean stream, with rotary positions.

use baton_runtime::{Context, Scope};
use tch::{Kind, Tensor};

use super::Config;
use crate::diffusion::scaled::Scaled;
use crate::nn::attention;

const ROTARY_BASE: f64 = 10_000.0;

/// This says where the rows of a stream stand in their sequences.
pub struct Places {
    /// The positions are `[sequences or 1, 1, rows, 1]`.
    positions: Tensor,
    cosines: Tensor,
    /// The sines are negated in the first half of a head.
    sines: Tensor,
}

impl Places {
    /// Makes the places from whole numbers `[sequences or 1, rows]`, for heads of this even width.
    pub fn new(positions: &Tensor, head_width: i64) -> Self {
        let (positions, pairs) = (positions.unsqueeze(1).unsqueeze(3), head_width / 2);
        let pair = Tensor::arange(pairs, (Kind::Float, positions.device()));
        let angles = &positions * (pair * (-ROTARY_BASE.ln() / pairs as f64)).exp();
        let (cosines, sines) = (angles.cos(), angles.sin());
        Self {
            positions,
            cosines: Tensor::cat(&[&cosines, &cosines], 3),
            sines: Tensor::cat(&[-&sines, sines], 3),
        }
    }

    /// Makes the places of the rows of `stream`, one after another from the position `first`.
    pub fn from(first: i64, stream: &Tensor, head_width: i64) -> Self {
        let options = (Kind::Int64, stream.device());
        let positions = Tensor::arange_start(first, first + stream.size()[1], options);
        Self::new(&positions.unsqueeze(0), head_width)
    }

    /// Turns each pair of one value from the first half of a head and one from the second.
    fn rotate(&self, heads: &Tensor) -> Tensor {
        let swapped = heads.roll(heads.size()[3] / 2, 3);
        (heads * &self.cosines + swapped * &self.sines).to_kind(heads.kind())
    }
}

/// A memory has the rotated keys and the values of a sequence, from its start. Both are
/// `[sequences, heads, rows, _]`.
pub struct Memory {
    keys: Tensor,
    values: Tensor,
}

impl Memory {
    pub fn kept(context: &Context, name: &str) -> Option<Self> {
        let kept = |part| context.kept(&format!("{name} {part}"));
        Some(Self { keys: kept("keys")?, values: kept("values")? })
    }

    /// Puts these rows after those that are kept under `name`, and keeps all.
    pub fn appended(self, context: &mut Context, name: &str) -> Self {
        let all = match Self::kept(context, name) {
            Some(Self { keys, values }) => Self {
                keys: Tensor::cat(&[keys, self.keys], 2),
                values: Tensor::cat(&[values, self.values], 2),
            },
            None => self,
        };
        context.keep(&format!("{name} keys"), &all.keys);
        context.keep(&format!("{name} values"), &all.values);
        all
    }

    pub fn rows(&self) -> i64 {
        self.keys.size()[2]
    }
}

pub struct Attention {
    query: Scaled,
    key: Scaled,
    value: Scaled,
    output: Scaled,
    heads: i64,
}

impl Attention {
    pub fn new(scope: &mut Scope, name: &str, config: &Config) -> Self {
        let &Config { width, heads, key_width, value_width, .. } = config;
        let mut map = |part, shape: [i64; 2]| Scaled::new(scope, &format!("{name}.{part}"), &shape);
        Self {
            query: map("query", [heads * key_width, width]),
            key: map("key", [heads * key_width, width]),
            value: map("value", [heads * value_width, width]),
            output: map("output", [width, heads * value_width]),
            heads,
        }
    }

    pub fn memorise(&self, context: &mut Context, clean: &Tensor, places: &Places) -> Memory {
        let keys = places.rotate(&self.split(&self.key.apply(context, clean)));
        Memory { keys, values: self.split(&self.value.apply(context, clean)) }
    }

    /// Attends from `stream` to `memory`. Each row sees the memory up to its own position, and so never
    /// the padding at the end.
    pub fn attend(
        &self,
        context: &mut Context,
        stream: &Tensor,
        places: &Places,
        memory: &Memory,
    ) -> Tensor {
        let queries = places.rotate(&self.split(&self.query.apply(context, stream)));
        let key_positions = Tensor::arange(memory.rows(), (Kind::Int64, stream.device()));
        let visible = places.positions.ge_tensor(&key_positions);
        let mixed = attention(&queries, &memory.keys, &memory.values, Some(&visible));
        self.output.apply(context, &mixed.transpose(1, 2).flatten(2, 3))
    }

    fn split(&self, rows: &Tensor) -> Tensor {
        rows.unflatten(2, [self.heads, -1]).transpose(1, 2)
    }
}

//! Attention within each frame of `[clips, frames, tokens, width]`.

use baton_runtime::Context;
use baton_torch_ext::kernels::{AttentionGroup, Projections, Rows, grouped_attention};
use tch::Tensor;

use crate::nn::attention;
use crate::tokens::{Queries, Sequences};

/// Each frame is a sequence. All are equally long, so attention needs no mask. It has no dropout.
pub struct Frames;

impl Sequences for Frames {
    fn select(&self, tokens: &Tensor, queries: Queries) -> Tensor {
        match queries {
            Queries::All => tokens.shallow_clone(),
            Queries::First => tokens.narrow(2, 0, 1),
            Queries::Last => tokens.narrow(2, -1, 1),
        }
    }

    fn attend(
        &self,
        _: &mut Context,
        projections: Projections<&Tensor>,
        _: Queries,
        heads: i64,
        _: f64,
    ) -> Tensor {
        attend(projections, heads)
    }
}

/// A frame may have fewer queries than keys. The result has the queries' shape.
pub fn attend(projections: Projections<&Tensor>, heads: i64) -> Tensor {
    let (asking, seen) = match projections {
        Projections::Joined(all) => (all, all),
        Projections::Apart([query, key, _]) => (query, key),
    };
    let (shape, keys) = (asking.size(), seen.size()[2] as usize);
    let groups = || {
        let rows = |frame: usize, count: usize| Rows::run(frame * count, count);
        let group =
            |at| AttentionGroup { queries: rows(at, shape[2] as usize), keys: rows(at, keys) };
        (0..(shape[0] * shape[1]) as usize).map(group).collect()
    };
    grouped_attention(projections, heads, None, groups).unwrap_or_else(|| {
        let parts = match projections {
            Projections::Joined(all) => all.chunk(3, 3),
            Projections::Apart(parts) => parts.map(Tensor::shallow_clone).into(),
        };
        let by_head = |at: usize| parts[at].flatten(0, 1).unflatten(2, [heads, -1]).transpose(1, 2);
        let mixed = attention(&by_head(0), &by_head(1), &by_head(2), None);
        mixed.transpose(1, 2).flatten(2, 3).unflatten(0, &shape[..2])
    })
}

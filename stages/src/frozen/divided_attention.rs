//! Attention in which a patch sees the class token and one group of patches, and the class token
//! sees everything. Token 0 is the class token; patch `n` of frame `f` is `1 + f * patches + n`.

use baton_runtime::{Context, Scope};
use tch::{Kind, Tensor};

use super::VideoConfig;
use crate::nn::{Linear, LinearInit, attention};

/// Up to this many tokens, one masked product is faster than many small ones. Beyond it, the
/// product's quadratic cost takes over.
const MOST_TOKENS_UNDER_A_MASK: i64 = 256;

/// Which patches form a group.
#[derive(Clone, Copy, PartialEq)]
pub enum Axis {
    /// Those at one position, in all frames.
    Time,
    /// Those of one frame.
    Space,
}

pub struct DividedAttention {
    qkv: Linear,
    projection: Linear,
    axis: Axis,
    heads: i64,
    patches: i64,
}

impl DividedAttention {
    pub fn new(
        scope: &mut Scope,
        name: &str,
        config: &VideoConfig,
        axis: Axis,
        [qkv, projection]: [LinearInit; 2],
    ) -> Self {
        let width = config.width;
        Self {
            qkv: Linear::new(scope, &format!("{name}.qkv"), &[3 * width, width], qkv),
            projection: Linear::new(scope, &format!("{name}.proj"), &[width, width], projection),
            axis,
            heads: config.heads,
            patches: config.patches(),
        }
    }

    /// `[clips, tokens, width]` to the same, or with `class_only` to `[clips, 1, width]`.
    pub fn apply(&self, context: &mut Context, tokens: &Tensor, class_only: bool) -> Tensor {
        let parts = self.qkv.apply(context, tokens).unflatten(2, [3, self.heads, -1]).unbind(2);
        let [query, key, value] = [0, 1, 2].map(|part| parts[part].transpose(1, 2));
        let mixed = if class_only {
            attention(&query.narrow(2, 0, 1), &key, &value, None)
        } else if query.size()[2] <= MOST_TOKENS_UNDER_A_MASK {
            masked([&query, &key, &value], self.axis, self.patches)
        } else {
            grouped([&query, &key, &value], self.axis, self.patches)
        };
        self.projection.apply(context, &mixed.transpose(1, 2).flatten(2, 3))
    }
}

/// All are `[clips, heads, tokens, head]`.
fn masked([query, key, value]: [&Tensor; 3], axis: Axis, patches: i64) -> Tensor {
    let patch = Tensor::arange(query.size()[2] - 1, (Kind::Int64, query.device()));
    let group = match axis {
        Axis::Time => patch.remainder(patches),
        Axis::Space => patch.floor_divide_scalar(patches),
    };
    let visible = group.unsqueeze(1).eq_tensor(&group).pad([1, 0, 1, 0], "constant", 1.0);
    attention(query, key, value, Some(&visible))
}

/// The same result as [`masked`], from one small attention per group.
fn grouped([query, key, value]: [&Tensor; 3], axis: Axis, patches: i64) -> Tensor {
    // Between [clips, heads, frames, patches, head] and [clips, heads, groups, members, head].
    let turn = |grid: Tensor| if axis == Axis::Time { grid.transpose(2, 3) } else { grid };
    let groups = |tokens: &Tensor| turn(tokens.slice(2, 1, None, 1).unflatten(2, [-1, patches]));
    let with_class = |tokens: &Tensor| {
        let members = groups(tokens);
        let class =
            tokens.narrow(2, 0, 1).unsqueeze(2).expand([-1, -1, members.size()[2], -1, -1], false);
        Tensor::cat(&[class, members], 3).flatten(1, 2)
    };
    let asking = groups(query);
    let mixed = attention(&asking.flatten(1, 2), &with_class(key), &with_class(value), None);
    let class = attention(&query.narrow(2, 0, 1), key, value, None);
    Tensor::cat(&[class, turn(mixed.reshape(asking.size())).flatten(2, 3)], 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_give_the_values_and_gradients_of_the_mask() {
        let (frames, patches) = (3, 4);
        let shape = [3, 2, 2, 1 + frames * patches, 5];
        let count: i64 = shape.iter().product();
        let wave =
            || (Tensor::arange(count, (Kind::Double, tch::Device::Cpu)) * 1.7).sin().view(shape);
        for axis in [Axis::Time, Axis::Space] {
            let [by_mask, by_groups] = [masked, grouped].map(|attend| {
                let qkv = wave().set_requires_grad(true);
                let mixed = attend([&qkv.get(0), &qkv.get(1), &qkv.get(2)], axis, patches);
                (&mixed * wave().get(1)).sum(None).backward();
                (mixed, qkv.grad())
            });
            assert!(by_groups.0.allclose(&by_mask.0, 1e-10, 1e-12, false));
            assert!(by_groups.1.allclose(&by_mask.1, 1e-10, 1e-12, false));
        }
    }
}

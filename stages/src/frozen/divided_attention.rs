//! Attention in which a patch sees the class token and one group of patches, and the class token
//! sees everything. Token 0 is the class token; patch `n` of frame `f` is `1 + f * patches + n`.

use baton_runtime::{Context, Scope};
use baton_torch_ext::kernels::{Group, Projections, Rows, grouped_attention};
use tch::{Kind, Tensor};

use super::VideoConfig;
use crate::nn::{Linear, LinearInit, attention};

/// In libtorch, up to this many tokens, one masked product is faster than many small ones. Beyond
/// it, the product's quadratic cost takes over.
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
    pattern: Pattern,
}

/// Who sees whom.
#[derive(Clone, Copy)]
struct Pattern {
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
            pattern: Pattern { axis, heads: config.heads, patches: config.patches() },
        }
    }

    /// `[clips, tokens, width]` to the same, or with `class_only` to `[clips, 1, width]`.
    pub fn apply(&self, context: &mut Context, tokens: &Tensor, class_only: bool) -> Tensor {
        let (qkv, pattern) = (self.qkv.apply(context, tokens), self.pattern);
        let mixed = pattern
            .by_kernel(&qkv, class_only)
            .unwrap_or_else(|| pattern.by_libtorch(&qkv, class_only));
        self.projection.apply(context, &mixed)
    }
}

/// From `[clips, tokens, 3 * width]` to the shape that [`DividedAttention::apply`] gives.
impl Pattern {
    fn by_kernel(self, qkv: &Tensor, class_only: bool) -> Option<Tensor> {
        let groups = || {
            let (shape, mut groups) = (qkv.size(), Vec::new());
            let [clips, tokens, patches] =
                [shape[0], shape[1], self.patches].map(|size| size as usize);
            let frames = (tokens - 1) / patches;
            for class in (0..clips).map(|clip| clip * tokens) {
                groups.push(Group { queries: Rows::run(class, 1), keys: Rows::run(class, tokens) });
                let group = |members: Rows| Group { queries: members, keys: members.after(class) };
                let position = |patch| group(Rows::spaced(class + 1 + patch, patches, frames));
                let frame = |frame| group(Rows::run(class + 1 + frame * patches, patches));
                match self.axis {
                    _ if class_only => {}
                    Axis::Time => groups.extend((0..patches).map(position)),
                    Axis::Space => groups.extend((0..frames).map(frame)),
                }
            }
            groups
        };
        let mixed = grouped_attention(Projections::Joined(qkv), self.heads, None, groups)?;
        Some(if class_only { mixed.narrow(1, 0, 1) } else { mixed })
    }

    fn by_libtorch(self, qkv: &Tensor, class_only: bool) -> Tensor {
        let parts = qkv.unflatten(2, [3, self.heads, -1]).unbind(2);
        let [query, key, value] = [0, 1, 2].map(|part| parts[part].transpose(1, 2));
        let mixed = if class_only {
            attention(&query.narrow(2, 0, 1), &key, &value, None)
        } else if query.size()[2] <= MOST_TOKENS_UNDER_A_MASK {
            masked([&query, &key, &value], self.axis, self.patches)
        } else {
            grouped([&query, &key, &value], self.axis, self.patches)
        };
        mixed.transpose(1, 2).flatten(2, 3)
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

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn the_kernel_gives_the_values_and_gradients_of_libtorch() {
        let wave = |shape: &[i64]| {
            (Tensor::arange(shape.iter().product::<i64>(), tch::kind::FLOAT_CPU) * 1.7)
                .sin()
                .view(shape)
        };
        for (frames, patches) in [(1, 1), (1, 9), (3, 4), (5, 64)] {
            for (axis, class_only) in
                [(Axis::Time, false), (Axis::Space, false), (Axis::Space, true)]
            {
                let pattern = Pattern { axis, heads: 2, patches };
                let [by_kernel, by_libtorch] = [true, false].map(|use_kernel| {
                    let qkv = wave(&[2, 1 + frames * patches, 48]).set_requires_grad(true);
                    let mixed = match use_kernel {
                        true => pattern.by_kernel(&qkv, class_only).unwrap(),
                        false => pattern.by_libtorch(&qkv, class_only),
                    };
                    (&mixed * wave(&mixed.size())).sum(None).backward();
                    (mixed, qkv.grad())
                });
                assert!(by_kernel.0.allclose(&by_libtorch.0, 1e-4, 1e-5, false));
                assert!(by_kernel.1.allclose(&by_libtorch.1, 1e-4, 1e-5, false));
            }
        }
    }
}

//! Attention in which a patch sees the class token and one group of patches, and the class token
//! sees everything. Token 0 is the class token; patch `n` of frame `f` is `1 + f * patches + n`.

use baton_runtime::{Context, Scope};
use baton_torch_ext::kernels::{AttentionGroup, Projections, Rows, grouped_attention};
use tch::{Device, Kind, Tensor};

use super::VideoConfig;
use crate::nn::{Linear, LinearInit, attention};

/// In libtorch, up to this many tokens, one masked product is faster than many small ones. Beyond
/// it, the product's quadratic cost takes over.
const MOST_TOKENS_UNDER_A_MASK: i64 = 256;

/// A GPU's attention works on tiles of about this many queries, and takes memory for whole ones. So
/// attention groups that are much smaller share a tile, under a mask.
const TILE: i64 = 128;

/// An axis says which patches form an attention group.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Axis {
    /// The patches at one position, in all frames, see each other.
    Time,
    /// The patches of one frame see each other.
    Space,
}

pub struct DividedAttention {
    qkv: Linear,
    projection: Linear,
    pattern: Pattern,
}

/// A pattern says which tokens see which.
#[derive(Clone, Copy)]
struct Pattern {
    axis: Axis,
    heads: i64,
    patches: i64,
}

/// A mask says which tokens see which, among the class token and `frames` of `patches`.
#[derive(Debug, Clone, Copy)]
struct Mask {
    axis: Axis,
    frames: i64,
    patches: i64,
    kind: Kind,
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

    /// Maps `[clips, tokens, width]` to the same shape, or with `class_only` to `[clips, 1, width]`.
    pub fn apply(&self, context: &mut Context, tokens: &Tensor, class_only: bool) -> Tensor {
        let (qkv, pattern) = (self.qkv.apply(context, tokens), self.pattern);
        let made_once = |mask: Mask| context.constant(&format!("{mask:?}"), |to| mask.on(to));
        let mixed = pattern
            .by_kernel(&qkv, class_only)
            .unwrap_or_else(|| pattern.by_libtorch(&qkv, class_only, &made_once));
        self.projection.apply(context, &mixed)
    }
}

/// These methods attend from `[clips, tokens, 3 * width]` to the shape that [`DividedAttention::apply`]
/// gives.
impl Pattern {
    fn by_kernel(self, qkv: &Tensor, class_only: bool) -> Option<Tensor> {
        let groups = || {
            let (shape, mut groups) = (qkv.size(), Vec::new());
            let [clips, tokens, patches] =
                [shape[0], shape[1], self.patches].map(|size| size as usize);
            let frames = (tokens - 1) / patches;
            for class in (0..clips).map(|clip| clip * tokens) {
                groups.push(AttentionGroup {
                    queries: Rows::run(class, 1),
                    keys: Rows::run(class, tokens),
                });
                let group =
                    |members: Rows| AttentionGroup { queries: members, keys: members.after(class) };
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

    fn by_libtorch(self, qkv: &Tensor, class_only: bool, masks: Masks) -> Tensor {
        if class_only {
            self.of_class(qkv)
        } else if qkv.size()[1] <= MOST_TOKENS_UNDER_A_MASK {
            self.masked(qkv, masks)
        } else {
            self.grouped(qkv, masks)
        }
    }

    fn of_class(self, qkv: &Tensor) -> Tensor {
        let [query, key, value] = self.split(qkv);
        joined(&attention(&query.narrow(2, 0, 1), &key, &value, None))
    }

    fn masked(self, qkv: &Tensor, masks: Masks) -> Tensor {
        let (Self { axis, patches, .. }, [query, key, value]) = (self, self.split(qkv));
        let frames = (qkv.size()[1] - 1) / patches;
        let mask = masks(Mask { axis, frames, patches, kind: qkv.kind() });
        joined(&attention(&query, &key, &value, Some(&mask)))
    }

    /// Gives the same result as [`Self::masked`], from short sequences that each have whole attention
    /// groups after a copy of the class token.
    fn grouped(self, qkv: &Tensor, masks: Masks) -> Tensor {
        let (clips, members) = (qkv.size()[0], qkv.size()[1] - 1);
        let frames = members / self.patches;
        let fits = |run: &i64| self.patches % run == 0 && run * frames < TILE;
        // The positions in one sequence. Over space a sequence is one frame.
        let run = (1..=self.patches).rev().find(fits).unwrap_or(1);
        let parts = qkv.split_with_sizes([1, members], 1);
        // To and from [clips, sequences, members, width].
        let (shape, order) = match self.axis {
            Axis::Time => ([frames, self.patches / run, run], [0, 2, 1, 3, 4]),
            Axis::Space => ([frames, 1, self.patches], [0, 1, 2, 3, 4]),
        };
        let turned = parts[1].unflatten(1, shape).permute(order);
        let class = parts[0].unsqueeze(1).expand([-1, turned.size()[1], -1, -1], false);
        let sequences = Tensor::cat(&[class, turned.flatten(2, 3)], 2).flatten(0, 1);
        let mixed = match self.axis {
            Axis::Time => Self { patches: run, ..self }.masked(&sequences, masks),
            Axis::Space => {
                let [query, key, value] = self.split(&sequences);
                joined(&attention(&query, &key, &value, None))
            }
        };
        let mixed = mixed.slice(1, 1, None, 1).unflatten(0, [clips, -1]);
        let mixed = mixed.unflatten(2, &turned.size()[2..4]).permute(order).flatten(1, 3);
        Tensor::cat(&[self.of_class(qkv), mixed], 1)
    }

    /// Returns the queries, keys and values, each `[clips, heads, tokens, head]`.
    fn split(self, qkv: &Tensor) -> [Tensor; 3] {
        let parts = qkv.unflatten(2, [3, self.heads, -1]).unbind(2);
        [0, 1, 2].map(|part| parts[part].transpose(1, 2))
    }
}

/// Joins the heads of `[clips, heads, tokens, head]` into `[clips, tokens, width]`.
fn joined(heads: &Tensor) -> Tensor {
    heads.transpose(1, 2).flatten(2, 3)
}

type Masks<'a> = &'a dyn Fn(Mask) -> Tensor;

impl Mask {
    /// Builds the tensor to add to the scores. Its rows are aligned as a GPU's kernel needs, which else
    /// copies it.
    fn on(self, device: Device) -> Tensor {
        let members = self.frames * self.patches;
        let patch = Tensor::arange(members, (Kind::Int64, device));
        let group = match self.axis {
            Axis::Time => patch.remainder(self.patches),
            Axis::Space => patch.floor_divide_scalar(self.patches),
        };
        let visible = group.unsqueeze(1).eq_tensor(&group).to_kind(self.kind);
        let spare = 15 - members % 16;
        visible.log().constant_pad_nd([1, spare, 1, 0]).narrow(1, 0, 1 + members)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_give_the_values_and_gradients_of_the_mask() {
        // Over time the first fits one tile, the second takes three, and the third has no run.
        for (frames, patches) in [(3, 4), (8, 36), (128, 2)] {
            let wave = |width: i64| {
                let count = 2 * (1 + frames * patches) * width;
                let steps = Tensor::arange(count, (Kind::Double, Device::Cpu));
                (steps * 1.7).sin().view([2, -1, width])
            };
            for axis in [Axis::Time, Axis::Space] {
                let [by_mask, by_groups] = [Pattern::masked, Pattern::grouped].map(|attend| {
                    let qkv = wave(30).set_requires_grad(true);
                    let mixed = attend(Pattern { axis, heads: 2, patches }, &qkv, &on_cpu);
                    (&mixed * wave(10)).sum(None).backward();
                    (mixed, qkv.grad())
                });
                assert!(by_groups.0.allclose(&by_mask.0, 1e-10, 1e-12, false));
                assert!(by_groups.1.allclose(&by_mask.1, 1e-10, 1e-12, false));
            }
        }
    }

    fn on_cpu(mask: Mask) -> Tensor {
        mask.on(Device::Cpu)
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
                        false => pattern.by_libtorch(&qkv, class_only, &on_cpu),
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

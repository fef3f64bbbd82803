//! The weights in half precision. Each keeps its memory for good, which CUDA graphs rely on, and all
//! are cast again at once after they have changed.

use baton_torch_ext::lists;
use rustc_hash::FxHashMap;
use tch::{Kind, Tensor};

use crate::{Parameter, Result};

#[derive(Default)]
pub struct Casts {
    /// Each cast is of one weight, or of several that are joined along their first dimension.
    joined: FxHashMap<Box<[Parameter]>, Tensor>,
    /// This pairs each part of the casts with its f32 weight.
    parts: Vec<[Tensor; 2]>,
    pub are_stale: bool,
}

impl Casts {
    pub fn get(&self, parameters: &[Parameter]) -> Option<Tensor> {
        self.joined.get(parameters).map(Tensor::shallow_clone)
    }

    pub fn add(&mut self, parameters: &[Parameter], weights: &[&Tensor], kind: Kind) -> Tensor {
        let (mut shape, lengths) = (weights[0].size(), weights.iter().map(|it| it.size()[0]));
        let lengths: Vec<_> = lengths.collect();
        shape[0] = lengths.iter().sum();
        let joined = Tensor::empty(shape, (kind, weights[0].device()));
        for (mut part, weight) in joined.split_with_sizes(lengths, 0).into_iter().zip(weights) {
            assert_eq!(part.size(), weight.size(), "it joins weights of different widths");
            part.copy_(weight);
            self.parts.push([part, weight.shallow_clone()]);
        }
        self.joined.insert(parameters.into(), joined.shallow_clone());
        joined
    }

    pub fn renew(&mut self) -> Result<()> {
        if std::mem::take(&mut self.are_stale) {
            lists::copy(self.parts.iter().map(|[cast, weight]| (cast, weight)))?;
        }
        Ok(())
    }
}

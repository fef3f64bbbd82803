//! What layers keep on their device from one forward run to the next, for generation.

use std::cell::RefCell;
use std::collections::HashMap;

use baton_torch_ext::memory::uncharged;
use tch::Tensor;

/// A layer's index and a micro-batch's.
pub type Keeper = (usize, usize);

#[derive(Default)]
pub struct Kept(RefCell<HashMap<Keeper, HashMap<String, Tensor>>>);

impl Kept {
    /// Takes a copy, which no plan counts and so no account is charged for.
    pub fn put(&self, keeper: Keeper, name: &str, tensor: &Tensor) {
        let copy = uncharged(|| tensor.detach().copy());
        self.0.borrow_mut().entry(keeper).or_default().insert(name.to_owned(), copy);
    }

    pub fn get(&self, keeper: Keeper, name: &str) -> Option<Tensor> {
        Some(self.0.borrow().get(&keeper)?.get(name)?.shallow_clone())
    }
}

//! What layers keep on their device from one forward run to the next, for generation.

use std::cell::RefCell;
use std::collections::HashMap;

use baton_torch_ext::memory::uncharged;
use tch::Tensor;

/// Kept tensors are filed under a layer's index and a micro-batch's.
pub type Key = (usize, usize);

#[derive(Default)]
pub struct Kept(RefCell<HashMap<Key, HashMap<String, Tensor>>>);

impl Kept {
    /// Keeps a copy of the tensor. No plan counts the copy, so no account is charged for it.
    pub fn put(&self, key: Key, name: &str, tensor: &Tensor) {
        let copy = uncharged(|| tensor.detach().copy());
        self.0.borrow_mut().entry(key).or_default().insert(name.to_owned(), copy);
    }

    pub fn get(&self, key: Key, name: &str) -> Option<Tensor> {
        Some(self.0.borrow().get(&key)?.get(name)?.shallow_clone())
    }
}

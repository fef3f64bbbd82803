//! Remembers an answer about each file, where finding it takes many reads.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::storage::Blob;

/// All answers are dropped when there are this many, which take about 64 MiB.
const MOST_FILES: usize = 1 << 18;

pub(super) struct Memo(Mutex<BTreeMap<String, bool>>);

impl Memo {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn get(&self, file: &Blob) -> Option<bool> {
        self.answers().get(file.identity()).copied()
    }

    pub fn set(&self, file: &Blob, answer: bool) {
        let mut answers = self.answers();
        if answers.len() >= MOST_FILES {
            answers.clear();
        }
        answers.insert(file.identity().to_owned(), answer);
    }

    fn answers(&self) -> MutexGuard<'_, BTreeMap<String, bool>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

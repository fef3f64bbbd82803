//! Stores millions of paths and captions in a few allocations.

use std::ops::Range;

/// Holds relative paths, each with its captions.
#[derive(Clone, Debug, Default)]
pub(super) struct Items {
    paths: Strings,
    captions: Strings,
    /// Each entry counts the captions up to and including those of its item.
    caption_ends: Vec<usize>,
}

impl Items {
    pub fn push<'a>(&mut self, path: &str, captions: impl IntoIterator<Item = &'a str>) {
        self.paths.push(path);
        captions.into_iter().for_each(|caption| self.captions.push(caption));
        self.caption_ends.push(self.captions.ends.len());
    }

    pub fn len(&self) -> usize {
        self.caption_ends.len()
    }

    pub fn path(&self, item: usize) -> &str {
        self.paths.get(item)
    }

    /// Returns what to pass to [`caption`](Self::caption) for the captions of `item`.
    pub fn caption_numbers(&self, item: usize) -> Range<usize> {
        span(&self.caption_ends, item)
    }

    pub fn caption(&self, number: usize) -> &str {
        self.captions.get(number)
    }

    pub fn select(&self, items: &[usize]) -> Self {
        let mut selected = Self::default();
        for &item in items {
            let captions = self.caption_numbers(item).map(|number| self.caption(number));
            selected.push(self.path(item), captions);
        }
        selected
    }
}

#[derive(Clone, Debug, Default)]
struct Strings {
    text: String,
    ends: Vec<usize>,
}

impl Strings {
    fn push(&mut self, string: &str) {
        self.text.push_str(string);
        self.ends.push(self.text.len());
    }

    fn get(&self, index: usize) -> &str {
        &self.text[span(&self.ends, index)]
    }
}

fn span(ends: &[usize], index: usize) -> Range<usize> {
    index.checked_sub(1).map_or(0, |previous| ends[previous])..ends[index]
}

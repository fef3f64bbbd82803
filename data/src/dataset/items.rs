//! Stores millions of paths and captions in a few allocations.

use std::ops::Range;

use crate::Segment;

/// Holds relative paths, each with its captions.
#[derive(Clone, Debug, Default)]
pub(super) struct Items {
    paths: Strings,
    captions: Strings,
    /// Each entry counts the captions up to and including those of its item.
    caption_ends: Vec<usize>,
    /// It ends with the last item that is a segment.
    segments: Vec<Option<Segment>>,
}

impl Items {
    pub fn push<'a>(&mut self, path: &str, captions: impl IntoIterator<Item = &'a str>) {
        self.paths.push(path);
        captions.into_iter().for_each(|caption| self.captions.push(caption));
        self.caption_ends.push(self.captions.ends.len());
    }

    /// Makes the item that was pushed last a segment of its file.
    pub fn cut_last(&mut self, segment: Option<Segment>) {
        if segment.is_some() {
            self.segments.resize(self.len() - 1, None);
            self.segments.push(segment);
        }
    }

    pub fn segment(&self, item: usize) -> Option<Segment> {
        self.segments.get(item).copied().flatten()
    }

    pub fn len(&self) -> usize {
        self.caption_ends.len()
    }

    pub fn path(&self, item: usize) -> &str {
        self.paths.get(item)
    }

    pub fn captions(&self, item: usize) -> impl ExactSizeIterator<Item = &str> {
        span(&self.caption_ends, item).map(|number| self.captions.get(number))
    }

    pub fn select(&self, items: &[usize]) -> Self {
        let mut selected = Self::default();
        for &item in items {
            selected.push(self.path(item), self.captions(item));
            selected.cut_last(self.segment(item));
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

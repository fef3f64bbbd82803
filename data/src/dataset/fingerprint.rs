//! Hashes what a dataset lists, so that a resume can tell whether its data is the same.

use std::path::Path;

use super::{Contents, Dataset};
use crate::Fingerprint;

impl Dataset {
    /// Hashes its paths and captions in order, and the lengths of shards' members. No video is read.
    /// Absolute paths lose the folder that they share, so that the data may move.
    pub fn fingerprint(&self) -> Fingerprint {
        let mut fingerprint = Fingerprint::of((self.len() as u64).to_le_bytes());
        if let Contents::Shards(shards) = &self.contents {
            shards.add_to(&mut fingerprint);
        }
        if let Contents::Files { items, .. } = &self.contents {
            let paths = || (0..items.len()).map(|item| Path::new(items.path(item)));
            let mut shared =
                paths().next().filter(|first| first.is_absolute()).and_then(Path::parent);
            for path in paths() {
                shared =
                    shared.and_then(|it| it.ancestors().find(|folder| path.starts_with(folder)));
            }
            for (item, path) in paths().enumerate() {
                let path = shared.and_then(|folder| path.strip_prefix(folder).ok()).unwrap_or(path);
                fingerprint.add(path.as_os_str().as_encoded_bytes());
                items.captions(item).for_each(|caption| fingerprint.add(caption));
                if let Some(segment) = items.segment(item) {
                    let times = [Some(segment.start), segment.end].into_iter().flatten();
                    times.for_each(|time| fingerprint.add(time.as_micros().to_le_bytes()));
                }
            }
        }
        fingerprint
    }
}

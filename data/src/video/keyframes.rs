//! Remembers where the keyframes of a video are, if its file does not list them.
//!
//! FFmpeg seeks in such a file, as in most FLV files and live recordings, by reading on until it gets
//! there. With these notes, only the process's first sample of it does. They never change what is found.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::container::VideoFile;

/// All notes are dropped when they have more keyframes than this, which take 64 MiB.
const MOST_KEYFRAMES: usize = 4 << 20;

/// Each keyframe has its byte offset and its time.
type Keyframes = Arc<[[i64; 2]]>;

/// It has each file's keyframes, and the number of all.
static KNOWN: Mutex<(BTreeMap<String, Keyframes>, usize)> = Mutex::new((BTreeMap::new(), 0));

/// Tells a file that has just been opened what is known of it. Returns the last keyframe's time.
pub(super) fn recall(file: &mut VideoFile) -> Option<i64> {
    let keyframes = known().0.get(file.source.file.identity()).cloned()?;
    file.add_keyframes(&keyframes);
    keyframes.last().map(|[_, time]| *time)
}

/// Notes the keyframes that have gone by, if finding them took a good part of the file.
pub(super) fn remember(file: &mut VideoFile) {
    let blob = file.source.file.clone();
    if blob.bytes_read() < blob.len() / 16 {
        return;
    }
    let (keyframes, mut known) = (file.keyframes_seen(), known());
    let before = known.0.get(blob.identity()).map_or(0, |before| before.len());
    if keyframes.len() > before {
        known.1 += keyframes.len() - before;
        known.0.insert(blob.identity().to_owned(), keyframes.into());
    }
    if known.1 > MOST_KEYFRAMES {
        *known = Default::default();
    }
}

fn known() -> MutexGuard<'static, (BTreeMap<String, Keyframes>, usize)> {
    KNOWN.lock().unwrap_or_else(PoisonError::into_inner)
}

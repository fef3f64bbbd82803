//! Chooses frames as the published trainer does: one from each of `wanted` equal segments of the clip.

use rand::Rng;

use crate::Split;

/// Returns `wanted` rising indices below `available`, which is at least 1. If there are too few
/// frames, they repeat.
pub(super) fn choose(
    available: usize,
    wanted: usize,
    split: Split,
    random: &mut impl Rng,
) -> Vec<usize> {
    if available < wanted {
        return (0..wanted).map(|segment| segment * available / wanted).collect();
    }
    let edge = |at| edge(at, available, wanted);
    (0..wanted)
        .map(|segment| (edge(segment), edge(segment + 1) - 1))
        .map(|(first, last)| match split {
            // As published, a segment's last frame is never drawn, unless it is the only one.
            Split::Training => random.random_range(first..last.max(first + 1)),
            Split::Inference => (first + last) / 2,
        })
        .collect()
}

/// Returns the published sliding windows, as rising indices: every window's first frame, then every
/// window's second, and so on. A clip that is too short for any has one.
pub(super) fn of_windows(available: usize, wanted: usize, stride: usize) -> Vec<usize> {
    let offsets = (0..(available / (wanted + 1)).max(1)).step_by(stride);
    let starts = (0..wanted).map(|segment| edge(segment, available, wanted));
    starts.flat_map(|start| offsets.clone().map(move |offset| start + offset)).collect()
}

/// Returns where segment `at` begins. It computes in floating point, as NumPy's `linspace` does,
/// because exact division gives other edges at times.
fn edge(at: usize, available: usize, wanted: usize) -> usize {
    if at == wanted { available } else { (at as f64 * (available as f64 / wanted as f64)) as usize }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::random::{Purpose, generator};

    #[test]
    fn inference_takes_the_middle_of_each_segment() {
        let mut random = generator(0, Purpose::Frames, [0; 3]);
        for (available, expected) in [
            (300, [37, 112, 187, 262]),
            (10, [0, 3, 5, 8]),
            (4, [0, 1, 2, 3]),
            (2, [0, 0, 1, 1]),
            (1, [0, 0, 0, 0]),
        ] {
            assert_eq!(choose(available, 4, Split::Inference, &mut random), expected);
        }
    }

    #[test]
    fn windows_slide_from_the_start_of_each_segment() {
        assert_eq!(of_windows(100, 2, 12), [0, 12, 24, 50, 62, 74]);
        assert_eq!(of_windows(72, 2, 12), [0, 12, 36, 48]);
        assert_eq!(of_windows(2, 4, 12), [0, 0, 1, 1]);
    }

    #[test]
    fn training_draws_all_but_the_last_frame_of_each_segment() {
        let mut random = generator(0, Purpose::Frames, [0; 3]);
        for (available, expected) in [(8, vec![0, 1, 2, 4, 5, 6]), (3, vec![0, 1]), (1, vec![0])] {
            let drawn: BTreeSet<_> =
                (0..100).flat_map(|_| choose(available, 2, Split::Training, &mut random)).collect();
            assert_eq!(Vec::from_iter(drawn), expected);
        }
    }
}

//! Cuts a long video into the stretches that an index has rows for.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use baton_data::frames::{self, Decoded};
use baton_data::{Location, Segment};

/// A video with more stretches than this has times that cannot be right.
const MOST_SEGMENTS: f64 = 1e6;

/// A stretch is a part of a file, with its start and end in seconds if the file is a video.
pub type Stretch = (Location, Option<[f64; 2]>);

pub fn parse_seconds(text: &str) -> Result<f64, &'static str> {
    let seconds = text.trim().trim_end_matches('s').parse().ok();
    seconds.filter(|it| (0.1..=86_400.0).contains(it)).ok_or("give seconds, from 0.1 to 86400")
}

/// Lists a file's stretches of about this `length`. Without one, the file is a single stretch.
pub fn of_file(file: &Path, length: Option<f64>) -> Result<Decoded<Vec<Stretch>>> {
    let whole = |times| Ok(Ok(vec![(file.into(), times)]));
    let Some(length) = length else { return whole(None) };
    let seconds = match frames::seconds(file)? {
        Ok(Some(seconds)) => seconds,
        Ok(None) => return whole(None),
        Err(reason) => return Ok(Err(reason)),
    };
    if seconds / length > MOST_SEGMENTS {
        return Ok(Err(format!("it lasts {seconds:.0} s, which makes over a million segments")));
    }
    let all = times(seconds, length);
    if let [only] = all[..] {
        return whole(Some(only));
    }
    let stretch = |(number, times @ [start, end]): (usize, &[f64; 2])| {
        let (mut location, is_last) = (Location::from(file), number + 1 == all.len());
        let [start, end] = [*start, *end].map(Duration::from_secs_f64);
        location.segment = Some(Segment { start, end: (!is_last).then_some(end) });
        (location, Some(*times))
    };
    Ok(Ok(all.iter().enumerate().map(stretch).collect()))
}

/// A rest of under half the `length` joins the stretch before it. Times are whole milliseconds.
fn times(seconds: f64, length: f64) -> Vec<[f64; 2]> {
    let count = ((seconds / length).round() as usize).max(1);
    let edge = |at: usize| if at == count { seconds } else { at as f64 * length };
    (0..count).map(|at| [at, at + 1].map(|at| (1e3 * edge(at)).round() / 1e3)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stretches_cover_the_video_and_none_is_tiny() {
        assert_eq!(times(10.2, 5.0), [[0.0, 5.0], [5.0, 10.2]]);
        assert_eq!(times(13.0, 5.0), [[0.0, 5.0], [5.0, 10.0], [10.0, 13.0]]);
        assert_eq!(times(0.04, 5.0), [[0.0, 0.04]]);
        assert_eq!(times(0.4, 0.1)[3], [0.3, 0.4]);
    }
}

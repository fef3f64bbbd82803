//! Tells how long the frames that a reader counts are on show.
//!
//! Pictures divided by the stated rate would not do: at a variable rate, a file may state any.

use std::sync::atomic::AtomicBool;

use super::container::VideoFile;
use super::form::Form;
use super::source::Source;
use super::{Result, ffi, initialise, is_long, jumps};
use crate::storage::Blob;

#[derive(Clone, Copy)]
pub(crate) enum Pace {
    /// Each second has this many frames.
    Rate(f64),
    /// All frames together take this many seconds.
    Length(f64),
}

impl Pace {
    /// Returns `None` for an image, and for an animation that FFmpeg does not read.
    pub fn of(file: &Blob, is_segment: bool) -> Result<Option<Self>> {
        initialise();
        let (source, stop) = (Source::open(file)?, AtomicBool::new(false));
        let file = (source.form == Form::Stream).then(|| VideoFile::of(source, &stop));
        let Some(mut file) = file.transpose()?.filter(|it| !it.coding.is_image) else {
            return Ok(None);
        };
        // Segments, and long videos without a table, have their frames counted at the stated rate.
        let length = match file.has_sample_table {
            _ if is_segment => None,
            true => file.seconds(),
            false if is_long(&file) || jumps::are_in(&file)? => None,
            false => length_of_packets(&mut file)?,
        };
        Ok(Some(length.map_or(Self::Rate(file.frame_rate()), Self::Length)))
    }

    pub fn seconds(self, frames: usize) -> f64 {
        match self {
            Self::Rate(rate) => frames as f64 / rate,
            Self::Length(seconds) => seconds,
        }
    }
}

/// Measures a file that has just been opened, if its packets have times. A header's length may be that
/// of the sound, and a live recording has none.
fn length_of_packets(file: &mut VideoFile) -> Result<Option<f64>> {
    let mut packets = Vec::new();
    while let Some(packet) = file.next_packet()? {
        if !ffi::is_cut_by_edit_list(&packet) {
            packets.push(([packet.pts(), packet.dts()], packet.duration()));
        }
    }
    // Some containers state only the times of decoding.
    let ticks = [0, 1].into_iter().find_map(|kind| {
        let (mut start, mut end) = (f64::INFINITY, f64::NEG_INFINITY);
        for (times, duration) in &packets {
            let time = times[kind]? as f64;
            (start, end) = (start.min(time), end.max(time + *duration as f64));
        }
        (start < end).then_some(end - start)
    });
    Ok(ticks.map(|ticks| ticks / file.ticks_per_second()))
}

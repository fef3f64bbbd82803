//! Finds out whether a stream's clock jumps, as it does where MPEG streams were joined with `cat`.
//!
//! There a time names no single frame, and the stated length is that of the last part. Only a few
//! places are looked at, so a part that is a small share of the file may go unnoticed.

use super::container::VideoFile;
use super::decode::REORDER_PACKETS;
use super::memo::Memo;
use super::{Fault, Result};

/// The clock is read at these places, in 256ths of the file. They lie closer at the ends, where a short
/// part hides most easily.
const PLACES: [u64; 24] = [
    0, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 232, 240, 248,
    252, 254,
];
/// Reordering may set the clock back by up to this many seconds.
const SLACK: f64 = 1.0;
/// FFmpeg takes a time from well before the first for one that has wrapped round, and adds a day to it.
/// So a step ahead is a jump too, if it has over this many seconds and more than all others together.
const LEAP: f64 = 3600.0;

static KNOWN: Memo = Memo::new();

/// Tells whether the file has a jump. Only a process's first call for it reads anything.
pub(super) fn are_in(file: &VideoFile) -> Result<bool> {
    if !file.is_mpeg_stream() {
        return Ok(false);
    }
    let blob = &file.source.file;
    if let Some(known) = KNOWN.get(blob) {
        return Ok(known);
    }
    let (mut file, mut times) = (file.reopened()?, Vec::new());
    for place in PLACES {
        match seconds_at(&mut file, blob.len() / 256 * place) {
            Err(Fault::Stopped) => return Err(Fault::Stopped),
            // Damage here need not harm the frames that are wanted.
            time => times.extend(time.ok().flatten()),
        }
    }
    let steps = || times.windows(2).map(|pair| pair[1] - pair[0]);
    let leap = LEAP.max(steps().sum::<f64>() / 2.0);
    let has_jump = steps().any(|step| !(-SLACK..=leap).contains(&step));
    KNOWN.set(blob, has_jump);
    Ok(has_jump)
}

/// Returns the first time that is stated soon after this byte.
fn seconds_at(file: &mut VideoFile, byte: u64) -> Result<Option<f64>> {
    if file.seek_to_byte(byte) {
        for _ in 0..REORDER_PACKETS {
            let Some(packet) = file.next_packet()? else { break };
            if let Some(ticks) = packet.dts().or(packet.pts()) {
                return Ok(Some(ticks as f64 / file.ticks_per_second()));
            }
        }
    }
    Ok(None)
}

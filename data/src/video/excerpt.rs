//! Reads only the packets around the chosen frames of a long MP4 file.
//!
//! The header lists every packet in decoding order, but FFmpeg tells a packet's place in display
//! order only once it is read. The two orders differ by a few places, so the `i`-th frame is found
//! among the packets around the `i`-th.

use std::ops::Range;

use ffmpeg_next::codec::Id;
use ffmpeg_next::{Packet, packet};

use super::clip::Clip;
use super::container::VideoFile;
use super::ffi::Sample;
use super::index::{self, Index};
use super::{Keep, Result, decode};

/// This many packets are read on each side of a frame's own, which is several times as far as
/// encoders move a picture.
const MARGIN: usize = 64;

/// An excerpt has at most this many bytes, since it is held in memory.
const MOST_PART_BYTES: usize = 256 << 20;

/// Decodes the chosen frames of a Motion JPEG file, as prepared shards hold, from their own bytes
/// alone. It returns `None` for any other file, and if a frame is damaged.
pub(super) fn of_motion_jpeg<T: Clone>(
    file: &mut VideoFile,
    choose: &dyn Fn(usize) -> Vec<usize>,
    keep: Keep<T>,
) -> Result<Option<Vec<T>>> {
    let samples = (file.coding.parameters.id() == Id::MJPEG).then(|| file.sample_table());
    let is_plain = |it: &Sample| it.is_shown && (1..=MOST_PART_BYTES).contains(&it.bytes);
    let Some(samples) = samples.flatten().filter(|all| !all.is_empty() && all.iter().all(is_plain))
    else {
        return Ok(None);
    };
    let (chosen, mut packets, mut frames) = (choose(samples.len()), Vec::new(), Vec::new());
    for repeats in chosen.chunk_by(|a, b| a == b) {
        let Sample { position, bytes, .. } = samples[repeats[0]];
        let Ok(bytes) = file.source.file.bytes_at(position as u64, bytes) else { return Ok(None) };
        let mut packet = Packet::copy(&bytes);
        packet.set_pts(Some(packets.len() as i64));
        packet.set_flags(packet::Flags::KEY);
        frames.extend(repeats.iter().map(|_| packets.len()));
        packets.push(packet);
    }
    let clip = Clip::of(file, packets);
    Index::of(&clip).map_or(Ok(None), |index| decode::from_keyframes(&clip, &index, &frames, keep))
}

pub(super) struct Excerpts {
    samples: Vec<Sample>,
    /// Each range of places starts at a keyframe, and has the frames that lie in it, counted from
    /// its start. End to end, these are the chosen frames.
    parts: Vec<(Range<usize>, Vec<usize>)>,
}

impl Excerpts {
    /// Chooses the excerpts. It returns `None` if the header does not tell enough, or if they would
    /// be most of the file.
    pub fn plan(file: &mut VideoFile, choose: &dyn Fn(usize) -> Vec<usize>) -> Option<Self> {
        if !index::shows_every_packet(file.coding.parameters.id()) {
            return None;
        }
        let samples = file.sample_table()?;
        let shown: Vec<_> = (0..samples.len()).filter(|&place| samples[place].is_shown).collect();
        // An edit list may repeat packets, and then a position does not name one.
        let is_plain = samples.is_sorted_by(|a, b| a.position < b.position)
            && samples.iter().all(|sample| sample.bytes > 0);
        if !is_plain || shown.is_empty() {
            return None;
        }

        let mut parts: Vec<(Range<usize>, Vec<usize>)> = Vec::new();
        for frame in choose(shown.len()) {
            let before = &samples[..=shown[frame].saturating_sub(MARGIN)];
            let start = before.iter().rposition(|sample| sample.is_key)?;
            let end = (shown[frame] + MARGIN).min(samples.len());
            let frame = frame - shown.partition_point(|&place| place < start);
            match parts.last_mut() {
                Some((places, frames)) if places.start == start => {
                    places.end = places.end.max(end);
                    frames.push(frame);
                }
                _ => parts.push((start..end, vec![frame])),
            }
        }
        let bytes = |samples: &[Sample]| samples.iter().map(|sample| sample.bytes).sum::<usize>();
        let sizes = || parts.iter().map(|(places, _)| bytes(&samples[places.clone()]));
        let is_worthwhile = 2 * sizes().sum::<usize>() < bytes(&samples)
            && sizes().all(|size| size <= MOST_PART_BYTES);
        is_worthwhile.then_some(Self { samples, parts })
    }

    /// Decodes the chosen frames, and leaves `file` at any position. It returns `None` if the packets
    /// or the decoder contradict the header.
    pub fn decode<T: Clone>(&self, file: &mut VideoFile, keep: Keep<T>) -> Result<Option<Vec<T>>> {
        // Frames that are lost before the first whole picture would shift every number.
        let opening = self.read(file, 0..MARGIN.min(self.samples.len()))?;
        if opening.and_then(|packets| Index::of(&Clip::of(file, packets))).is_none() {
            return Ok(None);
        }
        let mut images = Vec::new();
        for (places, frames) in &self.parts {
            let Some(packets) = self.read(file, places.clone())? else { return Ok(None) };
            let clip = Clip::of(file, packets);
            let index = Index::of_excerpt(&clip);
            let Some(index) =
                index.filter(|index| frames.iter().all(|&frame| index.reaches(frame)))
            else {
                return Ok(None);
            };
            let Some(part) = decode::from_keyframes(&clip, &index, frames, keep)? else {
                return Ok(None);
            };
            images.extend(part);
        }
        Ok(Some(images))
    }

    fn read(&self, file: &mut VideoFile, places: Range<usize>) -> Result<Option<Vec<Packet>>> {
        let samples = &self.samples[places];
        if !file.seek_to(samples[0].timestamp) {
            return Ok(None);
        }
        let mut packets = Vec::new();
        while let Some(sample) = samples.get(packets.len()) {
            let Some(packet) = file.next_packet()? else { return Ok(None) };
            match packet.position() as i64 {
                position if position == sample.position => packets.push(packet),
                position if position < samples[0].position => {}
                _ => return Ok(None),
            }
        }
        Ok(Some(packets))
    }
}

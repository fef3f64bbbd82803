//! Works out which packets a frame needs, without decoding.

use std::ops::Range;

use ffmpeg_next::Packet;
use ffmpeg_next::codec::Id;

use super::clip::Clip;
use super::ffi;

/// An MPEG-4 packet this small may be a placeholder, for which the decoder gives no picture.
const MPEG4_PLACEHOLDER_BYTES: usize = 8;

/// Describes what is known about a packet before it is decoded.
pub(super) struct Entry {
    timestamp: Option<i64>,
    is_key: bool,
    /// This tells whether the packet gives a picture. It is `None` if only the decoder can tell.
    is_shown: Option<bool>,
}

impl Entry {
    pub fn of(packet: &Packet, codec: Id) -> Self {
        let first_byte = packet.data().and_then(<[u8]>::first).copied().unwrap_or(0);
        let is_shown = match codec {
            _ if ffi::is_cut_by_edit_list(packet) => Some(false),
            // This is the `show_frame` bit, which is clear in an alternate reference frame.
            Id::VP8 => Some(first_byte & 0x10 != 0),
            Id::MPEG4 => (packet.size() > MPEG4_PLACEHOLDER_BYTES).then_some(true),
            _ => shows_every_packet(codec).then_some(true),
        };
        Self { timestamp: packet.pts(), is_key: packet.is_key(), is_shown }
    }
}

pub(super) fn shows_every_packet(codec: Id) -> bool {
    matches!(codec, Id::H264 | Id::HEVC | Id::VP9 | Id::AV1 | Id::MPEG2VIDEO | Id::PRORES)
        || matches!(codec, Id::MJPEG | Id::GIF | Id::PNG | Id::WEBP)
}

/// Identifies a packet by its presentation time, and its place in decoding order.
#[derive(Clone, Copy)]
struct Stamp {
    timestamp: i64,
    place: usize,
}

/// Indexes a clip in which every shown packet is one frame with a time of its own.
pub(super) struct Index {
    /// The frames are in display order.
    frames: Vec<Stamp>,
    /// The keyframes are in decoding order. The first is the first packet.
    keyframes: Vec<Stamp>,
    packets: usize,
}

impl Index {
    /// Indexes a clip, or returns `None` if the packets do not tell which frames a full decode would
    /// give.
    pub fn of(clip: &Clip) -> Option<Self> {
        Self::of_excerpt(clip).filter(|index| index.reaches(0))
    }

    /// Indexes a stretch from a keyframe on, whose first frames may refer to packets that it lacks.
    pub fn of_excerpt(clip: &Clip) -> Option<Self> {
        let (mut frames, mut keyframes) = (Vec::new(), Vec::new());
        let mut latest = i64::MIN;
        for (place, entry) in clip.entries.iter().enumerate() {
            let stamp = Stamp { timestamp: entry.timestamp?, place };
            if entry.is_shown? {
                // Where the clock starts again, the times do not give the frames' order.
                if entry.is_key && stamp.timestamp < latest {
                    return None;
                }
                latest = latest.max(stamp.timestamp);
                frames.push(stamp);
            }
            if entry.is_key {
                keyframes.push(stamp);
            }
        }
        frames.sort_unstable_by_key(|frame| frame.timestamp);
        let starts_cleanly = keyframes.first()?.place == 0;
        let times_differ = frames.is_sorted_by(|a, b| a.timestamp < b.timestamp);
        let packets = clip.entries.len();
        (starts_cleanly && times_differ).then_some(Self { frames, keyframes, packets })
    }

    /// Tells whether the clip has `frame`, and all that it refers to.
    pub fn reaches(&self, frame: usize) -> bool {
        self.frames.get(frame).is_some_and(|frame| self.keyframes[0].timestamp <= frame.timestamp)
    }

    pub fn frame_count(&self) -> usize {
        self.frames.len()
    }

    /// Returns the last frame that is shown by this time, or else the first.
    pub fn on_show_at(&self, time: f64) -> usize {
        self.frames.partition_point(|frame| frame.timestamp as f64 <= time).saturating_sub(1)
    }

    pub fn timestamp(&self, frame: usize) -> i64 {
        self.frames[frame].timestamp
    }

    /// Returns the ranges of packets to decode for `frames`. They rise, do not touch, and start at
    /// keyframes. Each goes on for `overrun` packets past its last frame, as far as the clip does.
    pub fn runs(&self, frames: &[usize], overrun: usize) -> Vec<Range<usize>> {
        let mut needed: Vec<_> = frames.iter().map(|&frame| self.run(self.frames[frame])).collect();
        needed.sort_unstable_by_key(|run| run.start);
        let mut runs: Vec<Range<usize>> = Vec::new();
        for mut run in needed {
            run.end = (run.end + overrun).min(self.packets);
            match runs.last_mut() {
                Some(last) if run.start <= last.end => last.end = last.end.max(run.end),
                _ => runs.push(run),
            }
        }
        runs
    }

    /// Returns the packets that a frame needs. In an open group of pictures, a frame that is stored
    /// after a keyframe but shown before it refers to the group before.
    fn run(&self, frame: Stamp) -> Range<usize> {
        let precedes = |key: &&Stamp| key.place <= frame.place && key.timestamp <= frame.timestamp;
        self.keyframes.iter().rfind(precedes).map_or(0, |key| key.place)..frame.place + 1
    }
}

//! Lists a stretch of a video stream's packets, without decoding them.

use std::ops::ControlFlow;
use std::sync::atomic::AtomicBool;

use ffmpeg_next::Packet;

use super::container::{Coding, VideoFile, check_running};
use super::index::Entry;
use super::source::Source;
use super::{Fault, Result};

/// A clip's packets stay in memory up to this size. A larger one is read a second time.
const KEPT_BYTES: usize = 64 << 20;

pub(super) struct Clip<'a> {
    pub coding: Coding,
    /// There is one entry per packet, in decoding order.
    pub entries: Vec<Entry>,
    kept: Option<Vec<Packet>>,
    source: Source,
    stop: &'a AtomicBool,
}

impl<'a> Clip<'a> {
    /// Reads a file that has just been opened to its end.
    pub fn whole(mut file: VideoFile<'a>) -> Result<Self> {
        let mut clip = Self::of(&file, Vec::new());
        let (mut bytes, mut is_whole) = (0, false);
        while let Some(packet) = file.next_packet()? {
            is_whole = !packet.is_corrupt();
            clip.entries.push(Entry::of(&packet, clip.coding.parameters.id()));
            bytes += packet.size();
            match &mut clip.kept {
                Some(kept) if bytes <= KEPT_BYTES => kept.push(packet),
                _ => clip.kept = None,
            }
            // Cameras append previews and depth maps to a photograph.
            if clip.coding.is_image {
                return Ok(clip);
            }
        }
        if is_whole { Ok(clip) } else { Err(Fault::Truncated) }
    }

    pub fn of(file: &VideoFile<'a>, packets: Vec<Packet>) -> Self {
        let codec = file.coding.parameters.id();
        Self {
            coding: file.coding.clone(),
            entries: packets.iter().map(|packet| Entry::of(packet, codec)).collect(),
            kept: Some(packets),
            source: file.source.clone(),
            stop: file.stop,
        }
    }

    /// Calls `visit` with each packet and its place in `entries`, until it breaks.
    pub fn for_each_packet(
        &self,
        mut visit: impl FnMut(usize, &Packet) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        if let Some(kept) = &self.kept {
            for (place, packet) in kept.iter().enumerate() {
                check_running(self.stop)?;
                if visit(place, packet)?.is_break() {
                    break;
                }
            }
            return Ok(());
        }
        let mut file = VideoFile::of(self.source.clone(), self.stop)?;
        for place in 0..self.entries.len() {
            if visit(place, &file.next_packet()?.ok_or(Fault::Truncated)?)?.is_break() {
                break;
            }
        }
        Ok(())
    }
}

//! Opens a local file and lists the packets of its video stream.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use ffmpeg_next::format::context::{Input, StreamIo};
use ffmpeg_next::format::stream::Disposition;
use ffmpeg_next::{Dictionary, Error, Packet, Stream, codec, format, media, packet};

use super::index::Entry;
use super::picture::Orientation;
use super::{Fault, Result};

/// Formats that hold their own pictures. Playlists, which name other files or URLs, are not here.
const FORMATS: &str = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,dv,nut,ivf,yuv4mpegpipe,h264,\
    hevc,m4v,mpegvideo,mjpeg,gif,apng,jpeg_pipe,png_pipe,webp_pipe,bmp_pipe,tiff_pipe,ppm_pipe,\
    pgm_pipe,gif_pipe";

/// A clip's packets stay in memory up to this size. A larger one is read a second time.
const KEPT_BYTES: usize = 64 << 20;

/// A file that ends before this share of the duration in its header is cut short.
const WHOLE_SHARE: f64 = 0.9;

/// The video stream of one file.
pub(super) struct Clip<'a> {
    pub parameters: codec::Parameters,
    pub orientation: Orientation,
    pub is_image: bool,
    /// One per packet, in decoding order.
    pub entries: Vec<Entry>,
    kept: Option<Vec<Packet>>,
    path: &'a Path,
    stream: usize,
    stop: &'a AtomicBool,
}

impl<'a> Clip<'a> {
    /// Reads the file to its end, without decoding.
    pub fn scan(path: &'a Path, stop: &'a AtomicBool) -> Result<Self> {
        let mut input = open(path)?;
        let stream = video_stream(&input)?;
        let matrix =
            stream.side_data().find(|data| data.kind() == packet::side_data::Type::DisplayMatrix);
        let mut clip = Self {
            parameters: stream.parameters().clone(),
            orientation: matrix.and_then(|data| Orientation::of(data.data())).unwrap_or_default(),
            is_image: input.format().name().ends_with("_pipe"),
            entries: Vec::new(),
            kept: Some(Vec::new()),
            path,
            stream: stream.index(),
            stop,
        };

        let codec = clip.parameters.id();
        let (mut bytes, mut end_seconds, mut last_is_partial) = (0, 0.0_f64, false);
        while let Some(packet) = next_packet(&mut input, stop)? {
            end_seconds = end_seconds.max(end_of(&packet, &input));
            last_is_partial = packet.is_corrupt();
            if !clip.owns(&packet) {
                continue;
            }
            clip.entries.push(Entry::of(&packet, codec));
            bytes += packet.size();
            match &mut clip.kept {
                Some(kept) if bytes <= KEPT_BYTES => kept.push(packet),
                _ => clip.kept = None,
            }
            // Cameras append previews and depth maps to a photograph.
            if clip.is_image {
                return Ok(clip);
            }
        }
        let packets = clip.entries.len();
        if packets == 0 || last_is_partial || ends_early(&input, end_seconds, packets) {
            return Err(Fault::Truncated);
        }
        Ok(clip)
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
        let mut input = open(self.path)?;
        let mut place = 0;
        while place < self.entries.len() {
            let packet = next_packet(&mut input, self.stop)?.ok_or(Fault::Truncated)?;
            if self.owns(&packet) {
                if visit(place, &packet)?.is_break() {
                    break;
                }
                place += 1;
            }
        }
        Ok(())
    }

    /// An empty packet holds no picture, and would tell the decoder that the stream has ended.
    fn owns(&self, packet: &Packet) -> bool {
        packet.stream() == self.stream && packet.size() > 0
    }
}

/// FFmpeg gets the open file and never its name, which it might take for a URL or a pattern.
fn open(path: &Path) -> Result<Input> {
    match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Err(Fault::Missing),
        Err(error) => return Err(error.into()),
        Ok(file) if !file.is_file() => return Err(Fault::NotAFile),
        Ok(file) if file.len() == 0 => return Err(Fault::Empty),
        Ok(_) => {}
    }
    let mut options = Dictionary::new();
    options.set("format_whitelist", FORMATS);
    options.set("protocol_whitelist", "none");
    let file = StreamIo::from_read_seek(File::open(path)?)?;
    format::input_from_stream(file, None, Some(options)).map_err(|error| match error {
        // The answer for a format that is not on the list.
        Error::Other { errno: ffmpeg_next::error::EINVAL } => {
            Fault::Unrecognised(Error::InvalidData)
        }
        error => Fault::Unrecognised(error),
    })
}

fn video_stream(input: &Input) -> Result<Stream<'_>> {
    let is_video = |stream: &Stream| {
        stream.parameters().medium() == media::Type::Video
            && !stream.disposition().contains(Disposition::ATTACHED_PIC)
    };
    let best = input.streams().best(media::Type::Video).filter(is_video);
    best.or_else(|| input.streams().find(is_video)).ok_or(Fault::NoVideo)
}

fn check_running(stop: &AtomicBool) -> Result<()> {
    if stop.load(Ordering::Relaxed) { Err(Fault::Stopped) } else { Ok(()) }
}

fn next_packet(input: &mut Input, stop: &AtomicBool) -> Result<Option<Packet>> {
    loop {
        check_running(stop)?;
        let mut packet = Packet::empty();
        match packet.read(input) {
            Ok(()) => return Ok(Some(packet)),
            Err(Error::Eof) => return Ok(None),
            // A transport stream says this after each stretch of bytes that it passed over.
            Err(Error::Other { errno: ffmpeg_next::error::EAGAIN }) => {}
            Err(error) => return Err(Fault::Unrecognised(error)),
        }
    }
}

fn end_of(packet: &Packet, input: &Input) -> f64 {
    let ticks = packet.pts().unwrap_or(0).saturating_add(packet.duration());
    input.stream(packet.stream()).map_or(0.0, |stream| ticks as f64 * f64::from(stream.time_base()))
}

/// Only MP4 and Matroska state a duration that can be relied on.
fn ends_early(input: &Input, end_seconds: f64, frames: usize) -> bool {
    let format = input.format();
    let states_duration = format.name().starts_with("mov") || format.name().starts_with("matroska");
    let stated_seconds = input.duration() as f64 * f64::from(ffmpeg_next::rescale::TIME_BASE);
    // The last frame's own duration may be unknown.
    let slack = 2.0 * end_seconds / frames as f64;
    states_duration && end_seconds > 0.0 && end_seconds + slack < WHOLE_SHARE * stated_seconds
}

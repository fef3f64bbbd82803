//! Reads the packets of a local file's video stream.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use ffmpeg_next::error::{EAGAIN, EINVAL};
use ffmpeg_next::format::context::{Input, StreamIo};
use ffmpeg_next::format::stream::Disposition;
use ffmpeg_next::{Dictionary, Error, Packet, Stream, codec, media, packet};

use super::picture::{Converter, Orientation};
use super::source::Source;
use super::{Fault, Result, check_size, decode, ffi};

/// These formats hold their own pictures. Playlists, which name other files or URLs, are left out.
const FORMATS: &str = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,dv,nut,ivf,yuv4mpegpipe,h264,\
    hevc,m4v,mpegvideo,mjpeg,gif,apng,jpeg_pipe,png_pipe,webp_pipe,bmp_pipe,ppm_pipe,\
    pgm_pipe,pbm_pipe,gif_pipe";

/// Holds what decoding a stream takes, beside its packets.
#[derive(Clone)]
pub(super) struct Coding {
    pub parameters: codec::Parameters,
    pub orientation: Orientation,
    pub is_image: bool,
}

impl Coding {
    pub fn converter(&self) -> Converter {
        Converter::new(self.orientation, ffi::signal_of_stream(&self.parameters))
    }
}

/// Reads the video stream of one open file.
pub(super) struct VideoFile<'a> {
    pub path: &'a Path,
    pub stop: &'a AtomicBool,
    pub coding: Coding,
    input: Input,
    stream: usize,
    has_sample_table: bool,
}

impl<'a> VideoFile<'a> {
    pub fn open(path: &'a Path, stop: &'a AtomicBool) -> Result<Self> {
        Self::of(Source::open(path)?, path, stop)
    }

    /// Reads the container's header. FFmpeg gets the open file and never its name, which it might
    /// take for a URL or a pattern.
    pub fn of(source: Source, path: &'a Path, stop: &'a AtomicBool) -> Result<Self> {
        let mut input = read_header(source.file)?;
        let is_mp4 = input.format().name().starts_with("mov");
        let is_image = input.format().name().ends_with("_pipe");
        // Probing decodes the first pictures, which an MP4 header makes needless.
        if !is_mp4 && !is_image {
            ffi::probe(&mut input, decode::options).map_err(Fault::Unrecognised)?;
        }

        let stream = video_stream(&input)?;
        let (parameters, index) = (stream.parameters().clone(), stream.index());
        let (width, height) = ffi::frame_size(&parameters);
        check_size(width, height)?;
        let matrix =
            stream.side_data().find(|data| data.kind() == packet::side_data::Type::DisplayMatrix);
        let orientation = matrix.and_then(|data| Orientation::of(data.data()));
        let orientation = orientation.unwrap_or(source.orientation);
        let coding = Coding { parameters, orientation, is_image };
        ffi::read_only_stream(&mut input, index);
        let has_sample_table = is_mp4 && !source.is_fragmented;
        Ok(Self { path, stop, coding, input, stream: index, has_sample_table })
    }

    /// Returns the stream's next packet. It skips empty ones, which hold no picture and would tell a
    /// decoder that the stream has ended.
    pub fn next_packet(&mut self) -> Result<Option<Packet>> {
        loop {
            check_running(self.stop)?;
            let mut packet = Packet::empty();
            match packet.read(&mut self.input) {
                Ok(()) if packet.stream() == self.stream && packet.size() > 0 => {
                    return Ok(Some(packet));
                }
                Err(Error::Eof) => return Ok(None),
                // A transport stream says EAGAIN after each stretch of bytes that it passed over.
                Ok(()) | Err(Error::Other { errno: EAGAIN }) => {}
                Err(error) => return Err(Fault::Unrecognised(error)),
            }
        }
    }

    /// Returns a tag of the whole file, by its name in any letter case.
    pub fn tag(&self, name: &str) -> Option<String> {
        // The library hands a file's bytes over as text without checking them.
        self.input.metadata().get(name).map(|text| String::from_utf8_lossy(text.as_bytes()).into())
    }

    /// Lists every packet in decoding order, if the header has them all.
    pub fn sample_table(&mut self) -> Option<Vec<ffi::Sample>> {
        self.has_sample_table.then(|| ffi::sample_table(&mut self.input, self.stream))
    }

    /// Seeks, and tells whether reading now goes on from `keyframe` or from one before it.
    pub fn seek(&mut self, keyframe: &ffi::Sample) -> bool {
        ffi::seek_back(&mut self.input, self.stream, keyframe.timestamp)
    }
}

pub(super) fn check_running(stop: &AtomicBool) -> Result<()> {
    if stop.load(Ordering::Relaxed) { Err(Fault::Stopped) } else { Ok(()) }
}

fn read_header(file: File) -> Result<Input> {
    let mut options = Dictionary::new();
    options.set("format_whitelist", FORMATS);
    options.set("protocol_whitelist", "none");
    ffi::read_header(StreamIo::from_read_seek(file)?, options).map_err(|error| match error {
        // FFmpeg gives this answer for a format that is not on the list.
        Error::Other { errno: EINVAL } => Fault::Unrecognised(Error::InvalidData),
        error => Fault::Unrecognised(error),
    })
}

/// Picks the video stream that is marked as the default, else the largest, else the first. It never
/// picks cover art.
fn video_stream(input: &Input) -> Result<Stream<'_>> {
    let videos = input.streams().filter(|stream| {
        stream.parameters().medium() == media::Type::Video
            && !stream.disposition().contains(Disposition::ATTACHED_PIC)
    });
    let merit = |stream: &Stream| {
        let (width, height) = ffi::frame_size(&stream.parameters());
        let is_default = stream.disposition().contains(Disposition::DEFAULT);
        (is_default, width * height, std::cmp::Reverse(stream.index()))
    };
    videos.max_by_key(merit).ok_or(Fault::NoVideo)
}

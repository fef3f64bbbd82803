//! Reads the packets of a file's video stream.

use std::sync::atomic::{AtomicBool, Ordering};

use ffmpeg_next::error::{EAGAIN, EINVAL};
use ffmpeg_next::format::context::{Input, StreamIo};
use ffmpeg_next::format::stream::Disposition;
use ffmpeg_next::{Dictionary, Error, Packet, Stream, codec, media, packet};

use super::picture::{Converter, Orientation};
use super::source::Source;
use super::unindexed::Unindexed;
use super::{Fault, Result, check_size, decode, ffi};

/// These formats hold their own pictures. Playlists, which name other files or URLs, are left out.
const FORMATS: &str = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,dv,nut,ivf,yuv4mpegpipe,h264,\
    hevc,m4v,mpegvideo,mjpeg,gif,apng,jpeg_pipe,png_pipe,webp_pipe,bmp_pipe,ppm_pipe,\
    pgm_pipe,pbm_pipe,gif_pipe";

/// FFmpeg takes a stream that states no rate to have this one.
const UNSTATED_RATE: f64 = 25.0;
/// The search for a keyframe among fragments goes back this far, and then takes any that is known.
const MOST_SECONDS_BACK: usize = 600;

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
    pub source: Source,
    pub stop: &'a AtomicBool,
    pub coding: Coding,
    input: Input,
    stream: usize,
    pub has_sample_table: bool,
}

impl<'a> VideoFile<'a> {
    /// Reads the container's header. FFmpeg gets the open file and never its name, which it might
    /// take for a URL or a pattern.
    pub fn of(source: Source, stop: &'a AtomicBool) -> Result<Self> {
        let mut input = read_header(&source)?;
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
        Ok(Self { source, stop, coding, input, stream: index, has_sample_table })
    }

    /// Opens the same file again, at its start.
    pub fn reopened(&self) -> Result<Self> {
        Self::of(self.source.clone(), self.stop)
    }

    /// Returns the length that the header states, which may be that of the sound, or a guess.
    pub fn seconds(&self) -> Option<f64> {
        let of_stream = self.video().duration() as f64 / self.ticks_per_second();
        [of_stream, self.input.duration() as f64 / 1e6].into_iter().find(|&seconds| seconds > 0.0)
    }

    /// Returns the stated frames a second.
    pub fn frame_rate(&self) -> f64 {
        let stated = [self.video().avg_frame_rate(), self.video().rate()].map(f64::from);
        stated.into_iter().find(|rate| rate.is_finite() && *rate > 0.0).unwrap_or(UNSTATED_RATE)
    }

    pub fn ticks_per_second(&self) -> f64 {
        self.video().time_base().invert().into()
    }

    fn video(&self) -> Stream<'_> {
        self.input.stream(self.stream).expect("it was found among the streams")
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

    /// Lists the byte offset and time of each keyframe that reading has passed, in the containers that
    /// may come without such a list and seek by it.
    pub fn keyframes_seen(&mut self) -> Vec<[i64; 2]> {
        if !["flv", "matroska,webm"].contains(&self.input.format().name()) {
            return Vec::new();
        }
        let keyframes =
            ffi::sample_table(&mut self.input, self.stream).into_iter().filter(|it| it.is_key);
        keyframes.map(|keyframe| [keyframe.position, keyframe.timestamp]).collect()
    }

    pub fn add_keyframes(&mut self, keyframes: &[[i64; 2]]) {
        ffi::add_keyframes(&mut self.input, self.stream, keyframes);
    }

    /// Returns the first packet after a seek whose time can be trusted. An MPEG program stream is cut into
    /// pieces regardless of its pictures. FFmpeg guesses times there until a keyframe and a new piece.
    pub fn first_sure_packet(&mut self) -> Result<Option<Packet>> {
        let (is_cut_anywhere, mut had_key) = (self.input.format().name() == "mpeg", false);
        while let Some(packet) = self.next_packet()? {
            if !is_cut_anywhere || had_key && packet.position() >= 0 {
                return Ok(Some(packet));
            }
            had_key |= packet.is_key();
        }
        Ok(None)
    }

    /// Seeks, and tells whether reading now goes on from this time or from before it.
    pub fn seek_to(&mut self, ticks: i64) -> bool {
        let ticks = if self.source.is_fragmented { self.keyframe_by(ticks) } else { Some(ticks) };
        ticks.is_some_and(|ticks| ffi::seek_back(&mut self.input, self.stream, ticks))
    }

    /// Returns when a keyframe shortly before `ticks` is shown, in a fragmented file.
    ///
    /// If an index lists the fragments, FFmpeg reads only the one that it seeks to. Where that has no
    /// keyframe, it takes the last one that it knows, and then skips all fragments in between.
    fn keyframe_by(&mut self, mut ticks: i64) -> Option<i64> {
        let step = (self.ticks_per_second() as i64).max(1);
        for _ in 0..MOST_SECONDS_BACK {
            ffi::seek_back(&mut self.input, self.stream, ticks).then_some(())?;
            let known = ffi::keyframe_by(&mut self.input, self.stream, ticks)?;
            if ticks.saturating_sub(known) <= step {
                break;
            }
            ticks -= step;
        }
        self.next_packet().ok()??.pts()
    }

    /// Tells whether this is a transport or program stream, which can be read from any byte on.
    pub fn is_mpeg_stream(&self) -> bool {
        ["mpegts", "mpeg"].contains(&self.input.format().name())
    }

    /// Seeks in such a stream, and tells whether it could.
    pub fn seek_to_byte(&mut self, byte: u64) -> bool {
        ffi::seek_to_byte(&mut self.input, byte as i64)
    }
}

pub(super) fn check_running(stop: &AtomicBool) -> Result<()> {
    if stop.load(Ordering::Relaxed) { Err(Fault::Stopped) } else { Ok(()) }
}

fn read_header(source: &Source) -> Result<Input> {
    let file = match source.is_fragmented && !cfg!(ffmpeg_5) {
        true => StreamIo::from_read_seek(Unindexed::new(source.file.clone()))?,
        false => StreamIo::from_read_seek(source.file.clone())?,
    };
    let mut options = Dictionary::new();
    options.set("format_whitelist", FORMATS);
    options.set("protocol_whitelist", "none");
    ffi::read_header(file, options).map_err(|error| match error {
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

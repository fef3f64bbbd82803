//! Reads chosen frames of a video or image, in process, with FFmpeg.
//!
//! Frame `i` is the `i`-th picture that a full decode gives. Headers often lack a frame count or
//! have a wrong one, and seeking by time is inexact in many containers, so neither is used: the
//! packets are listed without decoding, and only those from a keyframe up to a chosen frame are
//! decoded. Where packets do not map to pictures one to one, the whole clip is decoded instead.
//! Of a long MP4 file, only excerpts are read. Segments, and other long files, go by a `timeline`,
//! unless their clock `jumps`.
//!
//! HEIF, TIFF and animated WebP files have readers of their own, since FFmpeg's fall short.

mod clip;
mod container;
mod decode;
mod encode;
mod excerpt;
mod exif;
mod ffi;
mod form;
mod framing;
mod hdr;
mod heif;
mod index;
mod jpeg;
mod jumps;
mod keyframes;
mod memo;
mod pace;
mod picture;
mod source;
mod tiff;
mod timeline;
mod unindexed;
mod webp;

use std::sync::Once;
use std::sync::atomic::AtomicBool;

use clip::Clip;
use container::VideoFile;
pub(crate) use encode::{png, write_mp4};
use excerpt::Excerpts;
use form::Form;
use index::Index;
pub(crate) use jpeg::{jpeg, motion_jpeg};
pub(crate) use pace::Pace;
use source::Source;
use timeline::Timeline;
use webp::Animation;

use crate::Segment;
use crate::image::Image;
use crate::storage::Blob;

const MAX_PIXELS: usize = 16_384 * 8_192;
/// A video of more seconds than this is not read whole. Nor is one that states no length, and has more
/// than these bytes.
const LONG: (f64, u64) = (120.0, 32 << 20);
const CONVERT: &str = "convert the file to PNG, JPEG or H.264";

/// Says what is wrong with one file.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("the segment {segment} goes past the video's end, which is at {seconds:.2} s")]
    PastTheEnd { segment: Segment, seconds: f64 },
    #[error("it is an image, and has no segment {0}; leave `start` and `end` empty")]
    NotAVideo(Segment),
    #[error("the file is empty")]
    Empty,
    #[error("not a video or image in a known format, or cut short ({0})")]
    Unrecognised(ffmpeg_next::Error),
    #[error("the file holds no video, or is cut short")]
    NoVideo,
    #[error("the file is cut short")]
    Truncated,
    #[error(
        "no frame can be decoded: the file is damaged, or a frame has over {MAX_PIXELS} pixels"
    )]
    NoFrames,
    #[error("the video is damaged near frame {frame}")]
    Damaged { frame: usize },
    #[error("its frames are {width}x{height}, and the limit is {MAX_PIXELS} pixels")]
    FrameTooLarge { width: usize, height: usize },
    #[error("the image is damaged ({0})")]
    DamagedImage(String),
    #[error("this FFmpeg has no decoder for its codec ({}); {CONVERT}", .0.name())]
    NoDecoder(ffmpeg_next::codec::Id),
    #[error("this FFmpeg cannot decode its variant of {}; {CONVERT}", .0.name())]
    NoFeature(ffmpeg_next::codec::Id),
    #[error("Baton cannot read {0}; {CONVERT}")]
    Unsupported(String),
    #[error("loading was stopped")]
    Stopped,
    #[error("FFmpeg failed: {0}")]
    Ffmpeg(#[from] ffmpeg_next::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

type Result<T> = std::result::Result<T, Fault>;

/// Makes what is kept of a picture as soon as it is decoded, so only one is held at its full size.
type Keep<'a, T> = &'a dyn Fn(Image) -> T;

/// Returns the frames at the indices that `choose` picks, given the number of frames (at least 1)
/// in the segment or the whole clip.
///
/// `choose` is called again if that number turns out wrong. Setting `stop` ends the work early.
pub(crate) fn read_frames<T: Clone>(
    file: &Blob,
    segment: Option<Segment>,
    choose: &dyn Fn(usize) -> Vec<usize>,
    keep: Keep<T>,
    stop: &AtomicBool,
) -> Result<Vec<T>> {
    initialise();
    let source = Source::open(file)?;
    if let Some(segment) = segment {
        let file =
            (source.form == Form::Stream).then(|| VideoFile::of(source, stop)).transpose()?;
        let file = file.filter(|it| !it.coding.is_image).ok_or(Fault::NotAVideo(segment))?;
        return read_segment(file, segment, choose, keep);
    }
    let image = match source.form {
        Form::Heif => heif::read(source.into_bytes()?, stop)?,
        Form::Tiff => tiff::read(source.into_bytes()?)?,
        Form::AnimatedWebp => return Animation::open(source, stop)?.frames(choose, keep),
        _ => return read_stream(VideoFile::of(source, stop)?, choose, keep),
    };
    Ok(vec![keep(image); choose(1).len()])
}

fn read_stream<T: Clone>(
    mut file: VideoFile,
    choose: &dyn Fn(usize) -> Vec<usize>,
    keep: Keep<T>,
) -> Result<Vec<T>> {
    if let Some(images) = excerpt::of_motion_jpeg(&mut file, choose, keep)? {
        return Ok(images);
    }
    let lists_frames =
        file.has_sample_table && index::shows_every_packet(file.coding.parameters.id());
    let can_seek = is_long(&file) && !file.coding.is_image && !jumps::are_in(&file)?;
    let by_time = |file| Timeline::of(file)?.frames(None, choose, keep);
    if can_seek && !lists_frames {
        return by_time(file);
    }
    if let Some(excerpts) = Excerpts::plan(&mut file, choose) {
        if let Some(images) = excerpts.decode(&mut file, keep)? {
            return Ok(images);
        }
        file = file.reopened()?;
        if can_seek {
            return by_time(file);
        }
    }
    let (source, stop) = (file.source.clone(), file.stop);
    let clip = Clip::whole(file)?;
    if let Some(index) = Index::of(&clip)
        && let Some(images) =
            decode::from_keyframes(&clip, &index, &choose(index.frame_count()), keep)?
    {
        return Ok(images);
    }
    if can_seek {
        return by_time(VideoFile::of(source, stop)?);
    }
    decode::from_start(&clip, &choose(decode::count_frames(&clip)?), keep)
}

fn read_segment<T: Clone>(
    file: VideoFile,
    segment: Segment,
    choose: &dyn Fn(usize) -> Vec<usize>,
    keep: Keep<T>,
) -> Result<Vec<T>> {
    if !jumps::are_in(&file)? {
        return Timeline::of(file)?.frames(Some(segment), choose, keep);
    }
    let (rate, clip) = (file.frame_rate(), Clip::whole(file)?);
    let (first, count) = timeline::span_among(decode::count_frames(&clip)? as f64, rate, segment)?;
    let frames = choose(count).into_iter().map(|frame| first as usize + frame);
    decode::from_start(&clip, &Vec::from_iter(frames), keep)
}

fn is_long(file: &VideoFile) -> bool {
    file.seconds().map_or(file.source.file.len() > LONG.1, |seconds| seconds > LONG.0)
}

/// Decodes the whole file. Unlike [`read_frames`], it fails on damage that a decoder can pass over.
/// Of a segment, it decodes only the ends.
pub(crate) fn verify(file: &Blob, segment: Option<Segment>) -> Result<()> {
    initialise();
    let (source, stop) = (Source::open(file)?, AtomicBool::new(false));
    match source.form {
        Form::Stream if segment.is_none() => {
            decode::verify(&Clip::whole(VideoFile::of(source, &stop)?)?)
        }
        // The other readers pass over nothing on their way to a frame.
        _ => read_frames(file, segment, &|count| vec![0, count - 1], &drop, &stop).map(drop),
    }
}

/// Returns the length of a video, or `None` for a file that has no segments.
pub(crate) fn seconds(file: &Blob) -> Result<Option<f64>> {
    initialise();
    let (source, stop) = (Source::open(file)?, AtomicBool::new(false));
    let file = (source.form == Form::Stream).then(|| VideoFile::of(source, &stop)).transpose()?;
    let Some(file) = file.filter(|it| !it.coding.is_image) else { return Ok(None) };
    if !jumps::are_in(&file)? {
        return Timeline::of(file)?.seconds().map(Some);
    }
    let (rate, clip) = (file.frame_rate(), Clip::whole(file)?);
    Ok(Some(decode::count_frames(&clip)? as f64 / rate))
}

/// Returns the container's `description` tag.
pub(crate) fn description(file: &Blob) -> Result<Option<String>> {
    of_header(file, |file| file.tag("description"))
}

fn of_header<T>(file: &Blob, read: fn(&VideoFile) -> Option<T>) -> Result<Option<T>> {
    initialise();
    let source = Source::open(file)?;
    Ok(match source.form {
        Form::Stream => read(&VideoFile::of(source, &AtomicBool::new(false))?),
        _ => None,
    })
}

/// Returns libavcodec's version, and the common codecs with whether each can be decoded.
pub(crate) fn library() -> (String, Vec<(&'static str, bool)>) {
    use ffmpeg_next::codec::{Id, decoder, version};
    let [_, major, minor, micro] = version().to_be_bytes();
    let codecs = [
        ("H.264", Id::H264),
        ("HEVC", Id::HEVC),
        ("VP9", Id::VP9),
        ("AV1", Id::AV1),
        ("JPEG", Id::MJPEG),
        ("PNG", Id::PNG),
    ];
    let decoders = codecs.map(|(name, id)| (name, decoder::find(id).is_some()));
    (format!("{major}.{minor}.{micro}"), decoders.into())
}

fn check_size(width: usize, height: usize) -> Result<()> {
    match width.saturating_mul(height) {
        ..=MAX_PIXELS => Ok(()),
        _ => Err(Fault::FrameTooLarge { width, height }),
    }
}

fn initialise() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        ffmpeg_next::error::register_all();
        ffmpeg_next::log::set_level(ffmpeg_next::log::Level::Quiet);
    });
}

#[cfg(test)]
mod tests {
    use std::convert::identity;
    use std::path::Path;
    use std::process::Command;

    use super::*;

    fn open<'a>(path: &Path, stop: &'a AtomicBool) -> VideoFile<'a> {
        VideoFile::of(Source::open(&Blob::open(path, None, 0).unwrap()).unwrap(), stop).unwrap()
    }

    fn encode(path: &Path, seconds: usize, encoding: &str) {
        let source = format!("-v error -f lavfi -i testsrc2=s=64x48:d={seconds}");
        let arguments = format!("{source} {encoding} -g 10");
        let made = Command::new("ffmpeg").args(arguments.split(' ')).arg(path).status();
        assert!(made.expect("this test needs the ffmpeg program").success());
        initialise();
    }

    #[test]
    fn excerpts_of_a_long_file_give_the_frames_of_a_full_decode() {
        let folder = tempfile::tempdir().unwrap();
        for (name, encoding) in [
            ("sound.mp4", "-f lavfi -i sine=d=40:r=8000 -c:v libx264 -preset veryfast"),
            ("open-gop.mp4", "-c:v libx264 -preset veryfast -x264-params open-gop=1:b-adapt=0"),
            ("signed-offsets.mov", "-c:v libx264 -preset veryfast -movflags negative_cts_offsets"),
            ("hidden-start.mp4", "-c:v libx264 -preset veryfast -output_ts_offset -0.2"),
            ("hevc.mp4", "-c:v libx265 -preset ultrafast -x265-params log-level=none"),
        ] {
            let path = folder.path().join(name);
            encode(&path, 40, encoding);
            let stop = AtomicBool::new(false);
            let open = || open(&path, &stop);
            let clip = Clip::whole(open()).unwrap();
            let count = decode::count_frames(&clip).unwrap();
            let all = decode::from_start(&clip, &Vec::from_iter(0..count), &identity).unwrap();
            for first in (0..count / 2).step_by(23) {
                let frames = [first, first, first + 1, count - 1 - first];
                let choose = |available| {
                    assert_eq!(available, count, "{name}");
                    frames.to_vec()
                };
                let mut file = open();
                let images =
                    Excerpts::plan(&mut file, &choose).expect(name).decode(&mut file, &identity);
                let expected = frames.map(|frame| all[frame].clone());
                assert!(images.unwrap().expect(name) == expected, "{name}: {frames:?}");
            }
        }
    }

    /// The fallback to a full decode hides a broken index from every test of pixels, at several times
    /// the cost.
    #[test]
    fn common_codecs_are_decoded_from_the_nearest_keyframe() {
        let folder = tempfile::tempdir().unwrap();
        for (name, encoding) in [
            ("h264.mp4", "-c:v libx264 -sc_threshold 0"),
            ("open-gop.mkv", "-c:v libx264 -x264-params open-gop=1:scenecut=0"),
            ("vp9.webm", "-c:v libvpx-vp9"),
            ("mpeg4.mp4", "-c:v mpeg4 -bf 2"),
        ] {
            let path = folder.path().join(name);
            encode(&path, 2, encoding);
            let stop = AtomicBool::new(false);
            let clip = Clip::whole(open(&path, &stop)).unwrap();
            let index = Index::of(&clip).expect(name);
            assert_eq!(index.frame_count(), 50, "{name}");
            for frame in 0..45 {
                let frames = [frame, frame + 5];
                let packets: usize = index.runs(&frames, 0).iter().map(|run| run.len()).sum();
                assert!(packets <= 25, "{name}: {packets} packets for {frames:?}");
                let images = decode::from_keyframes(&clip, &index, &frames, &identity).unwrap();
                let images = images.unwrap_or_else(|| panic!("{name}: gave up on {frames:?}"));
                assert!(
                    images == decode::from_start(&clip, &frames, &identity).unwrap(),
                    "{name}: {frames:?}"
                );
            }
        }
    }
}

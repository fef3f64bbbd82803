//! Reads chosen frames of a video or image, in process, with FFmpeg.
//!
//! Frame `i` is the `i`-th picture that a full decode gives. Headers often lack a frame count or
//! have a wrong one, and seeking by time is inexact in many containers, so neither is used: the
//! packets are listed without decoding, and only those from a keyframe up to a chosen frame are
//! decoded. Where packets do not map to pictures one to one, the whole clip is decoded instead.

mod container;
mod decode;
mod encode;
mod ffi;
mod index;
mod picture;

use std::path::Path;
use std::sync::Once;
use std::sync::atomic::AtomicBool;

use crate::image::Image;
use container::Clip;
pub(crate) use encode::write_mp4;
use index::Index;

/// What is wrong with one file.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("no such file")]
    Missing,
    #[error("not a regular file")]
    NotAFile,
    #[error("the file is empty")]
    Empty,
    #[error("not a video or image in a known format, or cut short ({0})")]
    Unrecognised(ffmpeg_next::Error),
    #[error("the file holds no video, or is cut short")]
    NoVideo,
    #[error("the file is cut short")]
    Truncated,
    #[error("no frame can be decoded: the file is damaged, or its frames are too large")]
    NoFrames,
    #[error("loading was stopped")]
    Stopped,
    #[error("FFmpeg failed: {0}")]
    Ffmpeg(#[from] ffmpeg_next::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

type Result<T> = std::result::Result<T, Fault>;

/// The frames at the indices that `choose` picks, given the clip's number of frames (at least 1).
///
/// `choose` is called again if that number turns out wrong. Setting `stop` ends the work early.
pub(crate) fn read_frames(
    path: &Path,
    choose: &dyn Fn(usize) -> Vec<usize>,
    stop: &AtomicBool,
) -> Result<Vec<Image>> {
    initialise();
    let clip = Clip::scan(path, stop)?;
    if let Some(index) = Index::of(&clip)
        && let Some(images) = decode::from_keyframes(&clip, &index, &choose(index.frame_count()))?
    {
        return Ok(images);
    }
    decode::from_start(&clip, &choose(decode::count_frames(&clip)?))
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
    use std::process::Command;

    use super::*;

    /// The fallback hides a broken index from every test of pixels, at several times the cost.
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
            let arguments = format!("-v error -f lavfi -i testsrc2=s=64x48:d=2 -g 10 {encoding}");
            let made = Command::new("ffmpeg").args(arguments.split(' ')).arg(&path).status();
            assert!(made.expect("this test needs the ffmpeg program").success());

            initialise();
            let stop = AtomicBool::new(false);
            let clip = Clip::scan(&path, &stop).unwrap();
            let index = Index::of(&clip).expect(name);
            assert_eq!(index.frame_count(), 50, "{name}");
            for frame in 0..45 {
                let frames = [frame, frame + 5];
                let packets: usize = index.runs(&frames, 0).iter().map(|run| run.len()).sum();
                assert!(packets <= 25, "{name}: {packets} packets for {frames:?}");
                let images = decode::from_keyframes(&clip, &index, &frames).unwrap();
                let images = images.unwrap_or_else(|| panic!("{name}: gave up on {frames:?}"));
                assert!(
                    images == decode::from_start(&clip, &frames).unwrap(),
                    "{name}: {frames:?}"
                );
            }
        }
    }
}

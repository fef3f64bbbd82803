//! Writes short clips and pictures with the MPEG-4 and PNG encoders, which FFmpeg has built in.

use std::fs::File;
use std::path::Path;

use ffmpeg_next::format::context::{Output, StreamIo};
use ffmpeg_next::format::{self, Pixel};
use ffmpeg_next::software::scaling;
use ffmpeg_next::{Error, Packet, Rational, codec, encoder, frame};

use super::{Fault, Result};
use crate::image::Image;

const FRAME_SECONDS: Rational = Rational(1, 8);
/// The quantiser's scale goes from 1 (finest) to 31.
const QUANTISER: i32 = 2;

/// Writes `images`, which are of one size, as an MP4 file.
pub(crate) fn write_mp4(path: &Path, images: &[Image]) -> Result<()> {
    super::initialise();
    let first = images.first().ok_or(Fault::NoFrames)?;
    let (width, height) = (first.width as u32, first.height as u32);
    let mut encoder = open_encoder(width, height)?;
    let file = StreamIo::from_write_seek(File::create(path)?)?;
    let mut output = format::output_to_stream(file, None, Some("mp4"))?;
    output.add_stream_with(&encoder)?.set_time_base(FRAME_SECONDS);
    output.write_header()?;

    let flags = scaling::Flags::AREA;
    let mut scaler =
        scaling::Context::get(Pixel::RGB24, width, height, Pixel::YUV420P, width, height, flags)?;
    for (number, image) in (0..).zip(images) {
        let mut yuv = frame::Video::empty();
        scaler.run(&picture(image), &mut yuv)?;
        yuv.set_pts(Some(number));
        encoder.send_frame(&yuv)?;
        write_packets(&mut encoder, &mut output)?;
    }
    encoder.send_eof()?;
    write_packets(&mut encoder, &mut output)?;
    Ok(output.write_trailer()?)
}

/// Encodes an image as the contents of a PNG file.
pub(crate) fn png(image: &Image) -> Result<Vec<u8>> {
    super::initialise();
    let codec = encoder::find(codec::Id::PNG).ok_or(Error::EncoderNotFound)?;
    let mut settings = codec::Context::new_with_codec(codec).encoder().video()?;
    settings.set_width(image.width as u32);
    settings.set_height(image.height as u32);
    settings.set_format(Pixel::RGB24);
    settings.set_time_base(FRAME_SECONDS);
    let (mut encoder, mut packet) = (settings.open()?, Packet::empty());
    encoder.send_frame(&picture(image))?;
    encoder.send_eof()?;
    encoder.receive_packet(&mut packet)?;
    Ok(packet.data().ok_or(Fault::NoFrames)?.to_vec())
}

pub(super) fn picture(image: &Image) -> frame::Video {
    let mut rgb = frame::Video::new(Pixel::RGB24, image.width as u32, image.height as u32);
    let (stride, rows) = (rgb.stride(0), image.rgb.chunks_exact(image.width * 3));
    for (padded, row) in rgb.data_mut(0).chunks_exact_mut(stride).zip(rows) {
        let (pixels, padding) = padded.split_at_mut(row.len());
        pixels.copy_from_slice(row);
        padding.fill(0);
    }
    rgb
}

fn open_encoder(width: u32, height: u32) -> Result<encoder::Video> {
    let mpeg4 = encoder::find(codec::Id::MPEG4).ok_or(Error::EncoderNotFound)?;
    let mut settings = codec::Context::new_with_codec(mpeg4).encoder().video()?;
    settings.set_width(width);
    settings.set_height(height);
    settings.set_format(Pixel::YUV420P);
    settings.set_time_base(FRAME_SECONDS);
    settings.set_qmin(QUANTISER);
    settings.set_qmax(QUANTISER);
    settings.set_flags(codec::Flags::GLOBAL_HEADER | codec::Flags::BITEXACT);
    Ok(settings.open()?)
}

fn write_packets(encoder: &mut encoder::Video, output: &mut Output) -> Result<()> {
    let time_base = output.stream(0).ok_or(Error::StreamNotFound)?.time_base();
    loop {
        let mut packet = Packet::empty();
        match encoder.receive_packet(&mut packet) {
            Ok(()) => {}
            Err(Error::Eof | Error::Other { errno: ffmpeg_next::error::EAGAIN }) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
        // Without a duration, the last frame falls outside the file's edit list.
        packet.set_duration(1);
        packet.rescale_ts(FRAME_SECONDS, time_base);
        packet.write_interleaved(output)?;
    }
}

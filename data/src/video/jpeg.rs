//! Writes frames as JPEG pictures, alone or as the frames of an MP4 file. Each decodes by itself.

use std::io::{Read, Seek};

use ffmpeg_next::format::context::StreamIo;
use ffmpeg_next::format::{self, Pixel};
use ffmpeg_next::software::scaling::{self, Flags};
use ffmpeg_next::{Dictionary, Error, Packet, Rational, codec, encoder, frame, packet};

use super::encode::picture;
use super::{Fault, Result};
use crate::image::{Image, Size};

const TICKS_PER_SECOND: i32 = 90_000;

/// Scales an image to `size`, and encodes it. The `quantiser` goes from 1 (finest) to 31.
pub(crate) fn jpeg(image: &Image, size: Size, quantiser: u8) -> Result<Vec<u8>> {
    super::initialise();
    let [from, to] = [[image.width, image.height], [size.width, size.height]];
    let [from, to] = [from, to].map(|sides| sides.map(|side| side as u32));
    let flags = Flags::BICUBIC | Flags::ACCURATE_RND | Flags::FULL_CHR_H_INP;
    let mut scaler = scaling::Context::get(
        Pixel::RGB24,
        from[0],
        from[1],
        Pixel::YUVJ420P,
        to[0],
        to[1],
        flags,
    )?;
    let (mut yuv, mut packet) = (frame::Video::empty(), Packet::empty());
    scaler.run(&picture(image), &mut yuv)?;
    let mut encoder = open_encoder(size, quantiser)?;
    encoder.send_frame(&yuv)?;
    encoder.send_eof()?;
    encoder.receive_packet(&mut packet)?;
    Ok(packet.data().ok_or(Fault::NoFrames)?.to_vec())
}

/// Returns an MP4 file that shows these pictures, of which the first has that `size`, in `seconds`.
pub(crate) fn motion_jpeg(pictures: &[&[u8]], size: Size, seconds: f64) -> Result<Vec<u8>> {
    // The muxer goes back in its file.
    let mut file = tempfile::tempfile()?;
    let stream = StreamIo::from_write_seek(file.try_clone()?)?;
    let mut output = format::output_to_stream(stream, None, Some("mp4"))?;
    let encoder = open_encoder(size, 1)?;
    output.add_stream_with(&encoder)?.set_time_base(Rational(1, TICKS_PER_SECOND));
    output.write_header_with(Dictionary::from_iter([("fflags", "+bitexact")]))?;
    let ticks = seconds / pictures.len() as f64 * f64::from(TICKS_PER_SECOND);
    let ticks = (ticks.round() as i64).clamp(1, 3600 * i64::from(TICKS_PER_SECOND));
    for (number, picture) in (0..).zip(pictures) {
        let mut packet = Packet::copy(picture);
        packet.set_pts(Some(number * ticks));
        packet.set_dts(Some(number * ticks));
        packet.set_duration(ticks);
        packet.set_flags(packet::Flags::KEY);
        packet.write(&mut output)?;
    }
    output.write_trailer()?;
    drop(output);
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn open_encoder(size: Size, quantiser: u8) -> Result<encoder::Video> {
    let codec = encoder::find(codec::Id::MJPEG).ok_or(Error::EncoderNotFound)?;
    let mut settings = codec::Context::new_with_codec(codec).encoder().video()?;
    settings.set_width(size.width as u32);
    settings.set_height(size.height as u32);
    settings.set_format(Pixel::YUVJ420P);
    settings.set_time_base(Rational(1, 25));
    settings.set_qmin(quantiser.into());
    settings.set_qmax(quantiser.into());
    settings.set_flags(codec::Flags::BITEXACT);
    Ok(settings.open_with(Dictionary::from_iter([("threads", "1")]))?)
}

//! Runs the decoder over some or all of a clip's packets.

use std::cell::Cell;
use std::ops::ControlFlow;

use ffmpeg_next::codec::{self, Id};
use ffmpeg_next::error::{EAGAIN, ENOSYS};
use ffmpeg_next::{Dictionary, Discard, Error, Packet, decoder, frame};

use super::clip::Clip;
use super::index::Index;
use super::picture::Converter;
use super::{Fault, Keep, MAX_PIXELS, Result, ffi};

/// H.264 holds back at most this many pictures for reordering.
pub(super) const REORDER_PACKETS: usize = 16;

/// Decodes only what `frames` need. It returns `None` if the decoder's output contradicts the index.
pub(super) fn from_keyframes<T: Clone>(
    clip: &Clip,
    index: &Index,
    frames: &[usize],
    keep: Keep<T>,
) -> Result<Option<Vec<T>>> {
    // After a keyframe of an open group, the H.264 decoder drops the pictures that it still holds
    // back when it is drained. Further packets push them out.
    match decode_runs(clip, index, frames, keep, 0)? {
        None => decode_runs(clip, index, frames, keep, REORDER_PACKETS),
        images => Ok(images),
    }
}

fn decode_runs<T: Clone>(
    clip: &Clip,
    index: &Index,
    frames: &[usize],
    keep: Keep<T>,
    overrun: usize,
) -> Result<Option<Vec<T>>> {
    let mut wanted = Wanted::new(clip, keep, frames.iter().map(|&frame| index.timestamp(frame)));
    let mut decoder = Decoder::open(&clip.coding.parameters, clip.coding.is_image)?;
    let mut runs = index.runs(frames, overrun).into_iter().peekable();
    // Other codecs let a picture that is marked unreferenced serve a higher temporal layer.
    let may_skip = clip.coding.parameters.id() == Id::H264 && overrun == 0;
    let mut is_interlaced = false;
    clip.for_each_packet(|place, packet| {
        let Some(run) = runs.peek() else { return Ok(ControlFlow::Break(())) };
        if run.contains(&place) {
            decoder.skip_unreferenced(may_skip && !wanted.includes(packet.pts()));
            let mut take = |picture: &frame::Video| {
                is_interlaced |= picture.is_interlaced();
                wanted.offer(picture.pts(), picture)
            };
            decoder.decode(packet, &mut take)?;
            if place + 1 == run.end {
                decoder.drain(&mut take)?;
                runs.next();
            }
        }
        Ok(ControlFlow::Continue(()))
    })?;
    // Interlaced video may have a packet for each field.
    Ok(wanted.into_images().filter(|_| !is_interlaced && !decoder.met_damage))
}

/// Returns the number of frames in a full decode, which is at least 1.
pub(super) fn count_frames(clip: &Clip) -> Result<usize> {
    decode_in_order(clip, usize::MAX, |_, _| Ok(()))
}

/// Returns the time of each frame in a full decode, of which there is at least 1.
pub(super) fn frame_times(clip: &Clip) -> Result<Vec<Option<i64>>> {
    let mut times = Vec::new();
    decode_in_order(clip, usize::MAX, |_, picture| {
        times.push(picture.pts());
        Ok(())
    })?;
    Ok(times)
}

/// Decodes everything up to the last of `frames`.
pub(super) fn from_start<T: Clone>(clip: &Clip, frames: &[usize], keep: Keep<T>) -> Result<Vec<T>> {
    let mut wanted = Wanted::new(clip, keep, frames.iter().map(|&frame| frame as i64));
    let last = frames.iter().copied().max().unwrap_or(0);
    decode_in_order(clip, last, |frame, picture| wanted.offer(Some(frame as i64), picture))?;
    wanted.into_images().ok_or(Fault::NoFrames)
}

/// Decodes every frame, and fails at the first that is damaged.
pub(super) fn verify(clip: &Clip) -> Result<()> {
    // The H.264 decoder marks what it patches up, and in its strict mode also refuses harmless
    // notes that some encoders add. Others tell of damage only in that mode.
    let parameters = &clip.coding.parameters;
    let mut decoder = Decoder::open(parameters, parameters.id() != Id::H264)?;
    let mut converter = clip.coding.converter();
    let (count, mut converted) = (Cell::new(0), None);
    let mut take = |picture: &frame::Video| {
        count.set(count.get() + 1);
        let form = Some((picture.format(), picture.width(), picture.height()));
        if std::mem::replace(&mut converted, form) != form {
            converter.convert(picture)?;
        }
        Ok(())
    };
    let mut has_begun = false;
    clip.for_each_packet(|_, packet| {
        decoder.decode(packet, &mut take)?;
        // A recording may begin between keyframes, with packets that give nothing.
        has_begun |= packet.is_key() || count.get() > 0;
        decoder.met_damage &= has_begun;
        Ok(if decoder.met_damage { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    decoder.drain(&mut take)?;
    match count.get() {
        0 if clip.coding.is_image || decoder.lacks_feature || !decoder.met_damage => {
            Err(decoder.why_no_picture())
        }
        frame if decoder.met_damage => Err(Fault::Damaged { frame }),
        _ => Ok(()),
    }
}

/// Decodes the one picture in `bytes`, which are under 2 GiB and have no container.
pub(super) fn still(codec: Id, configuration: &[u8], bytes: &[u8]) -> Result<frame::Video> {
    let mut decoder = Decoder::open(&ffi::parameters(codec, configuration)?, true)?;
    if bytes.is_empty() {
        return Err(Fault::NoFrames);
    }
    let decoded = decoder
        .inner
        .send_packet(&Packet::copy(bytes))
        .and_then(|()| decoder.inner.send_eof())
        .and_then(|()| decoder.inner.receive_frame(&mut decoder.picture));
    decoder.note(decoded);
    if decoder.met_damage || decoder.picture.has_decode_errors() {
        return Err(decoder.why_no_picture());
    }
    Ok(decoder.picture)
}

/// Returns the options that every decoder gets, so that none allocates a frame past the limit.
pub(super) fn options() -> Dictionary<'static> {
    let mut options = Dictionary::new();
    // Clips are decoded side by side, which scales better than threads within one.
    options.set("threads", "1");
    options.set("max_pixels", &MAX_PIXELS.to_string());
    options
}

/// Visits each picture with its number, at least up to `last`, and returns how many there were,
/// which is at least 1.
fn decode_in_order(
    clip: &Clip,
    last: usize,
    mut visit: impl FnMut(usize, &frame::Video) -> Result<()>,
) -> Result<usize> {
    let mut decoder = Decoder::open(&clip.coding.parameters, clip.coding.is_image)?;
    let count = Cell::new(0);
    let mut take = |picture: &frame::Video| visit(count.replace(count.get() + 1), picture);
    clip.for_each_packet(|_, packet| {
        decoder.decode(packet, &mut take)?;
        Ok(if count.get() > last { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    decoder.drain(&mut take)?;
    if count.get() == 0 { Err(decoder.why_no_picture()) } else { Ok(count.get()) }
}

/// Collects the pictures that were asked for, by timestamp or number, as they go by. A key may repeat.
struct Wanted<'a, T> {
    slots: Vec<(i64, Option<T>)>,
    keep: Keep<'a, T>,
    converter: Converter,
}

impl<'a, T: Clone> Wanted<'a, T> {
    fn new(clip: &Clip, keep: Keep<'a, T>, keys: impl Iterator<Item = i64>) -> Self {
        let slots = keys.map(|key| (key, None)).collect();
        Self { slots, keep, converter: clip.coding.converter() }
    }

    fn includes(&self, key: Option<i64>) -> bool {
        self.slots.iter().any(|(wanted, _)| Some(*wanted) == key)
    }

    fn offer(&mut self, key: Option<i64>, picture: &frame::Video) -> Result<()> {
        let mut slots = self.slots.iter_mut().filter(|(wanted, _)| Some(*wanted) == key);
        if let Some((_, first)) = slots.next() {
            *first = Some((self.keep)(self.converter.convert(picture)?));
            slots.for_each(|(_, repeat)| repeat.clone_from(first));
        }
        Ok(())
    }

    fn into_images(self) -> Option<Vec<T>> {
        self.slots.into_iter().map(|(_, image)| image).collect()
    }
}

/// Passes over packets that cannot be decoded, as the `ffmpeg` program does.
struct Decoder {
    inner: decoder::Opened,
    picture: frame::Video,
    met_damage: bool,
    /// It is set if some of the damage was really a part of the codec that FFmpeg does not have.
    lacks_feature: bool,
}

impl Decoder {
    /// Opens a decoder. A strict one patches nothing up: from half of a JPEG file it gives no picture.
    ///
    /// Each clip gets a new one, or what fills a damaged picture could depend on the clip before.
    fn open(parameters: &codec::Parameters, is_strict: bool) -> Result<Self> {
        let mut options = options();
        if is_strict {
            options.set("err_detect", "explode");
        }
        let context = codec::Context::from_parameters(parameters.clone())?;
        let id = parameters.id();
        let codec = decoder::find(id).ok_or(Fault::NoDecoder(id))?;
        let inner = context.decoder().open_as_with(codec, options)?;
        Ok(Self { inner, picture: frame::Video::empty(), met_damage: false, lacks_feature: false })
    }

    fn note(&mut self, outcome: std::result::Result<(), Error>) {
        self.met_damage |= outcome.is_err();
        self.lacks_feature |=
            matches!(outcome, Err(Error::PatchWelcome | Error::Other { errno: ENOSYS }));
    }

    fn why_no_picture(&self) -> Fault {
        if self.lacks_feature { Fault::NoFeature(self.inner.id()) } else { Fault::NoFrames }
    }

    fn skip_unreferenced(&mut self, skip: bool) {
        self.inner.skip_frame(if skip { Discard::NonReference } else { Discard::Default });
    }

    fn decode(
        &mut self,
        packet: &Packet,
        take: &mut impl FnMut(&frame::Video) -> Result<()>,
    ) -> Result<()> {
        let sent = self.inner.send_packet(packet);
        self.note(sent);
        self.receive(take)
    }

    /// Gives the pictures that were held back for reordering, and gets ready for a keyframe.
    fn drain(&mut self, take: &mut impl FnMut(&frame::Video) -> Result<()>) -> Result<()> {
        let sent = self.inner.send_eof();
        self.note(sent);
        self.receive(take)?;
        self.inner.flush();
        Ok(())
    }

    fn receive(&mut self, take: &mut impl FnMut(&frame::Video) -> Result<()>) -> Result<()> {
        loop {
            match self.inner.receive_frame(&mut self.picture) {
                Ok(()) => {
                    self.met_damage |= self.picture.has_decode_errors();
                    take(&self.picture)?;
                }
                Err(Error::Eof | Error::Other { errno: EAGAIN }) => return Ok(()),
                failure => {
                    self.note(failure);
                    return Ok(());
                }
            }
        }
    }
}

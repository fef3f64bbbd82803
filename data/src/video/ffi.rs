//! Wraps the FFmpeg functions for which ffmpeg-next has no safe call.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr;

use ffmpeg_next::format::Pixel;
use ffmpeg_next::format::context::{Input, StreamIo};
use ffmpeg_next::packet::Ref;
use ffmpeg_next::software::scaling;
use ffmpeg_next::{Dictionary, Error, Packet, StreamMut, codec, color, ffi, frame, media};

use super::hdr::Signal;

/// This is 1.0 in swscale's 16.16 fixed point.
const UNCHANGED: c_int = 1 << 16;

/// A sample is a packet as an MP4 header lists it.
pub(super) struct Sample {
    /// This is the packet's byte offset in the file.
    pub position: i64,
    pub bytes: usize,
    /// This is the time at which the packet is decoded.
    pub timestamp: i64,
    pub is_key: bool,
    /// It is false if an edit list hides the packet's picture.
    pub is_shown: bool,
}

/// Opens a container. Unlike ffmpeg-next's own calls, it does not go on to [`probe`].
pub(super) fn read_header(mut file: StreamIo, options: Dictionary) -> Result<Input, Error> {
    // SAFETY: the context is checked for null. `avformat_open_input` frees it on failure, but never
    // a reader that was set before, so `file` stays that reader's one owner and then moves into
    // the `Input`. The dictionary that the call leaves is owned again, and so freed.
    unsafe {
        let mut context = ffi::avformat_alloc_context();
        if context.is_null() {
            return Err(Error::Other { errno: ffmpeg_next::error::ENOMEM });
        }
        (*context).pb = file.as_mut_ptr();
        (*context).flags |= ffi::AVFMT_FLAG_CUSTOM_IO;
        let mut options = options.disown();
        let status =
            ffi::avformat_open_input(&mut context, ptr::null(), ptr::null_mut(), &mut options);
        drop(Dictionary::own(options));
        match status {
            0 => Ok(Input::wrap_with_custom_io(context, file)),
            _ => Err(Error::from(status)),
        }
    }
}

/// Completes what the header says of each stream, by decoding its start with `options`.
pub(super) fn probe(input: &mut Input, options: fn() -> Dictionary<'static>) -> Result<(), Error> {
    // SAFETY: `input` is borrowed exclusively. The call reads and replaces one dictionary for each
    // stream that there is before it, and those that it leaves are owned again, and so freed.
    let status = unsafe {
        let mut options: Vec<_> = (0..input.nb_streams()).map(|_| options().disown()).collect();
        let status = ffi::avformat_find_stream_info(input.as_mut_ptr(), options.as_mut_ptr());
        options.into_iter().for_each(|options| drop(Dictionary::own(options)));
        status
    };
    if status < 0 { Err(Error::from(status)) } else { Ok(()) }
}

/// Lets the container pass over the bytes of sound and all other streams.
pub(super) fn read_only_stream(input: &mut Input, wanted: usize) {
    for mut stream in input.streams_mut().filter(|stream| stream.index() != wanted) {
        // SAFETY: the stream belongs to `input`, which is borrowed exclusively.
        unsafe { (*stream.as_mut_ptr()).discard = ffi::AVDiscard::AVDISCARD_ALL };
    }
}

/// Returns the stated width and height, or 0 where they are unknown.
pub(super) fn frame_size(parameters: &codec::Parameters) -> (usize, usize) {
    // SAFETY: the pointer is to the struct inside `parameters`, which is borrowed for this read.
    let stated = unsafe { &*parameters.as_ptr() };
    (stated.width.max(0) as usize, stated.height.max(0) as usize)
}

/// Makes the parameters of a video stream that no container describes. `configuration` is what FFmpeg
/// calls extradata.
pub(super) fn parameters(id: codec::Id, configuration: &[u8]) -> Result<codec::Parameters, Error> {
    let mut parameters = codec::Parameters::new();
    parameters.set_medium(media::Type::Video);
    parameters.set_id(id);
    if configuration.is_empty() {
        return Ok(parameters);
    }
    let length = c_int::try_from(configuration.len()).map_err(|_| Error::InvalidData)?;
    // SAFETY: the buffer is checked for null, and holds the copy and the zeroed padding that
    // decoders read. `parameters` had none before, and frees this one with FFmpeg's allocator.
    unsafe {
        let padded = configuration.len() + ffi::AV_INPUT_BUFFER_PADDING_SIZE as usize;
        let buffer = ffi::av_mallocz(padded).cast::<u8>();
        if buffer.is_null() {
            return Err(Error::Other { errno: ffmpeg_next::error::ENOMEM });
        }
        buffer.copy_from_nonoverlapping(configuration.as_ptr(), configuration.len());
        let stated = parameters.as_mut_ptr();
        ((*stated).extradata, (*stated).extradata_size) = (buffer, length);
    }
    Ok(parameters)
}

pub(super) fn sample_table(input: &mut Input, stream: usize) -> Vec<Sample> {
    let Some(mut stream) = input.stream_mut(stream) else { return Vec::new() };
    let samples = (0..).map_while(|place| {
        let entry = index_entry(&mut stream, place)?;
        Some(Sample {
            position: entry.pos,
            bytes: entry.size().max(0) as usize,
            timestamp: entry.timestamp,
            is_key: entry.flags() & ffi::AVINDEX_KEYFRAME != 0,
            is_shown: entry.flags() & ffi::AVINDEX_DISCARD_FRAME == 0,
        })
    });
    samples.collect()
}

/// Returns the time of the last keyframe up to `timestamp`, among those that the container knows so far.
pub(super) fn keyframe_by(input: &mut Input, stream: usize, timestamp: i64) -> Option<i64> {
    let (mut stream, direction) = (input.stream_mut(stream)?, ffi::AVSEEK_FLAG_BACKWARD);
    // SAFETY: the stream belongs to `input`, which is borrowed exclusively.
    let place =
        unsafe { ffi::av_index_search_timestamp(stream.as_mut_ptr(), timestamp, direction) };
    index_entry(&mut stream, place).map(|entry| entry.timestamp)
}

/// Copies an entry of the stream's index, or returns `None` for a place outside it.
#[cfg(ffmpeg_5)]
fn index_entry(stream: &mut StreamMut, place: c_int) -> Option<ffi::AVIndexEntry> {
    // SAFETY: the stream is live. The entry is null outside the index, and else is valid until the
    // next call on the container, before which it is copied.
    unsafe { ffi::avformat_index_get_entry(stream.as_mut_ptr(), place).as_ref().copied() }
}

/// FFmpeg 4 has no call for this, but has the index among the stream's fields.
#[cfg(not(ffmpeg_5))]
fn index_entry(stream: &mut StreamMut, place: c_int) -> Option<ffi::AVIndexEntry> {
    // SAFETY: the stream is live, and `index_entries` has `nb_index_entries` entries.
    unsafe {
        let stream = stream.as_mut_ptr();
        let is_inside = (0..(*stream).nb_index_entries).contains(&place);
        is_inside.then(|| *(*stream).index_entries.add(place as usize))
    }
}

/// Adds keyframes, each a byte offset and a time, to those by which the container seeks.
pub(super) fn add_keyframes(input: &mut Input, stream: usize, keyframes: &[[i64; 2]]) {
    let Some(mut stream) = input.stream_mut(stream) else { return };
    for &[position, time] in keyframes {
        // SAFETY: the stream belongs to `input`, which is borrowed exclusively.
        unsafe {
            ffi::av_add_index_entry(
                stream.as_mut_ptr(),
                position,
                time,
                0,
                0,
                ffi::AVINDEX_KEYFRAME,
            )
        };
    }
}

/// Goes to the last keyframe up to `timestamp`, in the stream's own units. It returns false on failure.
pub(super) fn seek_back(input: &mut Input, stream: usize, timestamp: i64) -> bool {
    assert!(stream < input.nb_streams() as usize);
    let (stream, direction) = (stream as c_int, ffi::AVSEEK_FLAG_BACKWARD);
    // SAFETY: `input` is borrowed exclusively, and has that stream.
    unsafe { ffi::av_seek_frame(input.as_mut_ptr(), stream, timestamp, direction) >= 0 }
}

/// Goes to a byte of the file. It returns false on failure.
pub(super) fn seek_to_byte(input: &mut Input, byte: i64) -> bool {
    // SAFETY: `input` is borrowed exclusively, and a seek by bytes looks at no stream's number.
    unsafe { ffi::av_seek_frame(input.as_mut_ptr(), -1, byte, ffi::AVSEEK_FLAG_BYTE) >= 0 }
}

/// Tells whether an MP4 edit list hides the packet's picture. Later pictures may still refer to it.
pub(super) fn is_cut_by_edit_list(packet: &Packet) -> bool {
    // SAFETY: the pointer is to the `AVPacket` inside `packet`, which is borrowed for this read.
    let flags = unsafe { (*packet.as_ptr()).flags };
    flags & ffi::AV_PKT_FLAG_DISCARD != 0
}

pub(super) fn signal_of_stream(parameters: &codec::Parameters) -> Signal {
    // SAFETY: both fields are of the struct inside `parameters`, which is borrowed for this read.
    unsafe {
        let stated = parameters.as_ptr();
        signal(&raw const (*stated).color_trc, &raw const (*stated).color_primaries)
    }
}

pub(super) fn signal_of_picture(picture: &frame::Video) -> Signal {
    // SAFETY: both fields are of the struct inside `picture`, which is borrowed for this read.
    unsafe {
        let stated = picture.as_ptr();
        signal(&raw const (*stated).color_trc, &raw const (*stated).color_primaries)
    }
}

/// Reads the transfer and the primaries as numbers, since a file may state one that their enums lack.
///
/// # Safety
///
/// Both pointers are valid for reads.
unsafe fn signal(
    transfer: *const ffi::AVColorTransferCharacteristic,
    primaries: *const ffi::AVColorPrimaries,
) -> Signal {
    // SAFETY: the pointers are valid, and a C enum is stored as an `int`.
    let numbers = unsafe { [*transfer.cast::<c_int>(), *primaries.cast::<c_int>()] };
    Signal { transfer: numbers[0] as u16, primaries: numbers[1] as u16 }
}

/// Has `scaler` read `picture` by its own colour matrix, or else by `unstated`, and by its range.
/// Untagged video is taken for limited range, and untagged grey and JPEG for full range, as the
/// `ffmpeg` program does.
pub(super) fn use_colours_of(
    picture: &frame::Video,
    unstated: color::Space,
    scaler: &mut scaling::Context,
) {
    let matrix = match picture.color_space() {
        color::Space::RGB => color::Space::BT470BG,
        color::Space::Unspecified => unstated,
        space => space,
    };
    let is_full_range = match picture.color_range() {
        color::Range::Unspecified => is_full_range_by_default(picture.format()),
        range => range == color::Range::JPEG,
    };
    // SAFETY: `scaler` owns a live context and is borrowed exclusively. `sws_getCoefficients` takes
    // any number and returns a static table of the four entries that the second call copies.
    unsafe {
        let table = ffi::sws_getCoefficients(ffi::AVColorSpace::from(matrix) as c_int);
        let (context, range) = (scaler.as_mut_ptr(), c_int::from(is_full_range));
        ffi::sws_setColorspaceDetails(context, table, range, table, 1, 0, UNCHANGED, UNCHANGED);
    }
}

fn is_full_range_by_default(format: Pixel) -> bool {
    format.descriptor().is_some_and(|descriptor| {
        ["yuvj", "gray", "ya"].iter().any(|family| descriptor.name().starts_with(family))
    })
}

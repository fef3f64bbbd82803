//! The two things that ffmpeg-next has no safe call for.
#![allow(unsafe_code)]

use std::ffi::c_int;

use ffmpeg_next::format::Pixel;
use ffmpeg_next::packet::Ref;
use ffmpeg_next::software::scaling;
use ffmpeg_next::{Packet, color, ffi, frame};

/// 1.0 in swscale's 16.16 fixed point.
const UNCHANGED: c_int = 1 << 16;

/// Whether an MP4 edit list hides the packet's picture. Later pictures may still refer to it.
pub(super) fn is_cut_by_edit_list(packet: &Packet) -> bool {
    // SAFETY: the pointer is to the `AVPacket` inside `packet`, which is borrowed for this read.
    let flags = unsafe { (*packet.as_ptr()).flags };
    flags & ffi::AV_PKT_FLAG_DISCARD != 0
}

/// Has `scaler` read `picture` by its own colour matrix and range. Untagged video is taken for
/// limited-range BT.601, and untagged grey and JPEG for full range, as the `ffmpeg` program does.
pub(super) fn use_colours_of(picture: &frame::Video, scaler: &mut scaling::Context) {
    let matrix = match picture.color_space() {
        color::Space::RGB => color::Space::BT470BG,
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

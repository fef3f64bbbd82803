//! Tells from a file's first bytes which reader it needs.

pub(super) const CAMERA_RAW: &str = "a camera's raw photograph";

/// Lists the major brands of HEIF stills. Those of sequences are not here: they are laid out as MP4 is.
const HEIF_BRANDS: [&[u8]; 11] = [
    b"heic", b"heix", b"heim", b"heis", b"avif", b"avci", b"vvic", b"jpeg", b"mif1", b"mif2",
    b"miaf",
];

/// Lists usual formats that nothing here reads, each with an offset and the magic bytes there.
const UNSUPPORTED: [(usize, &[u8], &str); 15] = [
    (0, b"\xff\x0a", "JPEG XL"),
    (4, b"JXL \r\n", "JPEG XL"),
    (0, b"\xff\x4f\xff\x51", "JPEG 2000"),
    (4, b"jP  \r\n", "JPEG 2000"),
    (0, b"8BPS", "a Photoshop document"),
    (0, b"\x76\x2f\x31\x01", "OpenEXR"),
    (0, b".RMF", "RealMedia"),
    (0, b"II+\0", "BigTIFF"),
    (0, b"MM\0+", "BigTIFF"),
    (0, b"II*\0\x10\0\0\0CR", CAMERA_RAW),
    (4, b"ftypcrx ", CAMERA_RAW),
    (0, b"FUJIFILMCCD-RAW", CAMERA_RAW),
    (0, b"IIRO", CAMERA_RAW),
    (0, b"MMOR", CAMERA_RAW),
    (0, b"IIU\0", CAMERA_RAW),
];

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Form {
    /// FFmpeg reads the file as a stream, if it can.
    #[default]
    Stream,
    /// The file is a HEIC or AVIF still.
    Heif,
    Tiff,
    AnimatedWebp,
    /// Nothing here reads the format with this name.
    Unsupported(&'static str),
}

impl Form {
    pub fn of(head: &[u8]) -> Self {
        let has = |at: usize, bytes: &[u8]| head.get(at..at + bytes.len()) == Some(bytes);
        let has_animation_flag = || head.get(20).is_some_and(|flags| flags & 2 != 0);
        if let Some((.., name)) = UNSUPPORTED.iter().find(|(at, bytes, _)| has(*at, bytes)) {
            Self::Unsupported(name)
        } else if has(4, b"ftyp") && HEIF_BRANDS.iter().any(|brand| has(8, brand)) {
            Self::Heif
        } else if has(0, b"II*\0") || has(0, b"MM\0*") {
            Self::Tiff
        } else if has(0, b"RIFF") && has(8, b"WEBPVP8X") && has_animation_flag() {
            Self::AnimatedWebp
        } else {
            Self::Stream
        }
    }
}

/// An image is upright, and has at least one pixel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image {
    /// The width counts pixels.
    pub width: usize,
    /// The height counts pixels.
    pub height: usize,
    /// The bytes have the shape `[height, width, 3]`.
    pub rgb: Vec<u8>,
}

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

/// Gives a frame's size in pixels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    /// The width counts columns.
    pub width: usize,
    /// The height counts rows.
    pub height: usize,
}

impl Size {
    /// Returns the number of values in a frame, which is three per pixel.
    pub fn values(self) -> usize {
        self.width * self.height * 3
    }
}

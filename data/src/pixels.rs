//! Holds transformed frames, either as bytes or as normalised floats.

/// Holds frames one after the other, each of the shape `[3, input_res, input_res]`.
#[derive(Clone, Debug, PartialEq)]
pub enum Pixels {
    /// The training transform gives bytes, rounded and not normalised yet, which are a quarter of the
    /// size.
    Bytes(Vec<u8>),
    /// The inference transform gives values that are normalised, and never rounded.
    Normalised(Vec<f32>),
}

impl Pixels {
    /// Returns the number of values.
    pub fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Normalised(values) => values.len(),
        }
    }

    /// Tells whether there are no frames.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Joins frames of one transform.
    pub(crate) fn concat(frames: Vec<Self>) -> Self {
        let length: usize = frames.iter().map(Self::len).sum();
        let join = |mut all: Self, frame: Self| {
            match (&mut all, frame) {
                (Self::Bytes(all), Self::Bytes(frame)) => append(all, &frame, length),
                (Self::Normalised(all), Self::Normalised(frame)) => append(all, &frame, length),
                _ => unreachable!("a transform gives one form"),
            }
            all
        };
        frames.into_iter().reduce(join).unwrap_or_default()
    }
}

impl Default for Pixels {
    fn default() -> Self {
        Self::Bytes(Vec::new())
    }
}

fn append<T: Copy>(all: &mut Vec<T>, part: &[T], final_length: usize) {
    all.reserve_exact(final_length - all.len());
    all.extend_from_slice(part);
}

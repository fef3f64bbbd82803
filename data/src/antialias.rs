//! Resizes a picture as Pillow does, which is how image-text models saw theirs: with a filter that widens
//! as the picture shrinks, along the rows first, and rounded to bytes after each direction.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::image::Image;

/// A filter weighs the source pixels around an output pixel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Filter {
    /// This is a triangle.
    Bilinear,
    /// This is Keys's cubic, with a parameter of -0.5.
    Bicubic,
}

/// These are the weights of a run of source positions in one output position.
pub(crate) struct Taps {
    first: usize,
    weights: Vec<f32>,
}

impl Filter {
    /// Returns the taps of the positions `kept`, when the `source` positions are resized to `length`.
    pub(crate) fn taps(self, source: Range<usize>, length: usize, kept: Range<usize>) -> Vec<Taps> {
        let step = source.len() as f64 / length as f64;
        let scale = step.max(1.0);
        let reach = scale * if self == Self::Bicubic { 2.0 } else { 1.0 };
        let of_position = |position: usize| {
            let centre = (position as f64 + 0.5) * step;
            let first = (centre - reach + 0.5) as usize;
            let near = first..source.len().min((centre + reach + 0.5) as usize);
            let weights = near.map(|at| self.weight(((at as f64 + 0.5 - centre) / scale).abs()));
            let total: f64 = weights.clone().sum();
            let weights = weights.map(|weight| (weight / total) as f32).collect();
            Taps { first: source.start + first, weights }
        };
        kept.map(of_position).collect()
    }

    fn weight(self, distance: f64) -> f64 {
        match (self, distance) {
            (Self::Bilinear, ..1.0) => 1.0 - distance,
            (Self::Bicubic, ..1.0) => (1.5 * distance - 2.5) * distance * distance + 1.0,
            (Self::Bicubic, ..2.0) => ((2.5 - 0.5 * distance) * distance - 4.0) * distance + 2.0,
            _ => 0.0,
        }
    }
}

/// Returns the bytes `[3, rows, columns]`. The taps of the rows rise.
pub(crate) fn resize(image: &Image, rows: &[Taps], columns: &[Taps]) -> Vec<u8> {
    let byte = |value: f32| (value + 0.5) as u8;
    let (top, last) = (rows[0].first, &rows[rows.len() - 1]);
    // A pixel is computed as four values, which is one vector. The fourth is never used.
    let (mut line, mut narrow) = (vec![[0.0_f32; 4]; image.width], Vec::new());
    for row in image.rgb.chunks(3 * image.width).take(last.first + last.weights.len()).skip(top) {
        for (pixel, &[red, green, blue]) in line.iter_mut().zip(row.as_chunks().0) {
            *pixel = [red, green, blue, 0].map(f32::from);
        }
        narrow.extend(columns.iter().map(|Taps { first, weights }| {
            let terms = line[*first..].iter().zip(weights);
            let add = |sum: [f32; 4], (pixel, weight): (&[f32; 4], &f32)| {
                std::array::from_fn(|lane| sum[lane] + weight * pixel[lane])
            };
            terms.fold([0.0; 4], add).map(byte)
        }));
    }
    let (width, plane) = (columns.len(), rows.len() * columns.len());
    let (mut sums, mut output) = (vec![0.0_f32; 4 * width], vec![0; 3 * plane]);
    for (y, Taps { first, weights }) in rows.iter().enumerate() {
        sums.fill(0.0);
        for (row, weight) in narrow.chunks(width).skip(first - top).zip(weights) {
            let terms = sums.iter_mut().zip(row.as_flattened());
            terms.for_each(|(sum, &value)| *sum += weight * f32::from(value));
        }
        for (channel, plane) in output.chunks_mut(plane).enumerate() {
            let line = plane[y * width..].iter_mut().zip(sums.chunks(4));
            line.for_each(|(value, pixel)| *value = byte(pixel[channel]));
        }
    }
    output
}

//! Crops and resizes frames as the published trainer does, or as an image-text model's processor does.
//!
//! The published bilinear resizing is linear and works on each axis alone, so a whole chain of resizes, crops and
//! flips folds into a few weighted source positions per output row and column. No picture is made
//! in between.

use rand::Rng;
use serde::{Deserialize, Serialize};

use crate::antialias::{self, Filter};
use crate::image::Image;
use crate::{ColourJitter, Error, Pixels, Result, Split};

const MAX_SIDE: usize = 4096;
const CROP_TRIES: usize = 10;
const MIN_ASPECT: f64 = 3.0 / 4.0;
const MAX_ASPECT: f64 = 4.0 / 3.0;

/// Says how a frame of any size becomes `[3, input_res, input_res]` [`Pixels`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Transform {
    /// Training takes a random resized crop, with one draw per clip. Inference resizes the short side
    /// to `center_crop`, and the central square of that to `input_res`.
    pub split: Split,
    /// This says how frames are scaled.
    pub resize: Resize,
    /// The output is a square with this side.
    pub input_res: usize,
    /// Inference takes a square with this side from the centre.
    pub center_crop: usize,
    /// A training crop covers between these two shares of the frame's area.
    pub randcrop_scale: (f64, f64),
    /// If it is set, training mirrors half of the clips from left to right.
    pub flip: bool,
    /// The jitter acts in training, after the crop, with one draw per clip.
    pub jitter: ColourJitter,
    /// These are subtracted from red, green and blue, on a scale of 0 to 1.
    pub norm_mean: [f32; 3],
    /// Each channel is divided by its entry, after the mean is subtracted.
    pub norm_std: [f32; 3],
}

/// Says how a frame is scaled, and what inference keeps of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resize {
    /// Scaling is bilinear, without antialiasing.
    Published,
    /// Inference squeezes the whole frame into the square. A training crop has about the frame's shape.
    Whole(Filter),
    /// Inference scales the short side to `center_crop`, and cuts `input_res` from the centre.
    ShortSide(Filter),
}

/// A tap is a source position along one axis, with its weight in an output position.
type Tap = (usize, f32);

/// A span is a run of positions along one axis.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Span {
    start: usize,
    length: usize,
}

impl Transform {
    /// Makes a transform with the published crops and ImageNet's statistics.
    pub fn new(split: Split, input_res: usize) -> Self {
        Self {
            split,
            resize: Resize::Published,
            input_res,
            center_crop: 256,
            randcrop_scale: (0.5, 1.0),
            flip: true,
            jitter: ColourJitter::default(),
            norm_mean: [0.485, 0.456, 0.406],
            norm_std: [0.229, 0.224, 0.225],
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (key, side) in [("input_res", self.input_res), ("center_crop", self.center_crop)] {
            if !(1..=MAX_SIDE).contains(&side) {
                return Err(Error::new(format!("`{key}` is {side}; use 1 to {MAX_SIDE}")));
            }
        }
        let (least, greatest) = self.randcrop_scale;
        if !(0.0 <= least && least <= greatest && greatest.is_finite()) {
            return Err(Error::new(format!(
                "`randcrop_scale` is [{least}, {greatest}]; use two rising shares, as [0.5, 1.0]"
            )));
        }
        if !self.norm_std.iter().all(|std| std.is_normal()) {
            return Err(Error::new(format!("`norm_std` is {:?}; none may be 0", self.norm_std)));
        }
        Ok(())
    }

    /// Returns the values that a model computes with, whichever form `pixels` have.
    pub fn normalised(&self, pixels: Pixels) -> Vec<f32> {
        let bytes = match pixels {
            Pixels::Bytes(bytes) => bytes,
            Pixels::Normalised(values) => return values,
        };
        let (normalise, mut values) = (self.normaliser(), Vec::with_capacity(bytes.len()));
        for (plane, channel) in bytes.chunks(self.input_res.pow(2)).zip((0..3).cycle()) {
            values.extend(plane.iter().map(|&byte| normalise(channel, f32::from(byte))));
        }
        values
    }

    /// Transforms one frame. Equal generators give equal crops, flips and colours.
    pub(crate) fn apply(&self, image: &Image, random: &mut impl Rng) -> Pixels {
        match (self.split, self.resize) {
            (_, Resize::Whole(filter) | Resize::ShortSide(filter)) => {
                self.with_filter(filter, image, random)
            }
            (Split::Training, Resize::Published) => {
                let (rows, columns) = self.draw_crop(image.height, image.width, random);
                let (rows, mut columns) =
                    (self.resized_crop_taps(rows), self.resized_crop_taps(columns));
                if self.flip && random.random() {
                    columns.reverse();
                }
                let mut bytes = self.resample(image, &rows, &columns, |_, it| (it + 0.5) as u8);
                self.jitter.apply(&mut bytes, random);
                Pixels::Bytes(bytes)
            }
            (Split::Inference, Resize::Published) => {
                let short_side = image.width.min(image.height);
                let [rows, columns] =
                    [image.height, image.width].map(|side| self.centre_taps(side, short_side));
                Pixels::Normalised(self.resample(image, &rows, &columns, self.normaliser()))
            }
        }
    }

    fn with_filter(&self, filter: Filter, image: &Image, random: &mut impl Rng) -> Pixels {
        let side = self.input_res;
        if self.split == Split::Inference {
            let [rows, columns] = [image.height, image.width].map(|length| {
                let resized = match self.resize {
                    Resize::Whole(_) => side,
                    _ => self.center_crop.max(side) * length / image.width.min(image.height),
                };
                let start = (resized - side) / 2;
                filter.taps(0..length, resized, start..start + side)
            });
            let bytes = antialias::resize(image, &rows, &columns);
            return Pixels::Normalised(self.normalised(Pixels::Bytes(bytes)));
        }
        let (rows, columns) = self.draw_crop(image.height, image.width, random);
        let [rows, mut columns] = [rows, columns]
            .map(|Span { start, length }| filter.taps(start..start + length, side, 0..side));
        if self.flip && random.random() {
            columns.reverse();
        }
        let mut bytes = antialias::resize(image, &rows, &columns);
        self.jitter.apply(&mut bytes, random);
        Pixels::Bytes(bytes)
    }

    /// Returns a function that normalises a channel's value, which is on a scale of 0 to 255.
    fn normaliser(&self) -> impl Fn(usize, f32) -> f32 {
        let scale = self.norm_std.map(|std| 1.0 / (255.0 * std));
        let mean = self.norm_mean.map(|mean| 255.0 * mean);
        move |channel, value| (value - mean[channel]) * scale[channel]
    }

    /// Draws a crop's rows and columns, as torchvision's `RandomResizedCrop` does.
    fn draw_crop(&self, height: usize, width: usize, random: &mut impl Rng) -> (Span, Span) {
        let round = |length: f64| length.round_ties_even() as usize;
        let (least, greatest) = self.randcrop_scale;
        let is_squeezed = matches!(self.resize, Resize::Whole(_));
        let usual = if is_squeezed { width as f64 / height as f64 } else { 1.0 };
        for _ in 0..CROP_TRIES {
            let area = (height * width) as f64 * random.random_range(least..=greatest);
            let aspect = usual * random.random_range(MIN_ASPECT.ln()..MAX_ASPECT.ln()).exp();
            let (rows, columns) = (round((area / aspect).sqrt()), round((area * aspect).sqrt()));
            if (1..=height).contains(&rows) && (1..=width).contains(&columns) {
                let mut place =
                    |length, side| Span { start: random.random_range(0..=side - length), length };
                return (place(rows, height), place(columns, width));
            }
        }
        let centred = |longest: f64, side: usize| {
            let length = round(longest).min(side);
            Span { start: (side - length) / 2, length }
        };
        let [narrowest, widest] = [MIN_ASPECT, MAX_ASPECT].map(|aspect| usual * aspect);
        (centred(width as f64 / narrowest, height), centred(height as f64 * widest, width))
    }

    fn resized_crop_taps(&self, crop: Span) -> Vec<[Tap; 2]> {
        (0..self.input_res)
            .map(|position| bilinear(position, crop.length, self.input_res))
            .map(|taps| taps.map(|(source, weight)| (crop.start + source, weight)))
            .collect()
    }

    fn centre_taps(&self, side: usize, short_side: usize) -> Vec<[Tap; 4]> {
        let resized = self.center_crop * side / short_side;
        let start = ((resized - self.center_crop) as f64 / 2.0).round_ties_even() as usize;
        let first_resize = |(position, share): Tap| {
            bilinear(position, side, resized).map(|(source, weight)| (source, weight * share))
        };
        let second_resize = self.resized_crop_taps(Span { start, length: self.center_crop });
        let both = second_resize.into_iter().map(|taps| taps.map(first_resize));
        both.map(|[[a, b], [c, d]]| [a, b, c, d]).collect()
    }

    fn resample<const TAPS: usize, T: Clone + Default>(
        &self,
        image: &Image,
        rows: &[[Tap; TAPS]],
        columns: &[[Tap; TAPS]],
        finish: impl Fn(usize, f32) -> T,
    ) -> Vec<T> {
        let sources = || columns.as_flattened().iter().map(|&(source, _)| source);
        let (left, right) = (sources().min().unwrap_or(0), sources().max().unwrap_or(0));
        let (length, side) = ((right + 1 - left) * 3, self.input_res);
        let columns = Vec::from_iter(
            columns.iter().map(|taps| taps.map(|(source, weight)| ((source - left) * 3, weight))),
        );
        // A pixel is computed as four values, which is one vector. The fourth is never used.
        let (mut blended, mut pixels) = (vec![0.0; length + 1], vec![[0.0; 4]; side]);
        let mut output = vec![T::default(); 3 * side * side];
        for (y, row_taps) in rows.iter().enumerate() {
            let row = |source: usize| &image.rgb[(source * image.width + left) * 3..][..length];
            let row_taps = row_taps.map(|(source, weight)| (row(source), weight));
            for (at, sum) in blended[..length].iter_mut().enumerate() {
                *sum = row_taps
                    .iter()
                    .fold(0.0, |sum, (row, weight)| sum + weight * f32::from(row[at]));
            }
            for (pixel, column_taps) in pixels.iter_mut().zip(&columns) {
                *pixel = column_taps.iter().fold([0.0; 4], |sum, &(at, weight)| {
                    let values = &blended[at..at + 4];
                    std::array::from_fn(|lane| sum[lane] + weight * values[lane])
                });
            }
            for channel in 0..3 {
                let line = &mut output[(channel * side + y) * side..][..side];
                line.iter_mut()
                    .zip(&pixels)
                    .for_each(|(it, pixel)| *it = finish(channel, pixel[channel]));
            }
        }
        output
    }
}

/// Returns the two sources of `position` when `from` positions are resized to `to`, as in PyTorch
/// with `align_corners=False` and no antialiasing.
fn bilinear(position: usize, from: usize, to: usize) -> [Tap; 2] {
    let source = (from as f32 / to as f32).mul_add(position as f32 + 0.5, -0.5).max(0.0);
    let lower = (source as usize).min(from - 1);
    let share = (source - lower as f32).min(1.0);
    [(lower, 1.0 - share), ((lower + 1).min(from - 1), share)]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::{Purpose, generator};

    fn transform(split: Split, input_res: usize, center_crop: usize) -> Transform {
        let (norm_mean, norm_std) = ([0.0; 3], [1.0 / 255.0; 3]);
        Transform { center_crop, norm_mean, norm_std, ..Transform::new(split, input_res) }
    }

    /// Returns the first red row of a transformed grey picture whose rows all equal `row`.
    fn first_row(transform: &Transform, row: &[u8], height: usize, seed: u64) -> Vec<u8> {
        let rgb = row.repeat(height).into_iter().flat_map(|grey| [grey; 3]).collect();
        let image = Image { width: row.len(), height, rgb };
        let pixels = transform.apply(&image, &mut generator(seed, Purpose::Crop, [0; 3]));
        let output = transform.normalised(pixels);
        output[..transform.input_res].iter().map(|value| value.round() as u8).collect()
    }

    #[test]
    fn inference_resizes_crops_and_resizes_again() {
        let row = |side, crop, row: &[u8], height| {
            first_row(&transform(Split::Inference, side, crop), row, height, 0)
        };
        assert_eq!(row(4, 2, &[0, 100], 2), [0, 25, 75, 100]);
        assert_eq!(row(2, 2, &[0, 10, 20, 30, 40, 50, 60, 70], 4), [25, 45]);
        // Offsets of 0.5 and 1.5 round to the even 0 and 2.
        assert_eq!(row(2, 2, &[1, 2, 3], 2), [1, 2]);
        assert_eq!(row(2, 2, &[1, 2, 3, 4, 5], 2), [3, 4]);
        assert_eq!(row(2, 4, &[9], 1), [9, 9]);
    }

    /// The expected rows are Pillow's.
    #[test]
    fn an_image_text_model_sees_the_whole_frame_or_its_centre_antialiased() {
        let row = |split, resize| {
            let plain = Transform { resize, flip: false, ..transform(split, 2, 2) };
            let whole = Transform { randcrop_scale: (1.0, 1.0), ..plain };
            first_row(&whole, &[0, 255, 0, 40, 90, 200, 255, 10], 4, 0)
        };
        assert_eq!(row(Split::Inference, Resize::Whole(Filter::Bicubic)), [84, 138]);
        assert_eq!(row(Split::Training, Resize::Whole(Filter::Bicubic)), [84, 138]);
        assert_eq!(row(Split::Inference, Resize::Whole(Filter::Bilinear)), [88, 136]);
        assert_eq!(row(Split::Inference, Resize::ShortSide(Filter::Bicubic)), [46, 154]);
    }

    #[test]
    fn training_rounds_to_the_nearest_byte_and_inference_does_not_round() {
        let rgb = [[0, 255, 7], [3, 255, 8]].repeat(2).concat();
        let image = Image { width: 2, height: 2, rgb };
        let apply = |split| {
            let transform = Transform {
                randcrop_scale: (1.0, 1.0),
                flip: false,
                center_crop: 2,
                ..Transform::new(split, 4)
            };
            transform.apply(&image, &mut generator(0, Purpose::Crop, [0; 3]))
        };
        // The exact rows are [0, 0.75, 2.25, 3], all 255, and [7, 7.25, 7.75, 8].
        let rows = [[0, 1, 2, 3], [255; 4], [7, 7, 8, 8]];
        assert_eq!(apply(Split::Training), Pixels::Bytes(rows.map(|row| row.repeat(4)).concat()));
        let Pixels::Normalised(exact) = apply(Split::Inference) else { panic!("it is rounded") };
        let rounded = Transform::new(Split::Training, 4).normalised(apply(Split::Training));
        for (value, expected) in [
            (exact[1], (0.75 / 255.0 - 0.485) / 0.229),
            (rounded[1], (1.0 / 255.0 - 0.485) / 0.229),
            (rounded[16], (1.0 - 0.456) / 0.224),
            (rounded[47], (8.0 / 255.0 - 0.406) / 0.225),
        ] {
            assert!((value - expected).abs() < 1e-6, "{value} is not {expected}");
        }
    }

    #[test]
    fn training_flips_about_half_of_the_clips_and_only_when_asked() {
        let flipped = |flip| {
            let transform = Transform { flip, ..transform(Split::Training, 4, 4) };
            let ramp = [0, 30, 60, 90, 120, 150, 180, 210];
            (0..200).filter(|&seed| !first_row(&transform, &ramp, 8, seed).is_sorted()).count()
        };
        assert!((80..120).contains(&flipped(true)));
        assert_eq!(flipped(false), 0);
    }

    #[test]
    fn crops_keep_to_the_frame_the_area_and_the_aspect() {
        let transform = transform(Split::Training, 4, 4);
        let mut random = generator(0, Purpose::Crop, [0; 3]);
        for _ in 0..500 {
            let (rows, columns) = transform.draw_crop(300, 400, &mut random);
            assert!(rows.start + rows.length <= 300 && columns.start + columns.length <= 400);
            assert!(rows.length * columns.length >= 59_500);
            assert!((0.74..1.34).contains(&(columns.length as f64 / rows.length as f64)));
        }
        let central = (Span { start: 0, length: 30 }, Span { start: 480, length: 40 });
        assert_eq!(transform.draw_crop(30, 1000, &mut random), central);
    }
}

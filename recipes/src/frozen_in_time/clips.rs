//! Gathers the pixels of a micro-batch in the tensor that is sent to the devices.

use anyhow::Result;
use baton_runtime::Batch;
use baton_stages::frozen_in_time;
use tch::kind::Element;
use tch::{Device, Kind, Tensor};

/// A clip has the shape `[frames, 3, size, size]`.
#[derive(Clone, Copy)]
pub struct ClipShape([i64; 4]);

impl ClipShape {
    pub fn new(frames: usize, side: usize) -> Self {
        Self([frames as i64, 3, side as i64, side as i64])
    }

    pub fn values(self) -> usize {
        self.0.iter().product::<i64>() as usize
    }
}

pub struct Clips {
    shape: ClipShape,
    most_rows: usize,
    rows: i64,
    /// It has the shape `[most rows, values]`, and is made for the first clip that has pixels.
    pixels: Option<Tensor>,
}

impl Clips {
    pub fn new(shape: ClipShape, most_rows: usize) -> Self {
        Self { shape, most_rows, rows: 0, pixels: None }
    }

    /// Adds a row. On a rank that does not read the pixels, all `clip`s are empty.
    pub fn push<T: Element>(&mut self, clip: &[T]) -> Result<()> {
        if !clip.is_empty() {
            let all = match &self.pixels {
                Some(all) => all,
                None => {
                    let size = [self.most_rows as i64, self.shape.values() as i64];
                    self.pixels.insert(Tensor::f_empty(size, (T::KIND, Device::Cpu))?)
                }
            };
            // tch fills a tensor only from another. That of one clip stays in the CPU's cache.
            all.f_get(self.rows)?.f_copy_(&Tensor::f_from_slice(clip)?)?;
        }
        self.rows += 1;
        Ok(())
    }

    pub fn with_captions(self, captions: &[Vec<u32>]) -> Result<Batch> {
        let (rows, [frames, channels, height, width]) = (self.rows, self.shape.0);
        let clips = match self.pixels {
            Some(all) => {
                all.f_narrow(0, 0, rows)?.f_view([rows, frames, channels, height, width])?
            }
            None => {
                Tensor::f_empty([rows, 0, channels, height, width], (Kind::Uint8, Device::Cpu))?
            }
        };
        Ok(frozen_in_time::batch(captions, clips)?)
    }
}

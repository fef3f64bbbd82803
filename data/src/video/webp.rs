//! Reads an animated WebP file, for which FFmpeg has no decoder.

use std::io::BufReader;
use std::sync::atomic::AtomicBool;

use image_webp::WebPDecoder;

use super::container::check_running;
use super::picture::Orientation;
use super::source::Source;
use super::{Fault, Keep, Result, check_size};
use crate::image::Image;
use crate::storage::Blob;

pub(super) struct Animation<'a> {
    decoder: WebPDecoder<BufReader<Blob>>,
    orientation: Orientation,
    stop: &'a AtomicBool,
}

impl<'a> Animation<'a> {
    pub fn open(source: Source, stop: &'a AtomicBool) -> Result<Self> {
        let decoder = WebPDecoder::new(BufReader::new(source.file))
            .map_err(|cause| Fault::DamagedImage(cause.to_string()))?;
        if !decoder.is_animated() || decoder.num_frames() == 0 {
            return Err(Fault::NoFrames);
        }
        Ok(Self { decoder, orientation: source.orientation, stop })
    }

    /// Returns the chosen frames. Each is drawn over those before it, so all up to the last one are
    /// decoded.
    pub fn frames<T: Clone>(
        mut self,
        choose: &dyn Fn(usize) -> Vec<usize>,
        keep: Keep<T>,
    ) -> Result<Vec<T>> {
        let (width, height) = self.decoder.dimensions();
        let (width, height) = (width as usize, height as usize);
        check_size(width, height)?;
        let channels = if self.decoder.has_alpha() { 4 } else { 3 };
        let mut canvas = vec![0; width * height * channels];

        let chosen = choose(self.decoder.num_frames() as usize);
        let mut kept = Vec::new();
        for frame in 0..=chosen.iter().copied().max().unwrap_or(0) {
            check_running(self.stop)?;
            self.decoder.read_frame(&mut canvas).map_err(|_| Fault::Damaged { frame })?;
            kept.push(chosen.contains(&frame).then(|| {
                let rgb = canvas.chunks(channels).flat_map(|pixel| &pixel[..3]).copied().collect();
                keep(self.orientation.apply(Image { width, height, rgb }))
            }));
        }
        Ok(chosen.iter().filter_map(|&frame| kept[frame].clone()).collect())
    }
}

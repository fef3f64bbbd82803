//! Loads the sample at each position of an epoch, as a pure function of (seed, epoch, position).

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rand::Rng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::{Draw, Loaded, LoaderOptions, Loading, Sample, Shared, Skipped, frames};
use crate::image::Image;
use crate::random::{Purpose, generator};
use crate::{Error, Item, Location, Pixels, Result, Split};

const MAX_FRAMES: usize = 1024;
/// Lax training tries this many items for one position before it gives up on the dataset.
const ATTEMPTS: u64 = 100;

/// An epoch is one pass over a dataset, in that pass's order.
pub struct Epoch {
    shared: Arc<Shared>,
    number: u64,
    /// This lists the item at each position. It is `None` for the dataset's own order.
    shuffled: Option<Vec<usize>>,
}

impl Epoch {
    pub(super) fn new(shared: Arc<Shared>, number: u64) -> Self {
        let LoaderOptions { split, shuffle, seed, .. } = shared.options;
        let shuffled = (shuffle && split == Split::Training).then(|| {
            let mut items: Vec<_> = (0..shared.dataset.len()).collect();
            items.shuffle(&mut generator(seed, Purpose::Order, [number, 0, 0]));
            items
        });
        // Every validation sees the same pixels, even through a training transform.
        let number = if split == Split::Training { number } else { 0 };
        Self { shared, number, shuffled }
    }

    /// Returns what a stream gives at `position` when it skips `failures` files there, which is the
    /// length of its [`Loaded::skipped`]. The result is `None` if inference then leaves the item out.
    pub fn draw(&self, position: usize, failures: usize) -> Result<Option<Draw>> {
        self.check(position)?;
        if failures > 0 && self.shared.options.split == Split::Inference {
            return Ok(None);
        }
        let random = self.generators(position, failures as u64);
        let item = self.item(position, failures as u64);
        let captions = self.shared.dataset.item(item)?.captions;
        Ok(Some(Draw { item, captions: self.tokens(&captions, &mut random(Purpose::Caption))? }))
    }

    /// Tells whether the file that a stream tries at `position`, after so many `failures`, loads here.
    pub fn loads(&self, position: usize, failures: usize) -> Result<bool> {
        self.check(position)?;
        let item = self.shared.dataset.item(self.item(position, failures as u64))?;
        let random = self.generators(position, failures as u64);
        Ok(self.frames(item.location.as_ref(), random, &AtomicBool::new(false))?.is_ok())
    }

    pub(super) fn load(&self, position: usize, stop: &AtomicBool) -> Result<Loaded> {
        let options = &self.shared.options;
        self.check(position)?;
        let mut skipped = Vec::new();
        for attempt in 0..ATTEMPTS {
            let (item, random) = (self.item(position, attempt), self.generators(position, attempt));
            let Item { location, captions } = self.shared.dataset.item(item)?;
            match self.frames(location.as_ref(), random, stop)? {
                Ok(frames) => {
                    let captions = self.tokens(&captions, &mut random(Purpose::Caption))?;
                    return Ok(Loaded { sample: Some(Sample { item, frames, captions }), skipped });
                }
                Err(failure) if options.loading == Loading::Strict => return Err(failure.refusal()),
                Err(failure) => skipped.push(failure),
            }
            if options.split == Split::Inference || stop.load(Ordering::Relaxed) {
                return Ok(Loaded { sample: None, skipped });
            }
        }
        let Skipped { path, reason } = &skipped[0];
        Err(Error::new(format!(
            "{ATTEMPTS} files in a row could not be loaded, so the dataset is unusable; check \
             `data_dir`. The first was {}: {reason}",
            path.display()
        )))
    }

    fn generators(&self, position: usize, attempt: u64) -> impl Fn(Purpose) -> ChaCha8Rng + Copy {
        let (seed, place) = (self.shared.options.seed, [self.number, position as u64, attempt]);
        move |purpose| generator(seed, purpose, place)
    }

    fn item(&self, position: usize, attempt: u64) -> usize {
        match attempt {
            0 => self.shuffled.as_ref().map_or(position, |items| items[position]),
            _ => self.generators(position, attempt)(Purpose::Replacement)
                .random_range(0..self.shared.dataset.len()),
        }
    }

    fn check(&self, position: usize) -> Result<()> {
        let Shared { dataset, options, .. } = &*self.shared;
        let (items, frames) = (dataset.len(), options.num_frames);
        if position >= items {
            return Err(Error::new(format!(
                "position {position} is past the dataset's {items} items"
            )));
        }
        if !(1..=MAX_FRAMES).contains(&frames) {
            return Err(Error::new(format!("`num_frames` is {frames}; use 1 to {MAX_FRAMES}")));
        }
        options.transform.check()
    }

    /// Decodes and transforms an item's frames. The inner error is the file's own fault, which lax
    /// loading may skip.
    fn frames(
        &self,
        location: Option<&Location>,
        random: impl Fn(Purpose) -> ChaCha8Rng,
        stop: &AtomicBool,
    ) -> Result<std::result::Result<Pixels, Skipped>> {
        let Shared { options, synthetic_frames, .. } = &*self.shared;
        let Some(location) = location else {
            return Ok(Ok(synthetic_frames.get_or_init(|| noise(options)).clone()));
        };
        let crop = random(Purpose::Crop);
        // Every frame starts from the same generator, so the clip has one crop and one flip.
        let keep = |image| options.transform.apply(&image, &mut crop.clone());
        let choose = |available| {
            let mut random = random(Purpose::Frames);
            frames::choose(available, options.num_frames, options.split, &mut random)
        };
        let decoded = match (options.window_stride, options.split) {
            (Some(stride), Split::Inference) => {
                decode_windows(location, options.num_frames, stride.get(), &keep, stop)?
            }
            _ => decode(location, &choose, &keep, stop)?,
        };
        Ok(decoded.map(Pixels::concat).map_err(|reason| Skipped { path: location.path(), reason }))
    }

    fn tokens(&self, captions: &[String], random: &mut ChaCha8Rng) -> Result<Vec<Vec<u32>>> {
        let Shared { tokenizer, options, .. } = &*self.shared;
        let (Some(tokenizer), 1..) = (tokenizer, captions.len()) else { return Ok(Vec::new()) };
        let taken = match options.split {
            Split::Training => {
                std::slice::from_ref(&captions[random.random_range(0..captions.len())])
            }
            Split::Inference => captions,
        };
        taken.iter().map(|caption| tokenizer.encode(caption)).collect()
    }
}

/// A frame has the shape `[3, input_res, input_res]`.
type Frame = Pixels;
type Decoded = std::result::Result<Vec<Frame>, String>;
type Keep<'a> = &'a dyn Fn(Image) -> Frame;

/// Returns the frames of the first window, then those of the second, and so on.
fn decode_windows(
    location: &Location,
    wanted: usize,
    stride: usize,
    keep: Keep,
    stop: &AtomicBool,
) -> Result<Decoded> {
    let needed = Cell::new(0);
    let choose = |available| {
        let frames = frames::of_windows(available, wanted, stride);
        needed.set(frames.len());
        if frames.len() > MAX_FRAMES { vec![0] } else { frames }
    };
    Ok(decode(location, &choose, keep, stop)?.and_then(|images| {
        if needed.get() > MAX_FRAMES {
            return Err(format!(
                "its windows have {} frames, and the limit is {MAX_FRAMES} (a larger \
                 `sliding_window_stride` gives fewer)",
                needed.get()
            ));
        }
        let windows = images.len() / wanted;
        let mut numbered: Vec<_> = images.into_iter().enumerate().collect();
        numbered.sort_by_key(|(number, _)| number % windows);
        Ok(numbered.into_iter().map(|(_, image)| image).collect())
    }))
}

#[cfg(feature = "video")]
fn decode(
    location: &Location,
    choose: &dyn Fn(usize) -> Vec<usize>,
    keep: Keep,
    stop: &AtomicBool,
) -> Result<Decoded> {
    location.read(|file| crate::video::read_frames(file, location.segment, choose, keep, stop))
}

#[cfg(not(feature = "video"))]
fn decode(
    location: &Location,
    _: &dyn Fn(usize) -> Vec<usize>,
    _: Keep,
    _: &AtomicBool,
) -> Result<Decoded> {
    Err(Error::in_file(
        &location.file,
        "this build cannot decode videos; rebuild with the `video` feature",
    ))
}

fn noise(options: &LoaderOptions) -> Pixels {
    let mut random = generator(options.seed, Purpose::Synthetic, [0; 3]);
    let side = options.transform.input_res;
    let blank = Image { width: side, height: side, rgb: vec![0; side * side * 3] };
    let mut images = vec![blank; options.num_frames];
    for image in &mut images {
        random.fill(&mut image.rgb[..]);
    }
    let frames = images.iter().map(|image| options.transform.apply(image, &mut random.clone()));
    Pixels::concat(frames.collect())
}

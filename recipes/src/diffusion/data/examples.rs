//! Yields a set of examples, in the order and with the noise that training and scoring give them.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use baton_data::frames::Size;
use baton_data::random::{Purpose, generator};
use baton_data::{Error, Fingerprint, Result, Stream, frames};
use rand::Rng;
use rand::seq::SliceRandom;

use super::latents::{self, Latents};
use super::{generated, list, normal};

/// Says what an example is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    /// An example is an image, or a random frame of a video.
    Frames(Size),
    /// An example is a prompt and its latents.
    Sequences(Sequences),
}

/// Describes the sequences that a transformer takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sequences {
    /// One latent has this many values.
    pub width: usize,
    /// Token ids must be below this.
    pub vocabulary: usize,
    /// A prompt is cut to this many tokens.
    pub max_tokens: usize,
    /// A sequence is cut to this many latents.
    pub max_latents: usize,
}

/// Says how far loading runs ahead.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Prefetch {
    /// This many threads load. With none, the consumer's thread does.
    pub workers: usize,
    /// Up to this many items per worker are loaded in advance.
    pub depth: usize,
}

impl Prefetch {
    pub(super) fn stream<T: Send + 'static>(
        self,
        positions: impl Iterator<Item = usize> + Send + 'static,
        load: impl Fn(usize) -> Result<T> + Send + Sync + 'static,
    ) -> Stream<T> {
        Stream::new(positions, self.workers, self.workers * self.depth, load)
    }
}

/// Holds a clean value, with the noise and the time that make it noisy.
#[derive(Debug, Clone, PartialEq)]
pub struct Example {
    /// The prompt is empty for a frame.
    pub prompt: Vec<u32>,
    /// The values are a frame, or have the shape `[latents, width]`.
    pub values: Vec<f32>,
    /// The noise is standard normal, with one number for each value.
    pub noise: Vec<f32>,
    /// The time is uniform from 0 to 1.
    pub time: f64,
    /// If the prompt or the sequence was cut, this has the file and the full lengths of both.
    pub cut: Option<(PathBuf, [usize; 2])>,
}

/// A set has at least one item, each a file or a generated clip.
#[derive(Debug, Clone)]
pub struct Examples {
    items: Items,
    form: Form,
}

#[derive(Debug, Clone)]
enum Items {
    /// These are a folder, and files in it.
    Files(PathBuf, Arc<[PathBuf]>),
    /// This holds the clips' numbers and, for sequences, the map from a frame to its latent.
    Generated(Range<usize>, Arc<[f32]>),
}

impl Examples {
    /// Lists the files in and under a folder, in the order of their names. It reads none yet.
    pub fn open(folder: &Path, form: Form) -> Result<Self> {
        let endings = match form {
            Form::Frames(_) => {
                frames::check_media_support().map(|()| baton_data::media::ENDINGS)?
            }
            Form::Sequences(_) => latents::ENDINGS,
        };
        Ok(Self { items: Items::Files(folder.to_owned(), list(folder, endings)?.0.into()), form })
    }

    /// Generates clips of a moving shape, which are the same for every seed. `count` is at least 1.
    pub fn generated(count: usize, form: Form) -> Self {
        let width = if let Form::Sequences(sequences) = form { sequences.width } else { 0 };
        Self { items: Items::Generated(0..count, generated::projection(width).into()), form }
    }

    /// Returns the number of items.
    #[expect(clippy::len_without_is_empty, reason = "a set is never empty")]
    pub fn len(&self) -> usize {
        match &self.items {
            Items::Files(_, files) => files.len(),
            Items::Generated(numbers, _) => numbers.len(),
        }
    }

    /// Hashes the files' names and a sample of their contents.
    pub fn fingerprint(&self) -> Result<Fingerprint> {
        match &self.items {
            Items::Files(folder, files) => Fingerprint::of_files(folder, files),
            Items::Generated(Range { start, end }, _) => {
                Ok(Fingerprint::of(format!("{start}..{end}")))
            }
        }
    }

    /// Splits off `count` items, and returns the rest and then those. Files are taken at even
    /// distances, since neighbours are often alike. The result is `None` if either set would be
    /// empty.
    pub fn hold_out(&self, count: usize) -> Option<[Self; 2]> {
        let len = self.len();
        if !(1..len).contains(&count) {
            return None;
        }
        let items = match &self.items {
            Items::Files(folder, files) => [false, true].map(|held| {
                let is_held = |index: usize| index * count / len != (index + 1) * count / len;
                let indices = (0..len).filter(|&index| is_held(index) == held);
                Items::Files(folder.clone(), indices.map(|index| files[index].clone()).collect())
            }),
            Items::Generated(Range { start, end }, map) => [*start..end - count, end - count..*end]
                .map(|numbers| Items::Generated(numbers, map.clone())),
        };
        Some(items.map(|items| Self { items, form: self.form }))
    }

    /// Passes over the set again and again, from this position of the first pass. A shuffled pass has
    /// an order of its own.
    pub fn training(
        &self,
        seed: u64,
        shuffle: bool,
        first: usize,
        prefetch: Prefetch,
    ) -> Stream<Example> {
        let (set, len) = (self.clone(), self.len());
        let slots_of = move |pass: usize| {
            let mut slots = Vec::from_iter(pass * len..(pass + 1) * len);
            if shuffle {
                slots.shuffle(&mut generator(seed, Purpose::Order, [pass as u64, 0, 0]));
            }
            slots
        };
        let slots = (first / len..).flat_map(slots_of).skip(first % len);
        prefetch.stream(slots, move |slot| {
            let place = [(slot / len) as u64, (slot % len) as u64, 0];
            set.load(slot % len, &mut generator(seed, Purpose::Noise, place))
        })
    }

    /// Yields each item once, with noise that no seed changes, and beside it the item half the set away.
    pub fn scoring(&self, prefetch: Prefetch) -> Stream<[Example; 2]> {
        let (set, len) = (self.clone(), self.len());
        let load = move |item: usize| {
            set.load(item, &mut generator(0, Purpose::Noise, [0, item as u64, 1]))
        };
        prefetch.stream(0..len, move |item| Ok([load(item)?, load((item + len / 2) % len)?]))
    }

    fn load(&self, item: usize, random: &mut impl Rng) -> Result<Example> {
        let (time, share) = (random.random(), random.random::<f64>());
        let pick = |frames: usize| (share * frames as f64) as usize;
        let (prompt, values, cut) = match (&self.items, self.form) {
            (Items::Files(_, files), Form::Frames(size)) => {
                let read = frames::read(&files[item], size, &|frames| vec![pick(frames)])?;
                (Vec::new(), read.map_err(|reason| Error::in_file(&files[item], reason))?, None)
            }
            (Items::Generated(numbers, _), Form::Frames(size)) => {
                let (_, images) = generated::clip(numbers.start + item, size);
                (Vec::new(), frames::fitted(&images[pick(images.len())], size), None)
            }
            (Items::Files(_, files), Form::Sequences(sequences)) => {
                sequences.take(Latents::read(&files[item])?, &files[item])?
            }
            (Items::Generated(numbers, map), Form::Sequences(sequences)) => {
                let latents = generated::latents(numbers.start + item, map);
                sequences.take(latents, Path::new("a generated example"))?
            }
        };
        Ok(Example { noise: normal(random, values.len()), prompt, values, time, cut })
    }
}

type Taken = (Vec<u32>, Vec<f32>, Option<(PathBuf, [usize; 2])>);

impl Sequences {
    fn take(
        self,
        Latents { mut prompt, shape, mut values }: Latents,
        file: &Path,
    ) -> Result<Taken> {
        let (width, each) = (self.width, shape[1..].iter().product::<usize>());
        let refuse = |problem: String| Err(Error::in_file(file, problem));
        if shape.len() == 2 && each != width {
            return refuse(format!("its latents have {each} values each, and `io_dim` is {width}"));
        }
        if !each.is_multiple_of(width) {
            return refuse(format!(
                "each of its frames has {each} values, which is no multiple of `io_dim` ({width})"
            ));
        }
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= self.vocabulary) {
            return refuse(format!("it has the token {token}, and `vocab` is {}", self.vocabulary));
        }
        let lengths = [prompt.len(), values.len() / width];
        let is_cut = lengths[0] > self.max_tokens || lengths[1] > self.max_latents;
        prompt.truncate(self.max_tokens);
        values.truncate(self.max_latents * width);
        Ok((prompt, values, is_cut.then(|| (file.to_owned(), lengths))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORM: Form =
        Form::Sequences(Sequences { width: 2, vocabulary: 256, max_tokens: 2, max_latents: 3 });
    const ALONE: Prefetch = Prefetch { workers: 0, depth: 1 };

    /// Writes a set in which file `n` has `n + 1` latents, and the token `n`.
    fn numbered_files(count: u32) -> (tempfile::TempDir, Examples) {
        let folder = tempfile::tempdir().unwrap();
        for number in 0..count {
            let rows = number as usize + 1;
            let file =
                Latents { prompt: vec![number], shape: vec![rows, 2], values: vec![0.5; 2 * rows] };
            file.write(&folder.path().join(format!("{number}.safetensors"))).unwrap();
        }
        let set = Examples::open(folder.path(), FORM).unwrap();
        (folder, set)
    }

    fn first(stream: Stream<Example>, count: usize) -> Vec<Example> {
        stream.take(count).map(Result::unwrap).collect()
    }

    fn numbers(examples: &[Example]) -> Vec<u32> {
        examples.iter().map(|example| example.prompt[0]).collect()
    }

    #[test]
    fn passes_follow_one_another_with_new_noise_and_long_files_are_cut() {
        let (_folder, set) = numbered_files(5);
        let examples = first(set.training(0, false, 3, ALONE), 8);
        assert_eq!(numbers(&examples), [3, 4, 0, 1, 2, 3, 4, 0]);
        assert!(examples[0].noise != examples[5].noise && examples[0].time != examples[5].time);
        assert_eq!((examples[1].values.len(), examples[1].cut.as_ref().unwrap().1), (6, [1, 5]));
        assert_eq!((examples[4].values.len(), &examples[4].cut), (6, &None));
    }

    #[test]
    fn an_example_depends_on_its_position_and_the_seed_alone() {
        let (_folder, set) = numbered_files(9);
        let all = first(set.training(7, true, 0, ALONE), 27);
        assert_eq!(
            first(set.training(7, true, 13, Prefetch { workers: 3, depth: 2 }), 14),
            all[13..]
        );
        assert_ne!(numbers(&first(set.training(8, true, 0, ALONE), 9)), numbers(&all[..9]));
        assert_ne!(numbers(&all[..9]), numbers(&all[9..18]));
        let mut pass = numbers(&all[9..18]);
        pass.sort_unstable();
        assert_eq!(pass, Vec::from_iter(0..9));
    }

    #[test]
    fn held_out_items_are_spread_out_and_never_trained_on() {
        let (_folder, set) = numbered_files(9);
        let [rest, held] = set.hold_out(3).unwrap();
        assert_eq!(numbers(&first(rest.training(0, false, 0, ALONE), 7)), [0, 1, 3, 4, 6, 7, 0]);
        let pairs: Vec<_> = held.scoring(ALONE).map(|pair| numbers(&pair.unwrap())).collect();
        assert_eq!(pairs, [[2, 5], [5, 8], [8, 2]]);
        assert!(set.hold_out(9).is_none() && set.hold_out(0).is_none());

        let [rest, held] = Examples::generated(40, FORM).hold_out(10).unwrap();
        let trained = first(rest.training(0, false, 0, ALONE), 30);
        for [example, _] in held.scoring(ALONE).map(Result::unwrap) {
            assert!(trained.iter().all(|other| other.values != example.values));
        }
    }
}

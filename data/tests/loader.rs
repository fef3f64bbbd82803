//! Tests order, randomness and bad files, through whole streams.

mod common;

use baton_data::{Dataset, LoaderOptions, Source, Split};
use common::{loader, options};

#[test]
fn synthetic_repeats_one_clip_and_one_sentence() {
    let open = |split| Dataset::open(&Source::Synthetic, split).unwrap();
    assert_eq!((open(Split::Training).len(), open(Split::Inference).len()), (500_000, 1_000));
    let loader = loader(open(Split::Inference), options(Split::Inference, 2, 8));
    let samples: Vec<_> =
        loader.stream(0, 998..1000, 1).map(|loaded| loaded.unwrap().sample.unwrap()).collect();
    assert_eq!((samples[0].item, samples[1].item), (998, 999));
    assert_eq!(samples[0].frames.len(), 2 * 3 * 8 * 8);
    assert_eq!(samples[0].frames, samples[1].frames);
    assert_eq!(samples[0].captions, samples[1].captions);
    let frames = common::values(&samples[0].frames);
    assert_ne!(frames[..192], frames[192..]);
}

#[test]
fn options_and_positions_out_of_range_are_errors() {
    let message = |options: LoaderOptions, position: usize| {
        let dataset = Dataset::open(&Source::Synthetic, Split::Inference).unwrap();
        let mut stream = loader(dataset, options).stream(0, position..position + 1, 1);
        stream.next().unwrap().unwrap_err().to_string()
    };
    let mut falling = options(Split::Training, 1, 8);
    falling.transform.randcrop_scale = (1.0, 0.5);
    assert!(message(falling, 0).starts_with("`randcrop_scale` is [1, 0.5]"));
    assert!(message(options(Split::Training, 0, 8), 0).starts_with("`num_frames` is 0"));
    assert!(message(options(Split::Training, 1, 0), 0).starts_with("`input_res` is 0"));
    assert!(message(options(Split::Training, 1, 8), 1000).starts_with("position 1000 is past"));
}

#[cfg(not(feature = "video"))]
#[test]
fn a_build_without_video_says_so_even_when_lax() {
    let mut lax = options(Split::Inference, 1, 8);
    lax.loading = baton_data::Loading::Lax;
    let message = common::load_file("/a.mp4".as_ref(), lax).unwrap_err().to_string();
    assert!(message.contains("rebuild with the `video` feature"), "{message}");
}

#[cfg(feature = "video")]
mod with_files {
    use std::collections::BTreeSet;
    use std::fs;

    use baton_data::{Loaded, Loader, Loading, Result, Skipped, Tokenizer, shapes};
    use tempfile::{TempDir, tempdir};

    use super::*;
    use crate::common::{open_manifest, write};

    const ITEMS: usize = 12;

    /// Writes clips `0` to `11`, each with the captions `a`, `b` and `c`. Those in `missing` have no
    /// file.
    fn clips(missing: &[usize]) -> (TempDir, Dataset) {
        let folder = tempdir().unwrap();
        let options = shapes::Options::new(16, 0);
        shapes::write(folder.path(), &options).unwrap();
        let written = open_manifest(folder.path(), "test.csv").unwrap();
        let mut table = String::from("path,caption\n");
        for item in 0..ITEMS {
            table += &format!("{item},a\n{item},b\n{item},c\n");
            if !missing.contains(&item) {
                fs::copy(
                    written.item(item).unwrap().location.unwrap().file,
                    folder.path().join(item.to_string()),
                )
                .unwrap();
            }
        }
        write(folder.path(), "table", table);
        let dataset = open_manifest(folder.path(), "table").unwrap();
        (folder, dataset)
    }

    fn lax(split: Split) -> LoaderOptions {
        lax_with(split, |_| {})
    }

    fn lax_with(split: Split, change: impl FnOnce(&mut LoaderOptions)) -> LoaderOptions {
        let mut options = options(split, 2, 8);
        options.loading = Loading::Lax;
        change(&mut options);
        options
    }

    fn epoch(dataset: &Dataset, options: LoaderOptions, number: u64) -> Result<Vec<Loaded>> {
        loader(dataset.clone(), options).stream(number, 0..ITEMS, 4).collect()
    }

    #[test]
    fn any_positions_give_what_the_whole_epoch_has_there() {
        let (_folder, dataset) = clips(&[3, 4]);
        let whole = epoch(&dataset, lax(Split::Training), 1).unwrap();
        for workers in [0, 3] {
            let options = lax_with(Split::Training, |lax| lax.workers = workers);
            let positions = (0..ITEMS).filter(|position| position % 4 > 1);
            let some = loader(dataset.clone(), options).stream(1, positions, 2);
            let expected = [2, 3, 6, 7, 10, 11].map(|position| whole[position].clone());
            assert_eq!(some.collect::<Result<Vec<_>>>().unwrap(), expected);
        }
    }

    #[test]
    fn the_count_of_failures_gives_each_sample_without_its_file() {
        for split in [Split::Training, Split::Inference] {
            let (folder, dataset) = clips(&[0, 1, 2, 3, 4, 5, 6, 7]);
            let loaded = epoch(&dataset, lax(split), 2).unwrap();
            let most_failures = loaded.iter().map(|loaded| loaded.skipped.len()).max().unwrap();
            assert_eq!(most_failures > 1, split == Split::Training);
            drop(folder);
            let epoch = loader(dataset, lax(split)).epoch(2);
            for (position, Loaded { sample, skipped, .. }) in loaded.into_iter().enumerate() {
                let drawn =
                    epoch.draw(position, skipped.len()).unwrap().map(|it| (it.item, it.captions));
                assert_eq!(drawn, sample.map(|it| (it.item, it.captions)));
            }
            assert!(epoch.draw(ITEMS, 0).is_err());
        }
    }

    #[test]
    fn windows_hold_their_frames_in_order_up_to_a_limit() {
        let folder = tempdir().unwrap();
        let clip = |frames| {
            let arguments = format!("-f lavfi -i testsrc2=s=32x32 -frames:v {frames} -g 5");
            common::ffmpeg(folder.path(), &arguments, &format!("{frames}.mp4"))
        };
        let (short, long) = (clip(20), clip(1600));
        let windows = |file, stride| {
            let mut options = options(Split::Inference, 2, 8);
            options.window_stride = std::num::NonZeroUsize::new(stride);
            common::load_file(file, options)
        };
        let all = common::load_file(&short, options(Split::Inference, 20, 8)).unwrap();
        let all: Vec<_> = all.chunks(3 * 8 * 8).collect();
        assert_eq!(windows(&short, 2).unwrap(), [0, 10, 2, 12, 4, 14].map(|at| all[at]).concat());
        let refusal = windows(&long, 1).unwrap_err().to_string();
        assert!(refusal.contains("1066 frames, and the limit is 1024"), "{refusal}");
    }

    fn items(epoch: &[Loaded]) -> Vec<usize> {
        epoch.iter().flat_map(|loaded| &loaded.sample).map(|sample| sample.item).collect()
    }

    #[test]
    fn samples_depend_on_neither_workers_nor_the_start() {
        let (_folder, dataset) = clips(&[3, 4, 9]);
        let whole = epoch(&dataset, lax(Split::Training), 2).unwrap();
        for (workers, start, ahead) in [(0, 5, 0), (1, 0, 1), (3, 7, 2), (4, 1, 100), (2, 12, 0)] {
            let loader =
                loader(dataset.clone(), lax_with(Split::Training, |lax| lax.workers = workers));
            let rest: Result<Vec<_>> = loader.stream(2, start..ITEMS, ahead).collect();
            assert_eq!(rest.unwrap(), whole[start..]);
        }
    }

    #[test]
    fn each_seed_and_epoch_has_its_own_order_and_draws() {
        let (_folder, dataset) = clips(&[]);
        let training = |seed, number, shuffle| {
            let options =
                lax_with(Split::Training, |lax| (lax.seed, lax.shuffle) = (seed, shuffle));
            epoch(&dataset, options, number).unwrap()
        };
        let orders = [(0, 0), (0, 1), (1, 0)].map(|(seed, at)| items(&training(seed, at, true)));
        assert_eq!(BTreeSet::from(orders.clone()).len(), 3);
        for order in orders {
            assert_eq!(BTreeSet::from_iter(order), (0..ITEMS).collect());
        }

        let (first, second) = (training(0, 0, false), training(0, 1, false));
        assert_eq!(items(&first), Vec::from_iter(0..ITEMS));
        let mut captions = BTreeSet::new();
        for (first, second) in first.into_iter().zip(second) {
            let (first, second) = (first.sample.unwrap(), second.sample.unwrap());
            assert_ne!(first.frames, second.frames);
            captions.extend([first.captions, second.captions]);
        }
        assert_eq!(captions, [4, 5, 6].map(|word| vec![vec![2, word, 3]]).into());
    }

    #[test]
    fn the_frames_of_a_clip_share_one_crop_and_flip() {
        let (_folder, dataset) = clips(&[]);
        // A clip has eight frames, so each is taken twice.
        for loaded in epoch(&dataset, options(Split::Training, 16, 8), 0).unwrap() {
            for pair in common::bytes(&loaded.sample.unwrap().frames).chunks(2 * 192) {
                assert_eq!(pair[..192], pair[192..]);
            }
        }
    }

    #[test]
    fn inference_is_in_order_with_all_captions_and_lists_what_it_leaves_out() {
        let (folder, dataset) = clips(&[1]);
        let loaded = epoch(&dataset, lax(Split::Inference), 0).unwrap();
        assert_eq!(items(&loaded), [0, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]);
        assert_eq!(loaded[0].sample.as_ref().unwrap().captions, [[2, 4, 3], [2, 5, 3], [2, 6, 3]]);
        let skipped =
            vec![Skipped { path: folder.path().join("1"), reason: "no such file".into() }];
        assert_eq!((&loaded[1].sample, &loaded[1].skipped), (&None, &skipped));
        assert_eq!(Ok(loaded), epoch(&dataset, lax_with(Split::Inference, |lax| lax.seed = 5), 3));
    }

    #[test]
    fn lax_training_replaces_a_bad_pair_and_strict_names_it() {
        let (folder, dataset) = clips(&[5]);
        let bad = folder.path().join("5");
        let loaded = epoch(&dataset, lax(Split::Training), 0).unwrap();
        assert_eq!(items(&loaded).len(), ITEMS);
        assert!(!items(&loaded).contains(&5));
        let skipped = loaded.iter().flat_map(|loaded| &loaded.skipped).map(|skipped| &skipped.path);
        assert_eq!(BTreeSet::from_iter(skipped), [&bad].into());

        let message = epoch(&dataset, options(Split::Training, 2, 8), 0).unwrap_err().to_string();
        assert!(message.starts_with(&format!("{}: no such file", bad.display())), "{message}");
    }

    #[test]
    fn lax_training_gives_up_when_nothing_loads() {
        let (_folder, dataset) = clips(&Vec::from_iter(0..ITEMS));
        let message = epoch(&dataset, lax(Split::Training), 0).unwrap_err().to_string();
        assert!(message.starts_with("100 files in a row could not be loaded"), "{message}");
    }

    /// Returns the mean position of the bright pixels in a `[3, 32, 32]` frame.
    fn centre(frame: &[f32]) -> [f32; 2] {
        let is_bright = |at: &usize| (0..3).any(|channel| frame[channel * 1024 + at] > 100.0);
        let bright: Vec<_> = (0..1024).filter(is_bright).collect();
        let mean = |part: fn(&usize) -> usize| {
            bright.iter().map(part).sum::<usize>() as f32 / bright.len() as f32
        };
        [mean(|at| at % 32), mean(|at| at / 32)]
    }

    #[test]
    fn the_demo_clips_move_as_their_captions_say() {
        let folder = tempdir().unwrap();
        let wanted = shapes::Options::new(32, 2);
        shapes::write(folder.path(), &wanted).unwrap();
        let [training, test] =
            ["train.csv", "test.csv"].map(|name| open_manifest(folder.path(), name).unwrap());
        assert_eq!((training.len(), test.len()), (144, 72));
        let files = |set: &Dataset| -> BTreeSet<_> {
            set.items()
                .map(|item| fs::read(item.unwrap().location.unwrap().file).unwrap())
                .collect()
        };
        assert_eq!(files(&training).union(&files(&test)).count(), 144 + 72);

        let tokenizer = Tokenizer::open(&folder.path().join("text/tokenizer.json"), 16).unwrap();
        assert_eq!(tokenizer.encode("A red zebra"), Ok(vec![2, 4, 5, 1, 3]));
        let loader = Loader::new(test, tokenizer, options(Split::Inference, 8, 32));
        let mut captions = BTreeSet::new();
        for sample in loader.stream(0, 0..72, 1).map(|loaded| loaded.unwrap().sample.unwrap()) {
            let caption = &loader.dataset().item(sample.item).unwrap().captions[0];
            let centres: Vec<_> =
                common::values(&sample.frames).chunks(3 * 1024).map(centre).collect();
            let direction = match [0, 1].map(|axis| centres[7][axis] - centres[0][axis]) {
                [-16.0..-9.0, -1.5..1.5] => "left",
                [9.0..16.0, -1.5..1.5] => "right",
                [-1.5..1.5, -16.0..-9.0] => "up",
                [-1.5..1.5, 9.0..16.0] => "down",
                other => panic!("{caption}: moved by {other:?}"),
            };
            assert!(caption.ends_with(direction), "{caption}: moved {direction}");
            assert_ne!(centres[6], centres[7], "{caption}");
            captions.extend(sample.captions);
        }
        assert_eq!(captions.len(), 72);
    }
}

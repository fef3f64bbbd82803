//! `baton prepare` writes a config's datasets as shards that load quickly, and a config that trains on them.

use std::num::NonZeroU16;
use std::path::{Path, PathBuf, absolute};
use std::time::{Duration, Instant};

use anyhow::Result;
use baton_data::prepare::{Options, Preparation, Totals};
use baton_data::{Skipped, Source, Split, storage};
use baton_trainer::config::{literal_path, read_document, remove_key};
use baton_trainer::error::OrBadInput;
use baton_trainer::text::{count, counted, own_command, percent};
use baton_trainer::trained::list_skipped;
use baton_trainer::{Job, JobLoader, Outcome, Use, bad_input, files};
use bytesize::ByteSize;
use clap::{Args, FromArgMatches};
use serde_json::{Value, json};
use tracing::{info, warn};

use super::config::{FrozenInTimeConfig, LoaderConfig, SOURCE_KEYS};
use super::loading::checked_dataset;
use crate::model::{Action, OwnCommand};

/// This file says what the folder's shards are of, so that a second start can go on with them.
pub const RECORD: &str = "prepare.json";
const VERSION: u64 = 1;
const CONFIG: &str = "config.json";
/// A short video keeps this many frames for each that a sample has, so that draws still differ.
const FRAMES_TO_DRAW_FROM: usize = 4;
/// Without a terminal, this much time passes between two lines of progress.
const LINE_INTERVAL: Duration = Duration::from_secs(10);

pub const COMMAND: OwnCommand = OwnCommand {
    name: "prepare",
    place: 3,
    examples: "prepare mine.json --out shards\nprepare mine.json --fps 1 --out s3://my-bucket/shards",
    arguments: Arguments::augment_args,
    action: Action::WithChanges(|given, loader| run(&Arguments::from_arg_matches(given)?, loader)),
};

/// Write a config's videos and images once as shards that load quickly, with a config that trains on them
#[derive(Args)]
struct Arguments {
    /// A JSON config
    config: PathBuf,
    /// The folder of the shards and of config.json. The same command goes on after a stop
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Frames kept for each second of video. A short video keeps more
    #[arg(long, value_name = "N", default_value = "3", value_parser = parse_fps)]
    fps: f64,
    /// The most frames kept of a long video, evenly spaced
    #[arg(long, value_name = "N", default_value = "256")]
    max_frames: NonZeroU16,
    /// The short side of a frame in pixels [default: 256 for a model of 224]
    #[arg(long, value_name = "PIXELS")]
    size: Option<NonZeroU16>,
    /// JPEG's quantiser, as FFmpeg's -q:v: from 1 (finest and largest) to 31 [default: 4 for 256 pixels, finer for fewer]
    #[arg(long, value_name = "Q", value_parser = clap::value_parser!(u8).range(1..=31))]
    quantiser: Option<u8>,
    /// Files to convert at once [default: one for each core]
    #[arg(long, value_name = "N")]
    workers: Option<NonZeroU16>,
}

fn parse_fps(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|fps| (1e-3..=1e3).contains(fps))
        .ok_or("give a number from 0.001 to 1000")
}

impl Arguments {
    fn options(&self, loader: &LoaderConfig) -> Options {
        // Training crops a part of the frame, so that is kept larger than the model's input.
        let usual = match loader.transform.split {
            Split::Training => (8 * loader.transform.input_res).div_ceil(7),
            Split::Inference => loader.transform.center_crop,
        };
        let short_side = self.size.map_or(usual, |size| size.get().into());
        // In a small frame each of JPEG's blocks holds more of the picture, and bytes are cheap.
        let usual_quantiser = (short_side / 64).clamp(1, 4) as u8;
        Options {
            short_side,
            fps: self.fps,
            least_frames: FRAMES_TO_DRAW_FROM * loader.frames,
            most_frames: loader.frames.max(self.max_frames.get().into()),
            quantiser: self.quantiser.unwrap_or(usual_quantiser),
        }
    }
}

fn run(arguments: &Arguments, jobs: &JobLoader) -> Result<Outcome> {
    let job = &jobs.load(&arguments.config)?;
    let settings = FrozenInTimeConfig::of(job)?;
    baton_data::frames::check_media_support()?;
    job.check_paths(Use::ResumedRun)?;
    let out = &arguments.out;
    let folder =
        if storage::is_remote(out) { out.clone() } else { absolute(out).or_bad_input()? };
    let (mut sets, mut record) = (Vec::new(), json!({"version": VERSION}));
    for (name, loader) in settings.loaders().filter(|(_, it)| it.source != Source::Synthetic) {
        if loader.window_stride.is_some() {
            info!("The {name} set stays on its files, since its windows count their frames");
            continue;
        }
        let dataset = checked_dataset(job, loader)?;
        record[&name] = json!(arguments.options(loader));
        record[&name]["dataset"] = dataset.fingerprint().to_string().into();
        sets.push((name, loader, dataset));
    }
    if sets.is_empty() {
        return Err(bad_input!(
            "{} has only synthetic data, so there is nothing to prepare",
            job.file.display()
        ));
    }
    claim(out, &record)?;

    let mut document = with_own_inference_blocks(job, settings);
    document["name"] = format!("{}-prepared", job.name).into();
    let (mut json, mut lines, mut skipped) = (json!({}), Vec::new(), Vec::new());
    for (name, loader, dataset) in &sets {
        let preparation = Preparation {
            dataset,
            folder: folder.join(name),
            options: arguments.options(loader),
            loading: loader.loading,
            workers: arguments.workers.map_or_else(num_cpus::get, |workers| workers.get().into()),
        };
        let mut totals = write(job, name, &preparation)?;
        if let (0, [(path, reason), ..]) = (totals.items, &totals.skipped[..]) {
            return Err(bad_input!(
                "no file of `{}` can be read. The first is {path}: {reason}",
                loader.key
            ));
        }
        let pointer = if name.starts_with("inference") {
            inference_pointer(loader)
        } else {
            loader.pointer()
        };
        let block = document.pointer_mut(&pointer).expect("the loader was read from there");
        SOURCE_KEYS
            .into_iter()
            .chain(["subsample", "hold_out"])
            .for_each(|key| remove_key(block, key));
        block["dataset_name"] = "WebDataset".into();
        block["data_dir"] = literal_path(&preparation.folder)?.into();
        block["shards"] = preparation.pattern().into();
        block["video_params"]["num_frames"] = loader.frames.into();

        lines.push(describe(name, &totals, &preparation));
        let left_out = std::mem::take(&mut totals.skipped).into_iter();
        skipped.extend(left_out.map(|(path, reason)| Skipped { path: path.into(), reason }));
        let Totals { items, videos, seconds, frames, pixels, bytes, .. } = totals;
        json[name] = json!({
            "items": items,
            "videos": videos,
            "shards": preparation.shards(),
            "seconds": seconds,
            "source_frames": frames[0],
            "frames": frames[1],
            "share_of_pixels": pixels[1] as f64 / pixels[0] as f64,
            "source_bytes": bytes[0],
            "bytes": bytes[1],
        });
    }
    let config = out.join(CONFIG);
    match read_document(&config) {
        Ok(earlier) if earlier == document => {}
        _ if files::is_vacant(&config) => files::write(&config, format!("{document:#}\n"))?,
        _ => warn!("{} is left as it is. Remove it to have it written again", config.display()),
    }
    let config = config.to_string_lossy();
    lines.push(format!("To train on them:\n\n  {}", own_command(&["train", &config, "--resume"])));
    (json["config"], json["skipped"]) = (config.into(), list_skipped(&skipped));
    Ok(Outcome { json, text: lines.join("\n") })
}

/// Takes a folder that is new, or that the same preparation has begun.
fn claim(out: &Path, record: &Value) -> Result<()> {
    let (file, place) = (out.join(RECORD), out.display());
    if !files::exists(&file)? {
        if files::exists(out)? && !storage::files(out).or_bad_input()?.is_empty() {
            return Err(bad_input!(
                "{place} is not empty, and `prepare` did not write it. Give a new folder with --out"
            ));
        }
        return files::write(&file, format!("{record:#}\n")).or_bad_input();
    }
    let earlier = read_document(&file).or_bad_input()?;
    let sets = record.as_object().into_iter().flatten();
    let mut keys =
        sets.flat_map(|(set, own)| own.as_object().into_iter().flatten().map(move |it| (set, it)));
    let difference = match keys.find(|(set, (key, value))| earlier[set][key] != **value) {
        _ if earlier == *record => return Ok(()),
        _ if earlier["version"] != VERSION => "another version of Baton".to_owned(),
        Some((set, (key, value))) if key != "dataset" && !earlier[set].is_null() => {
            format!("a `{key}` of {}, and this would have {value}", earlier[set][key])
        }
        _ => "other data".to_owned(),
    };
    Err(bad_input!(
        "{place} was prepared with {difference}. Give a new folder with --out, or remove that one"
    ))
}

fn write(job: &Job, name: &str, preparation: &Preparation) -> Result<Totals> {
    let items = preparation.dataset.len();
    let bar = job.session.bar(&format!("preparing {name}"), 0, items as u64);
    let (last_line, earlier) = (std::cell::Cell::new(Instant::now()), std::cell::Cell::new(0));
    let totals = preparation.write(|done, were_done| {
        bar.inc(done as u64);
        if were_done {
            earlier.update(|earlier| earlier + done);
            bar.reset_eta();
        } else if bar.is_hidden() && last_line.get().elapsed() >= LINE_INTERVAL {
            let (done, left) = (count(bar.position()), indicatif::HumanDuration(bar.eta()));
            info!("Prepared {done} of the {name} set's {}, {left} left", counted(items, "item"));
            last_line.set(Instant::now());
        }
    })?;
    if earlier.get() > 0 {
        info!("An earlier start had prepared {} of the {name} set", counted(earlier.get(), "item"));
    }
    Ok(totals)
}

fn describe(name: &str, totals: &Totals, preparation: &Preparation) -> String {
    let Totals { items, videos, seconds, frames, pixels, bytes, .. } = *totals;
    let (items, shards) = (counted(items, "item"), counted(preparation.shards(), "shard"));
    let mut text =
        format!("The {name} set has {items} in {shards}, which take {}", ByteSize(bytes[1]));
    if bytes[0] > 0 {
        text += &format!(", where its files take {}", ByteSize(bytes[0]));
    }
    if videos > 0 {
        let [before, after] = frames.map(|frames| frames as f64 / seconds);
        text += &format!(
            ".\n  Its videos keep {after:.1} of {before:.1} frames a second, and no sound"
        );
    }
    let (share, side) =
        (percent(pixels[1] as f64 / pixels[0] as f64), preparation.options.short_side);
    text + &format!(
        ".\n  Frames keep {share} of their pixels, as JPEG with a short side of up to {side}."
    )
}

/// Returns the job's config, in which a loader that also validates has an `inference` block beside it.
fn with_own_inference_blocks(job: &Job, settings: &FrozenInTimeConfig) -> Value {
    let mut document = job.document.clone();
    for loader in settings.inference.iter().filter(|it| it.pointer() != inference_pointer(it)) {
        let pointer = loader.pointer();
        let (entry, name) = pointer.rsplit_once('/').expect("a pointer starts with a slash");
        let entry = document.pointer_mut(entry).expect("the loader was read from there");
        let mut block = entry[name].clone();
        if let Some(pairs) = block.get("val_batch_size").cloned() {
            block["batch_size"] = pairs;
        }
        for key in
            ["val_batch_size", "micro_batch_size", "weight", "shuffle", "split", "tsfm_split"]
        {
            remove_key(&mut block, key);
        }
        for key in ["val_batch_size", "sliding_window_stride"] {
            remove_key(&mut entry[name], key);
        }
        entry["inference"] = block;
    }
    document
}

fn inference_pointer(loader: &LoaderConfig) -> String {
    let pointer = loader.pointer();
    format!("{}/inference", pointer.rsplit_once('/').unwrap_or_default().0)
}

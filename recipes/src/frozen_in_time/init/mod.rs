//! `baton init` writes a config for the user's own clips, fitted to this machine.

mod forms;
mod sets;
mod start;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use baton_data::{Columns, Dataset, Loading, storage};
use baton_trainer::config::{Override, StorageConfig, as_count, remove_key};
use baton_trainer::error::NoRoom;
use baton_trainer::setup::{Purpose, Setup, cores, devices_for_a_run};
use baton_trainer::text::{count, counted, own_command, time_span};
use baton_trainer::{Job, JobLoader, Outcome, TaskSpec, bad_input, files, run_folder};
use clap::{Args, FromArgMatches};
use serde_json::{Value, json};
use sets::Sets;
use tracing::info;

use super::config::FrozenInTimeConfig;
use crate::frozen_in_time::architecture::Architecture;
use crate::frozen_in_time::loading::Batches;
use crate::model::{Action, OwnCommand};

/// An update has about this many pairs, all of which are negatives to each other.
const BATCH: usize = 64;
/// A micro-batch starts with this many rows, which are halved until the run fits. A CPU gains
/// nothing from more.
const MOST_ROWS_ON_CPU: usize = 4;
const MOST_ROWS_ON_GPU: usize = 32;
/// A small set gets more epochs, up to the limit, to come near this many updates.
const WANTED_UPDATES: usize = 300;
const EPOCHS: [usize; 2] = [3, 20];
const CLIPS_TIMED: usize = 8;

pub const COMMAND: OwnCommand = OwnCommand {
    name: "init",
    place: 2,
    examples: "init my-clips --out mine.json\ninit my-clips/captions.csv --from exps/mine --out more.json\ninit 'shards/{00000..00099}.tar' --caption-column title --out web.json",
    arguments: Arguments::augment_args,
    action: Action::OnDevices(|given, loader| run(&Arguments::from_arg_matches(given)?, loader)),
};

/// Write a config for your own clips and captions, fitted to this machine
#[derive(Args)]
struct Arguments {
    /// A table, COCO's caption JSON, or a folder: of clips with a table, of clips with a .txt or .json beside
    /// each, of classes, or of WebDataset shards
    data: PathBuf,
    /// Fine-tune this run, checkpoint, weights file, model's folder or name on the hub [default:
    /// google/siglip-base-patch16-224]
    #[arg(long, value_name = "CHECKPOINT")]
    from: Option<PathBuf>,
    /// Start as FrozenInTime was published, from DistilBERT and a ViT. That needs millions of clips
    #[arg(long, conflicts_with = "from")]
    published: bool,
    /// The config of --from [default: that of its run or folder, else the published one]
    #[arg(long, value_name = "FILE", requires = "from")]
    config: Option<PathBuf>,
    /// The config to write. The two tables of the split go beside it
    #[arg(long, value_name = "FILE", default_value = "baton.json")]
    out: PathBuf,
    /// The column of the files, or in shards their ending [default: path, file_name, video and the like]
    #[arg(long, value_name = "NAME")]
    path_column: Option<String>,
    /// The column or JSON key of the captions [default: caption, text, title and the like]
    #[arg(long, value_name = "NAME")]
    caption_column: Option<String>,
    /// The columns of the times at which each row's segment starts and ends [default: start end]
    #[arg(long, value_names = ["START", "END"], num_args = 2)]
    time_columns: Vec<String>,
    /// Use each video whole, even if the table has start and end
    #[arg(long, conflicts_with = "time_columns")]
    no_segments: bool,
}

impl Arguments {
    fn columns(&self) -> Columns {
        let mut columns = Columns::default();
        (columns.path, columns.caption) = (self.path_column.clone(), self.caption_column.clone());
        [columns.start, columns.end] = [0, 1].map(|at| self.time_columns.get(at).cloned());
        columns.segments =
            (self.no_segments || columns.start.is_some()).then_some(!self.no_segments);
        columns
    }
}

fn run(arguments: &Arguments, loader: &JobLoader) -> Result<Outcome> {
    let Arguments { data, out, .. } = arguments;
    files::refuse_remote(out, "the config of `init`")?;
    if out.is_dir() {
        return Err(bad_input!("--out names the config's file, and {} is a folder", out.display()));
    }
    if storage::is_remote(data) {
        StorageConfig::apply_early(&Value::Null, data, &loader.overrides)?;
    }
    let sets = Sets::find(data, out, &arguments.columns())?;
    if let Some(taken) = sets.new_files().chain([&**out]).find(|file| !files::is_vacant(file)) {
        return Err(bad_input!("{} exists. Give another --out", taken.display()));
    }
    let (mut document, training_key) = start::document(arguments, loader, &sets)?;
    for (key, part) in [training_key, "inference"].into_iter().zip(&sets.parts) {
        let loader = &mut document["data_loader"][key];
        if !part.keys.contains_key("manifest") {
            remove_key(loader, "manifest");
        }
        part.keys.iter().for_each(|(key, value)| loader[key] = value.clone());
        loader["num_workers"] = cores().into();
    }
    document["name"] = out.file_stem().unwrap_or_default().to_string_lossy().into();

    let on_gpus = devices_for_a_run(&loader.session)?[0].is_cuda();
    let [training_items, held_out_items] = sets.parts.each_ref().map(|part| part.len);
    let mut rows = if on_gpus { MOST_ROWS_ON_GPU } else { MOST_ROWS_ON_CPU };
    let (job, estimate) = loop {
        size(&mut document, training_key, rows, training_items, &loader.overrides);
        let job = loader.load_document(document.clone(), out)?;
        if run_folder::newest(&job.run_dir)?.is_some() {
            let run = job.run_dir.display();
            return Err(bad_input!(
                "this config would go on with the run in {run}. Give --out another name"
            ));
        }
        match estimate(&job, &sets, on_gpus) {
            Err(error) if rows > 1 && error.is::<NoRoom>() => rows /= 2,
            estimate => break (job, estimate?),
        }
        info!("That does not fit, so micro-batches of {rows} are tried");
    };
    sets.write()?;
    files::write(out, format!("{:#}\n", job.document))?;

    let (file, run) = (out.to_string_lossy(), job.run_dir.to_string_lossy());
    let index = out.with_extension("index");
    let index = index.to_string_lossy();
    // Clips from all over the machine have no folder that anyone would want indexed.
    let folder = sets.clips_folder.as_ref().filter(|folder| folder.parent().is_some());
    let folder = folder.map_or("FOLDER".into(), |folder| folder.to_string_lossy());
    let steps = [
        own_command(&["train", &file, "--resume"]),
        own_command(&["report", &run]),
        own_command(&["index", &folder, "--checkpoint", &run, "--out", &index]),
        own_command(&["search", &index, "what a clip shows"]),
    ];
    let Estimate { updates, seconds, machine, speeds: [loading, computing] } = estimate;
    let advice = match loading < computing {
        true => {
            let prepare = own_command(&[
                "prepare",
                &file,
                "--out",
                &out.with_extension("shards").to_string_lossy(),
            ]);
            format!(
                ", and the model could take {computing:.1}. For shards that load faster, run\n  {prepare}"
            )
        }
        false => ".".to_owned(),
    };
    let text = format!(
        "Wrote {file}: {} to train on, and {} held out.\nThe model has {machine}.\n\
         The loader gives about {loading:.1} clips a second{advice}\n\
         Its {} should take {}, or less if the held-out score falls. Next:\n\n  {}",
        counted(training_items, "clip"),
        count(held_out_items),
        counted(updates, "update"),
        if seconds < 60.0 {
            "under a minute".to_owned()
        } else {
            format!("about {}", time_span(seconds))
        },
        steps.join("\n  ")
    );
    let json = json!({
        "out": file,
        "run_dir": run,
        "training_items": training_items,
        "held_out_items": held_out_items,
        "updates": updates,
        "expected_seconds": seconds,
        "loader_samples_per_second": loading,
    });
    Ok(Outcome { json, text })
}

/// Sets the batch, the run's length and its learning-rate schedule, around what `--set` fixes.
fn size(
    document: &mut Value,
    training_key: &str,
    rows: usize,
    items: usize,
    overrides: &[Override],
) {
    let mut fixed = json!({});
    // An override that does not apply is reported with the whole config.
    overrides.iter().for_each(|change| _ = change.apply(&mut fixed));
    let given = |value: &Value| as_count(value).filter(|&count| count > 0);
    let rows = given(&fixed["data_loader"][training_key]["batch_size"]).unwrap_or(rows).min(items);
    let micro_batches = micro_batches(rows, items);
    let per_epoch = items.div_ceil(rows * micro_batches);
    let epochs = given(&fixed["trainer"]["epochs"])
        .unwrap_or(WANTED_UPDATES.div_ceil(per_epoch).clamp(EPOCHS[0], EPOCHS[1]));
    for key in [training_key, "inference"] {
        document["data_loader"][key]["batch_size"] = rows.into();
    }
    document["pipeline"]["training"]["gradientAccumulation"] = micro_batches.into();
    let trainer = &mut document["trainer"];
    (trainer["epochs"], trainer["save_period"]) = (epochs.into(), epochs.into());
    trainer["early_stop"] = (epochs / 3).max(2).into();
    document["lr_scheduler"] = json!({
        "type": "get_cosine_schedule_with_warmup",
        "args": {"num_warmup_steps": epochs.saturating_mul(per_epoch) / 25},
    });
}

/// Picks a number of micro-batches that keeps an epoch's last update half full, since a few pairs
/// have too few negatives. It prefers the most that stay within [`BATCH`].
fn micro_batches(rows: usize, items: usize) -> usize {
    let (most, whole_set) = (BATCH.div_ceil(rows), items.div_ceil(rows));
    let ends_well = |count: &usize| 2 * ((items - 1) % (rows * count) + 1) >= rows * count;
    let near = (most.div_ceil(2)..=most).rev().chain(most + 1..=2 * most);
    near.map(|count| count.min(whole_set)).find(ends_well).unwrap_or(most)
}

struct Estimate {
    updates: usize,
    seconds: f64,
    machine: String,
    /// These are the samples a second that the loader can give, and that the model can train on.
    speeds: [f64; 2],
}

/// Estimates the run from the planner's times and a few decoded clips. It fails as `train` would if
/// the run does not fit.
fn estimate(job: &Job, sets: &Sets, on_gpus: bool) -> Result<Estimate> {
    let (settings, architecture) = (FrozenInTimeConfig::of(job)?, Architecture::open(job)?);
    let decoding = seconds_to_decode(job, sets)? / cores() as f64;
    let (tokenizer, [training, held_out]) = (architecture.tokenizer()?, &sets.parts);
    let captions =
        training.sample.iter().map(|item| Ok(tokenizer.encode(&item.captions[0])?.len()));
    let lengths = captions.collect::<Result<Vec<_>>>()?;
    let usual = lengths.iter().sum::<usize>().div_ceil(lengths.len()).max(1);
    let scoring =
        architecture.inference(&Some(usual..=usual), held_out.len, held_out.most_captions)?;
    let model = architecture.model()?;
    let phase = architecture.phase(&model, &Some(usual..=usual), training.len)?;
    let mut spec = TaskSpec::new(model, vec![phase]);
    spec.inference.push(scoring);
    let mut setup = Setup::of_spec(job, spec, Purpose::Run)?;
    let plans = setup.checked_plans()?;
    let computing = [0, 1].map(|at| plans[at].seconds() / setup.workloads[at].samples() as f64);
    let [per_training, per_validation] = computing.map(|computing| {
        // CPU devices share their cores with the loader.
        if on_gpus { computing.max(decoding) } else { computing + decoding }
    });
    let (epochs, per_epoch) =
        (settings.epochs as usize, training.len.min(settings.max_samples_per_epoch));
    let seconds = per_training * (epochs * per_epoch) as f64
        + per_validation * ((epochs + 1) * held_out.len) as f64;
    let updates = epochs * per_epoch.div_ceil(setup.workloads[0].samples());
    Ok(Estimate {
        updates,
        seconds,
        machine: setup.describe(),
        speeds: [1.0 / decoding, 1.0 / computing[0]],
    })
}

/// Measures the time to decode one clip on one core. It fails if none of the clips tried can be read.
fn seconds_to_decode(job: &Job, sets: &Sets) -> Result<f64> {
    let items = &sets.parts[0].sample;
    let tried = items.iter().step_by(items.len().div_ceil(CLIPS_TIMED));
    let tried = tried.filter_map(|item| item.location.clone());
    let Some(dataset) = Dataset::of_paths(tried.collect()) else { return Ok(0.0) };
    let mut loader = FrozenInTimeConfig::of(job)?.training[0].clone();
    (loader.loading, loader.sampling, loader.workers) =
        (Loading::Lax, baton_data::Split::Inference, 0);
    let (set, start) = (Batches::new(job, &loader, dataset, None), Instant::now());
    let (mut feed, mut skipped) = (set.feed(0, 0..set.len(), 1, &[true])?, Vec::new());
    while let Some(fed) = feed.next()? {
        skipped.extend(fed.skipped);
    }
    if skipped.len() == set.len() {
        let (tried, path, reason) =
            (counted(set.len(), "clip"), skipped[0].path.display(), &skipped[0].reason);
        let has_segments =
            items.iter().any(|it| it.location.as_ref().is_some_and(|it| it.segment.is_some()));
        let fix =
            if has_segments { ". If the clips are cut already, give --no-segments" } else { "" };
        return Err(bad_input!(
            "none of the {tried} that were tried can be read. The first is {path}: {reason}{fix}"
        ));
    }
    Ok(start.elapsed().as_secs_f64() / (set.len() - skipped.len()) as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_does_not_end_with_a_few_pairs() {
        let cases = [(4, 27), (4, 961), (32, 65), (4, 6400)];
        assert_eq!(cases.map(|(rows, items)| micro_batches(rows, items)), [7, 11, 3, 16]);
        for items in 4..1000 {
            let batch = 4 * micro_batches(4, items);
            assert!(2 * ((items - 1) % batch + 1) >= batch, "{items}");
        }
    }
}

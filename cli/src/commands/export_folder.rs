//! `baton export --folder` writes a run's model with all that it needs, in Hugging Face's layout.

use std::cell::RefCell;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use baton_data::{WEIGHTS_FILES, storage};
use baton_recipes::{Model, model_of};
use baton_trainer::config::{Notes, Override};
use baton_trainer::error::OrBadInput;
use baton_trainer::model_folder::{DESCRIPTION, Description};
use baton_trainer::run_folder::{self, Pick, TEXT_MODEL};
use baton_trainer::trained::{forget_placement, own_config};
use baton_trainer::{JobLoader, Outcome, bad_input, files};
use serde_json::{Value, json};

use super::export;

const CARD: &str = "README.md";
const PREPROCESSOR: &str = "preprocessor_config.json";
/// These keys say where a run was kept.
const PLACES: [&str; 4] = ["trainer.save_dir", "pipeline.executable_cache_dir", "s3", "gcp"];

pub fn run(loader: &JobLoader, source: &Path, best: bool, folder: &Path) -> Result<Outcome> {
    check_place(folder)?;
    let weights =
        run_folder::weights(source, if best { Pick::Best } else { Pick::BestElseNewest })?;
    let names = export::names(&weights).or_bad_input()?;
    let found = run_folder::of_weights(weights.path())?.zip(own_config(loader, &weights)?);
    let Some((run, (config, document, _))) = found else {
        let why = "only a run has the config and the tokenizer that --folder needs";
        return Err(bad_input!("{} is in no run's folder, and {why}", source.display()));
    };
    let unknown = || bad_input!("{} describes none of this command's models", config.display());
    let model = model_of(&document).ok_or_else(unknown)?;
    let kept = kept_files(&run)?;

    // Until the weights are there, the folder is no model, so a kill leaves no mixture of two.
    let out = folder.join(WEIGHTS_FILES[0]);
    let earlier =
        Description::of(folder).ok().flatten().into_iter().flat_map(|earlier| earlier.files());
    for file in earlier.map(|name| folder.join(name)).chain([out.clone()]).filter(|it| it.is_file())
    {
        fs::remove_file(&file).with_context(|| files::cannot_write(&file)).or_bad_input()?;
    }
    let describe = |config| {
        let description =
            Description::new(kept.iter().map(|(name, _)| name.clone()).collect(), config);
        files::write(&folder.join(DESCRIPTION), format!("{:#}\n", json!(description)))
            .or_bad_input()
    };
    describe(Value::Null)?;
    kept.iter().try_for_each(|(name, contents)| files::write(&folder.join(name), contents))?;
    describe(shareable(model, document, folder)?)?;
    if files::is_vacant(&folder.join(CARD)) {
        files::write(&folder.join(CARD), card(model, &kept))?;
    }
    export::write(&out, |draft| weights.copy_for_the_hub(draft, &names))?;
    let (source, folder, tensors) = (weights.path().display(), folder.display(), names.len());
    Ok(Outcome {
        json: json!({"checkpoint": source.to_string(), "out": folder.to_string(), "tensors": tensors}),
        text: format!("Wrote the {tensors} tensors of {source} to {folder}, with their config"),
    })
}

/// Takes a folder that is new, an earlier export, or a fresh clone of a repository on the hub.
fn check_place(folder: &Path) -> Result<()> {
    files::refuse_remote(folder, "the folder of an export")?;
    run_folder::refuse_its_files(&folder.join(DESCRIPTION), "--folder")?;
    let is_of_a_clone = |entry: fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        name.starts_with('.') || [CARD, "LICENSE"].contains(&&*name)
    };
    let is_free = fs::read_dir(folder).is_ok_and(|entries| entries.flatten().all(is_of_a_clone));
    if !folder.exists() || is_free || folder.join(DESCRIPTION).is_file() {
        return Ok(());
    }
    Err(bad_input!(
        "{} exists, and is no earlier export. Give a new folder with --folder",
        folder.display()
    ))
}

/// Reads the files that the run keeps, each with its name in the export. Those of a whole Hugging Face
/// model go to the top, where `transformers` looks for them.
fn kept_files(run: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    let folder = run_folder::with_text(run)?.join(TEXT_MODEL);
    let base =
        if folder.join(PREPROCESSOR).is_file() { &folder } else { folder.parent().unwrap_or(run) };
    let mut found = if folder.is_dir() { storage::files(&folder)? } else { Vec::new() };
    found.sort();
    let read = |file: &Path| {
        let contents = fs::read(file).with_context(|| file.display().to_string())?;
        Ok((file.strip_prefix(base)?.to_string_lossy().into_owned(), contents))
    };
    found.iter().map(|file| read(file)).collect()
}

/// Returns a config that names no file of this machine's, and none of its devices.
fn shareable(model: &Model, mut document: Value, folder: &Path) -> Result<Value> {
    (model.adapt_for_export)(&mut document);
    forget_placement(&mut document)?;
    let mut changes = Vec::from(PLACES.map(|key| (key.to_owned(), Value::Null)));
    // A variable that is not set here is a fault, but names no file.
    if let Ok(parts) = model.recipe.parse(&document, &RefCell::new(Notes::default())) {
        let paths = parts.parsed.training_paths.into_iter().chain(parts.parsed.shared_paths);
        changes.extend(paths.map(|(key, _)| (key, "<your data>".into())));
        changes.extend(parts.parsed.first_checkpoint.map(|(key, _)| (key, Value::Null)));
    }
    let folder = std::path::absolute(folder)?;
    for (key, path) in (model.recipe.kept_files)(&document, &folder) {
        let within = Path::new(".").join(path.strip_prefix(&folder)?);
        changes.push((key, within.to_string_lossy().into()));
    }
    changes
        .into_iter()
        .try_for_each(|(key, value)| Override::new(&key, value).apply(&mut document))?;
    Ok(document)
}

fn card(model: &Model, kept: &[(String, Vec<u8>)]) -> String {
    let mut card = format!(
        "---\nlibrary_name: baton\n---\n\n# A {} model\n\nBaton trained it. Its commands take this folder, \
         or its name on the hub, as `--checkpoint`.\n`{DESCRIPTION}` has the config that it was trained with.\n",
        model.recipe.name
    );
    if kept.iter().any(|(name, _)| name == PREPROCESSOR) {
        card += "\n`transformers` loads it too. If Baton has added layers, that reports their weights as \
                 unused, and gives other embeddings.\n";
    }
    card
}

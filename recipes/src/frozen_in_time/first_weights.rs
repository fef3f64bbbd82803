//! Reads the weights that a new run starts from, where they are not random.

use anyhow::Result;
use baton_data::model_file;
use baton_runtime::{Model, TensorFile};
use baton_stages::frozen_in_time::weights;
use baton_stages::weights::Weights;
use baton_trainer::run_folder::Pick;
use baton_trainer::{Job, run_folder};
use tracing::info;

use super::config::{FrozenInTimeConfig, LOAD_CHECKPOINT};

type Reader = fn(&Model, &TensorFile) -> baton_runtime::Result<Weights>;

/// Reads the first weights. A checkpoint replaces all of them, so with one no pretrained tower is
/// fetched.
pub fn read(job: &Job, model: &Model) -> Result<Weights> {
    let settings = FrozenInTimeConfig::of(job)?;
    if let Some(path) = &settings.load_checkpoint {
        let read = || -> Result<_> {
            let file = run_folder::weights(path, Pick::BestElseNewest)?;
            info!("Loading {}", file.path().display());
            Ok(weights::checkpoint(model, &file, settings.inflation)?)
        };
        return read().map_err(|error| job.fault(LOAD_CHECKPOINT, error));
    }
    let text_model = settings.text.pretrained.then_some(&settings.text.model);
    let towers: [(_, _, Reader); 2] = [
        ("text_params", text_model, weights::distilbert),
        ("video_params", settings.vit.as_ref(), weights::vit),
    ];
    let mut weights = Weights::new();
    for (block, source, reader) in towers {
        let Some(source) = source else { continue };
        info!("Loading the pretrained {source}");
        let read = || -> Result<_> {
            Ok(reader(model, &TensorFile::open(&model_file(source, "model.safetensors")?)?)?)
        };
        let key = format!("arch.args.{block}.pretrained");
        let fault = |error| {
            job.fault(&key, format!("{error}\nSet it to false to start from random weights"))
        };
        weights.append(&mut read().map_err(fault)?);
    }
    Ok(weights)
}

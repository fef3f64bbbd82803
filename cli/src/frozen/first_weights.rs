//! The weights that a new run starts from, where they are not random.

use anyhow::Result;
use baton_data::model_file;
use baton_runtime::{Model, TensorFile};
use baton_stages::frozen::weights;
use baton_stages::weights::Weights;
use tracing::info;

use crate::config::Config;
use crate::config::frozen::LOAD_CHECKPOINT;
use crate::run_folder::{self, Pick};

type Reader = fn(&Model, &TensorFile) -> baton_runtime::Result<Weights>;

/// A checkpoint replaces every weight, so with one no pretrained tower is fetched.
pub fn read(config: &Config, model: &Model) -> Result<Weights> {
    let frozen = config.frozen()?;
    if let Some(path) = &frozen.load_checkpoint {
        let read = || -> Result<_> {
            let file = run_folder::weights(path, Pick::BestElseNewest)?;
            info!("Loading {}", file.path().display());
            Ok(weights::checkpoint(model, &file, frozen.inflation)?)
        };
        return read().map_err(|error| config.fault(LOAD_CHECKPOINT, error));
    }
    let towers: [(_, _, Reader); 2] = [
        ("text_params", frozen.text.pretrained.then_some(&frozen.text.model), weights::distilbert),
        ("video_params", frozen.vit.as_ref(), weights::vit),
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
            config.fault(&key, format!("{error}\nSet it to false to start from random weights"))
        };
        weights.append(&mut read().map_err(fault)?);
    }
    Ok(weights)
}

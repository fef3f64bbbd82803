//! Finds the weights that a new run starts from, where they are not random.

use anyhow::Result;
use baton_data::model_weights;
use baton_runtime::{Model, TensorFile};
use baton_stages::frozen_in_time::{Tower, weights};
use baton_stages::weights::Unread;
use baton_trainer::run_folder::Pick;
use baton_trainer::{Job, run_folder};
use tracing::info;

use super::config::{FrozenInTimeConfig, IMAGE_TEXT_MODEL, LOAD_CHECKPOINT};

type Finder = fn(&Model, &TensorFile) -> baton_runtime::Result<Unread>;

/// Finds the first weights. A checkpoint replaces all of them, so with one no pretrained tower is
/// fetched.
pub fn find(job: &Job, model: &Model) -> Result<Unread> {
    let settings = FrozenInTimeConfig::of(job)?;
    if let Some(path) = &settings.load_checkpoint {
        let find = || -> Result<_> {
            let file = run_folder::weights(path, Pick::BestElseNewest)?;
            info!("Loading {}", file.path().display());
            Ok(weights::find_checkpoint(model, &file, settings.inflation)?)
        };
        return find().map_err(|error| job.fault(LOAD_CHECKPOINT, error));
    }
    if settings.is_image_text {
        return of_both_towers(settings, model).map_err(|error| job.fault(IMAGE_TEXT_MODEL, error));
    }
    let text_model = settings.text.pretrained.then_some(&settings.text.model);
    let towers: [(_, _, Finder); 2] = [
        ("text_params", text_model, weights::find_distilbert),
        ("video_params", settings.vit.as_ref(), weights::find_vit),
    ];
    let mut weights = Unread::default();
    for (block, source, finder) in towers {
        let Some(source) = source else { continue };
        info!("Loading the pretrained {source}");
        let find =
            || -> Result<_> { Ok(finder(model, &TensorFile::open(&model_weights(source)?)?)?) };
        let key = format!("arch.args.{block}.pretrained");
        let fault = |error| {
            job.fault(&key, format!("{error}\nSet it to false to start from random weights"))
        };
        weights.extend(find().map_err(fault)?);
    }
    Ok(weights)
}

/// The model's temperature comes with its towers only if both are pretrained, and the config names none.
fn of_both_towers(settings: &FrozenInTimeConfig, model: &Model) -> Result<Unread> {
    let (source, text, video) =
        (&settings.text.model, settings.text.pretrained, settings.vit.is_some());
    if !text && !video {
        return Ok(Unread::default());
    }
    info!("Loading the pretrained {source}");
    let file = TensorFile::open(&model_weights(source)?)?;
    let mut found = weights::find_checkpoint(model, &file, settings.inflation)?;
    found.retain(|name| match weights::tower_of(name) {
        Some(Tower::Text) => text,
        Some(Tower::Video) => video,
        None => text && video && !(name == "logit_scale" && settings.named_loss.1.is_some()),
    });
    Ok(found)
}

//! Scores retrieval on each inference set.

use anyhow::Result;
use baton_data::{Fingerprint, Skipped};
use baton_runtime::Pipeline;
use baton_stages::retrieval;
use baton_trainer::{Job, Validation, bad_input};
use serde_json::{Value, json};
use tch::Tensor;

use super::config::{Dialect, FrozenInTimeConfig, METRIC_GROUPS, VALIDATION_LOSS, numbered};
use super::embedding::{self, Embedded};
use super::loading::Batches;
use super::matches;

/// Takes the sets of all inference loaders, or none. Up to `most_captions` of each item's are scored.
pub fn run(
    job: &Job,
    pipeline: &mut Pipeline,
    sets: &[Batches],
    most_captions: usize,
) -> Result<Option<Validation>> {
    let config = FrozenInTimeConfig::of(job)?;
    let mut validation = Validation::new(json!({}), 0);
    for (number, set) in sets.iter().enumerate() {
        let (mut texts, mut videos, mut items) = (Vec::new(), Vec::new(), Vec::new());
        let (mut caption_counts, mut first_captions) = (Vec::new(), Vec::new());
        let (has_matches, mut captions) = (config.model.same_captions_match, Vec::new());
        validation.skipped.extend(embed(job, pipeline, set, most_captions, |item| {
            items.push(item.item);
            first_captions.push((texts.len() / item.video.len()) as i64);
            caption_counts.push(item.texts.len() / item.video.len());
            texts.extend_from_slice(&item.texts);
            videos.extend_from_slice(&item.video);
            captions.extend(item.captions.iter().filter(|_| has_matches).cloned());
            Ok(())
        })?);
        validation.items += items.len();
        let width = config.model.projection_dim;
        let [text, video] = [texts, videos].map(|rows| Tensor::from_slice(&rows).view([-1, width]));
        let scores = match has_matches {
            true => retrieval::score_with_matches(
                &text,
                &video,
                &caption_counts,
                &captions,
                config.ties,
            )?,
            false => retrieval::score(&text, &video, &caption_counts, config.ties)?,
        };
        let directions = [scores.text_to_video, scores.video_to_text];
        for (group, figures) in METRIC_GROUPS.into_iter().zip(directions) {
            if config.metrics.contains(&group) {
                let figures = match config.dialect {
                    Dialect::Graphcore => figures,
                    Dialect::Original => figures.with_plain_mean(),
                };
                validation.metrics[numbered(group, number)] = Value::from_iter(figures.iter());
            }
        }
        let text = text.f_index_select(0, &Tensor::from_slice(&first_captions))?;
        if let (Some(&pairs), [group, name]) =
            (config.validation_loss_pairs.get(number), VALIDATION_LOSS)
        {
            let loss = retrieval::validation_loss(&text, &video, pairs, config.model.temperature)?;
            validation.metrics[numbered(group, number)][name] = loss.into();
        }
        if number == 0 {
            let queries = matches::of_some_captions(set.dataset(), &items, &text, &video)?;
            validation.details = (!queries.is_empty()).then(|| json!({"queries": queries}));
        }
    }
    Ok((!sets.is_empty()).then_some(validation))
}

/// Works as [`embedding::embed`] does, but fails if no file can be read.
pub fn embed(
    job: &Job,
    pipeline: &mut Pipeline,
    set: &Batches,
    most_captions: usize,
    take: impl FnMut(&Embedded) -> Result<()>,
) -> Result<Vec<Skipped>> {
    let skipped = embedding::embed(job, pipeline, set, most_captions, take)?;
    if skipped.len() == set.len() {
        let (key, path, reason) = (&set.key, skipped[0].path.display(), &skipped[0].reason);
        return Err(bad_input!("no video of `{key}` can be read. The first is {path}: {reason}"));
    }
    Ok(skipped)
}

/// Hashes the sets and how they are scored.
pub fn fingerprint(job: &Job, sets: &[Batches]) -> Result<Option<String>> {
    let settings = FrozenInTimeConfig::of(job)?;
    let monitor = job.trainer().monitor.as_ref();
    let is_by_loss = monitor.is_some_and(|monitor| monitor.group.starts_with(VALIDATION_LOSS[0]));
    let each = sets.iter().zip(&settings.inference).enumerate().map(|(number, (set, loader))| {
        let loss = (settings.validation_loss_pairs.get(number), settings.model.temperature);
        let scoring = json!([
            [loader.frames, loader.transform.center_crop],
            loader.window_stride,
            [loader.transform.norm_mean, loader.transform.norm_std],
            settings.ties == retrieval::Ties::Published,
            is_by_loss.then_some(loss),
        ]);
        let matches = settings.model.same_captions_match.then_some("same captions match");
        matches
            .into_iter()
            .fold(set.dataset().fingerprint().with(scoring.to_string()), Fingerprint::with)
    });
    let all = each.reduce(|all: Fingerprint, next| all.with(next.to_string()));
    Ok(all.map(|all| all.to_string()))
}

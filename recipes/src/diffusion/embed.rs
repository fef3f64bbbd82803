//! Implements `baton embed` for the auto-encoder, which writes one latent file for each captioned video.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result};
use baton_data::{Skipped, storage};
use baton_runtime::Pipeline;
use baton_stages::diffusion::auto_encoder::{self, ENCODE, LATENT, image_batch};
use baton_trainer::files::cannot_write;
use baton_trainer::text::{counted, printable};
use baton_trainer::trained::{Trained, list_skipped};
use baton_trainer::{Outcome, Workload, bad_input};
use serde_json::{Value, json};
use tch::Tensor;
use tracing::{info, warn};

use super::config::{AUTO_ENCODER, DiffusionConfig, Source};
use super::network::{Network, frame_size, random_tensor, values};
use super::{NAME, refuse_unless_new, unwritten};
use crate::diffusion::data;
use crate::diffusion::data::{Clip, Latents, Videos};
use crate::model::EmbedRequest;

/// A latent file's name has up to this many letters of its video's name.
const NAME_LETTERS: usize = 48;

pub fn run(trained: &Trained, request: &EmbedRequest) -> Result<Outcome> {
    let &EmbedRequest { videos, all_captions, out } = request;
    if all_captions {
        return Err(bad_input!(
            "--all-captions is for a retrieval model. Latents have their captions already"
        ));
    }
    let (job, ranks) = (&trained.job, &trained.job.session.ranks);
    let diffusion = job.model::<DiffusionConfig>(NAME)?;
    let Network::AutoEncoder(sizes) = diffusion.network else {
        let file = job.file.display();
        return Err(bad_input!(
            "{file} chooses the transformer. Give the run or the config of `{AUTO_ENCODER}`"
        ));
    };
    let source = videos.map(Path::to_string_lossy);
    let videos = match (videos, &diffusion.loader.source) {
        (Some(path), _) => Videos::open(path)?,
        (None, Source::Generated(count)) => Videos::generated(*count),
        (None, Source::Folder(_)) => {
            return Err(bad_input!("give the captioned videos with --videos"));
        }
    };
    videos.dropped_rows().iter().for_each(|row| warn!("{}", printable(row)));
    let contents = videos.fingerprint().to_string();
    ranks.same(json!({"the number of videos": videos.len()}))?;
    ranks.same(json!({"the contents of the videos' list": contents}))?;
    let (frames, shape) = (diffusion.embedded_frames, sizes.image_shape());
    let request = json!({"checkpoint": trained.checkpoint(), "videos": source, "frames": frames, "contents": contents});
    let mark = out.join(Latents::UNFINISHED);
    let written = ranks.on_leader("the output", || written_before(out, &request))?;

    let rows = diffusion.rows(job).min(frames);
    let stand_in =
        move |_| Ok(image_batch(random_tensor(&[&[rows as i64], &shape[..]].concat(), 0)?));
    let input_bytes = 4 * (rows * values(&shape)) as u64;
    let work = Workload::new(ENCODE, [frames.div_ceil(rows), rows], input_bytes, stand_in);
    let mut pipeline = diffusion.pipeline(trained, work)?;

    let leave_mark =
        || storage::write(&mark, request.to_string().as_bytes()).with_context(|| cannot_write(out));
    ranks.on_leader("the mark", leave_mark)?;

    let (mut skipped, mut longest) = (Vec::new(), [0; 2]);
    let clips = videos.clips(frame_size(&sizes), frames, diffusion.loader.prefetch);
    for (number, clip) in
        job.session.bar("embedding", 0, videos.len() as u64).wrap_iter(clips).enumerate()
    {
        let clip = match clip? {
            Ok(clip) => clip,
            Err(file) => {
                skipped.push(file);
                continue;
            }
        };
        let lengths = [data::tokens(&clip.caption).len(), clip.frames.len() / values(&shape)];
        longest = [0, 1].map(|axis| lengths[axis].max(longest[axis]));
        let letters =
            clip.name.chars().map(|letter| if letter.is_alphanumeric() { letter } else { '-' });
        let name =
            format!("{number:08}-{}.safetensors", String::from_iter(letters.take(NAME_LETTERS)));
        if !written.contains(&name) {
            let latents = encode(&mut pipeline, &sizes, &clip, rows)?;
            if ranks.is_leader() {
                latents.write(&out.join(name)).map_err(unwritten)?;
            }
        }
    }
    let remove_mark = || storage::remove(&mark).with_context(|| cannot_write(out));
    ranks.on_leader("the mark's end", remove_mark)?;
    let (items, [tokens, most_frames]) = (videos.len() - skipped.len(), longest);
    let listed = list_skipped(&skipped);
    if items == 0 {
        let Skipped { path, reason } = &skipped[0];
        return Err(bad_input!("no video can be used. The first is {}: {reason}", path.display()));
    }
    let (out, frame_values) = (out.display().to_string(), values(&sizes.latent_shape()));
    Ok(Outcome {
        text: format!(
            "Wrote {} to {out}. The longest have {} and {} of {}",
            counted(items, "latent file"),
            counted(tokens, "token"),
            counted(most_frames, "frame"),
            counted(frame_values, "value")
        ),
        json: json!({
            "checkpoint": trained.checkpoint(),
            "items": items,
            "out": out,
            "frame_values": frame_values,
            "skipped": listed,
        }),
    })
}

/// Returns the files that the same `request` wrote before it was cut short. Any other folder must be
/// new.
fn written_before(out: &Path, request: &Value) -> Result<HashSet<String>> {
    let mark = storage::read(&out.join(Latents::UNFINISHED)).unwrap_or_default();
    let earlier: Value = serde_json::from_slice(&mark).unwrap_or_default();
    if ["checkpoint", "videos", "frames"].iter().any(|key| earlier.get(key) != request.get(key)) {
        return refuse_unless_new(out).map(|()| HashSet::new());
    }
    // A name holds its video's place in the list, so each old file could stay beside a new one.
    if earlier["contents"] != request["contents"] {
        return Err(bad_input!(
            "the videos have changed, or cannot be reached, since {} was begun. Put them back as they \
             were to go on, or delete that folder to start again",
            out.display()
        ));
    }
    let files = storage::files(out).with_context(|| out.display().to_string())?;
    let names = files.iter().filter_map(|file| file.strip_prefix(out).ok()?.to_str());
    let names: HashSet<_> = names.map(str::to_owned).collect();
    info!("Going on from {}", counted(names.len(), "latent file"));
    Ok(names)
}

fn encode(
    pipeline: &mut Pipeline,
    sizes: &auto_encoder::Config,
    clip: &Clip,
    rows: usize,
) -> Result<Latents> {
    let frames =
        Tensor::f_from_slice(&clip.frames)?.f_view(&*[&[-1], &sizes.image_shape()[..]].concat())?;
    let batches: Vec<_> = frames.f_split(rows as i64, 0)?.into_iter().map(image_batch).collect();
    let outputs = pipeline.forward(ENCODE, &batches)?;
    let parts = outputs.iter().map(|output| output.field(LATENT)).collect::<Option<Vec<_>>>();
    let latents = Tensor::f_cat(&parts.context("the encoder gave no latent")?, 0)?;
    Ok(Latents {
        prompt: data::tokens(&clip.caption),
        shape: latents.size().into_iter().map(|size| size as usize).collect(),
        values: latents.f_view([-1])?.try_into()?,
    })
}

//! Implements `baton sample`. The transformer turns a prompt into latents, and the auto-encoder turns
//! those into frames.

mod decoder;

use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_data::frames;
use baton_stages::diffusion::transformer::{self, Generator};
use baton_trainer::text::counted;
use baton_trainer::trained::{ModelSource, Trained};
use baton_trainer::{JobLoader, Outcome, bad_input};
use clap::{Args, FromArgMatches};
use decoder::Decoder;
use serde_json::json;
use tch::Tensor;
use tracing::warn;

use super::config::{AUTO_ENCODER, DiffusionConfig, MAX_LENGTH, MAX_STEPS, Source, TRANSFORMER};
use super::network::Network;
use super::{NAME, adapt, refuse_unless_new, unwritten};
use crate::diffusion::data;
use crate::diffusion::data::Latents;
use crate::model::{Action, OwnCommand};

pub const COMMAND: OwnCommand = OwnCommand {
    name: "sample",
    place: 42,
    examples: "sample writer --decoder coder --prompt 'a red square moves left' --out square.mp4",
    arguments: Arguments::augment_args,
    action: Action::Inference(|given, loader, source| {
        run(&Arguments::from_arg_matches(given)?, loader, source)
    }),
};

/// Generate latents for a prompt with the diffusion transformer, and decode them to a video
#[derive(Args)]
struct Arguments {
    /// What the video shows [default: the config's sample.prompt]
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,
    /// The prompt as token ids
    #[arg(long, value_name = "ID,..", value_delimiter = ',', conflicts_with = "prompt")]
    tokens: Option<Vec<u32>>,
    /// The auto-encoder that turns latents into frames: its run's folder, a checkpoint or a weights file
    #[arg(long, value_name = "PATH")]
    decoder: Option<PathBuf>,
    /// How many frames to generate [default: as many latents as sample.latent_length]
    #[arg(long, value_name = "N", requires = "decoder", value_parser = clap::value_parser!(u16).range(1..))]
    frames: Option<u16>,
    /// Generate nothing, but decode this latent file. CONFIG is then the auto-encoder's
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "tokens", "decoder", "frames"])]
    latents: Option<PathBuf>,
    /// Steps of the sampler, in both models [default: each one's sample.n_steps]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_STEPS as i64))]
    steps: Option<u16>,
    /// Keys the noise [default: the config's seed]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// A new .safetensors file for the latents, an .mp4 file, or a folder for PNG frames
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
}

/// Says what `--out` asks for.
#[derive(Clone, Copy, PartialEq)]
enum Output {
    Latents,
    Video,
    Pictures,
}

impl Output {
    fn of(out: &Path) -> Result<Self> {
        let ending = out.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_folder = out.as_os_str().as_encoded_bytes().ends_with(b"/") || out.is_dir();
        match ending.as_str() {
            _ if is_folder || ending.is_empty() => Ok(Self::Pictures),
            "safetensors" => Ok(Self::Latents),
            "mp4" => Ok(Self::Video),
            _ => Err(bad_input!(
                "--out {} must end in .safetensors or .mp4, or in / for a folder of PNG frames",
                out.display()
            )),
        }
    }
}

fn run(arguments: &Arguments, loader: &JobLoader, source: &ModelSource) -> Result<Outcome> {
    let (output, out) = (Output::of(&arguments.out)?, &arguments.out);
    match (output, &arguments.decoder, &arguments.latents) {
        (Output::Latents, _, Some(_)) => {
            return Err(bad_input!(
                "--latents gives frames, so --out must be an .mp4 file or a folder"
            ));
        }
        (Output::Latents, ..) => {}
        (_, None, None) => {
            return Err(bad_input!(
                "frames need the auto-encoder. Give its run with --decoder, or end --out in .safetensors \
                 for the latents alone"
            ));
        }
        _ => frames::check_media_support()?,
    }
    let (command, model) = if arguments.latents.is_some() {
        ("decode", AUTO_ENCODER)
    } else {
        ("sample", TRANSFORMER)
    };
    let trained =
        Trained::for_dataset(loader, source, command, &|document| adapt(document, model))?;
    let ranks = &loader.session.ranks;
    ranks.on_leader("the output", || refuse_unless_new(out))?;
    let (seed, checkpoint) = (arguments.seed.unwrap_or(trained.job.seed), trained.checkpoint());
    let (latents, decoder) = match &arguments.latents {
        Some(file) => {
            let decoder = Decoder::new(trained)?;
            (decoder.read(file)?, Some(decoder))
        }
        None => {
            let run = arguments.decoder.as_ref();
            let decoder = run.map(|path| Decoder::open(loader, path, &trained.job)).transpose()?;
            (generate(arguments, &trained, decoder.as_ref(), seed)?, decoder)
        }
    };

    let mut json = json!({"checkpoint": checkpoint, "out": out.to_string_lossy(), "seed": seed, "prompt": latents.prompt, "shape": latents.shape});
    let what = match decoder.filter(|_| output != Output::Latents) {
        Some(decoder) => {
            let steps = arguments.steps.map(usize::from);
            let (frames, size) = (decoder.frames(&latents, steps, seed)?, decoder.size());
            if ranks.is_leader() && output == Output::Video {
                frames::write_mp4(out, &frames, size).map_err(unwritten)?;
            } else if ranks.is_leader() {
                for (number, frame) in frames.chunks_exact(size.values()).enumerate() {
                    frames::write_png(&out.join(format!("{number:05}.png")), frame, size)
                        .map_err(unwritten)?;
                }
            }
            let count = frames.len() / size.values();
            json["frames"] = count.into();
            format!("{} of {}x{}", counted(count, "frame"), size.width, size.height)
        }
        None => {
            if ranks.is_leader() {
                latents.write(out).map_err(unwritten)?;
            }
            format!("latents of the shape {:?}", latents.shape)
        }
    };
    Ok(Outcome { json, text: format!("Wrote {what} to {}", out.display()) })
}

fn generate(
    arguments: &Arguments,
    trained: &Trained,
    decoder: Option<&Decoder>,
    seed: u64,
) -> Result<Latents> {
    let job = &trained.job;
    let diffusion = job.model::<DiffusionConfig>(NAME)?;
    let Network::Transformer(sizes) = diffusion.network else {
        return Err(bad_input!(
            "{} chooses the auto-encoder. Give the run or the config of `{TRANSFORMER}`, or a file to \
             decode with --latents",
            job.file.display()
        ));
    };
    let prompt = prompt(arguments, diffusion, &sizes)?;
    let (width, length) =
        (sizes.latent_width as usize, length(arguments, diffusion, &sizes, decoder)?);
    let steps = arguments.steps.map_or(diffusion.sampling.steps, usize::from);
    job.session.ranks.same(
        json!({"the prompt": prompt, "the length": length, "the steps": steps, "the seed": seed}),
    )?;
    if length as u64 > sizes.planned_latents {
        let most = sizes.planned_latents;
        warn!(
            "the model has trained on up to {most} latents (`max_latents`), and {length} are asked for"
        );
    }
    if decoder.is_some() && matches!(diffusion.loader.source, Source::Generated(_)) {
        warn!(
            "the transformer's data is generated, and no auto-encoder made those latents, so the frames \
             will show nothing. Train it on what `baton embed` writes"
        );
    }

    let work = diffusion.scoring(job, 1);
    let mut pipeline = diffusion.pipeline(trained, work)?;
    let (mut generator, mut values) = (Generator::new(&mut pipeline, &sizes, &prompt)?, Vec::new());
    for number in job.session.bar("generating", 0, length as u64).wrap_iter(0..length) {
        // Number 0 is the decoder's.
        let noise = Tensor::f_from_slice(&data::starting_noise(seed, 1 + number, width))?;
        values.extend(Vec::<f32>::try_from(generator.next(&noise, steps)?)?);
    }
    Ok(Latents { prompt, shape: vec![length, width], values })
}

fn prompt(
    arguments: &Arguments,
    diffusion: &DiffusionConfig,
    sizes: &transformer::Config,
) -> Result<Vec<u32>> {
    let given = arguments.prompt.as_deref().map(data::tokens).or(arguments.tokens.clone());
    let mut prompt = given.or(diffusion.sampling.prompt.clone()).unwrap_or_default();
    if prompt.is_empty() {
        return Err(bad_input!(
            "the prompt is empty. Give --prompt, --tokens or `{TRANSFORMER}.sample.prompt`"
        ));
    }
    if let Some(token) = prompt.iter().find(|&&token| i64::from(token) >= sizes.vocabulary) {
        let size = sizes.vocabulary;
        return Err(bad_input!("the prompt has the token {token}, and `vocab` is {size}"));
    }
    let most = sizes.planned_tokens as usize;
    if prompt.len() > most {
        let given = prompt.len();
        warn!("the prompt has {given} tokens, and as in training is cut to `max_tokens` ({most})");
        prompt.truncate(most);
    }
    Ok(prompt)
}

/// Returns how many latents to generate. With a decoder they make whole frames.
fn length(
    arguments: &Arguments,
    diffusion: &DiffusionConfig,
    sizes: &transformer::Config,
    decoder: Option<&Decoder>,
) -> Result<usize> {
    let key = format!("`{TRANSFORMER}.sample.latent_length`");
    let per_frame =
        decoder.map_or(Ok(1), |decoder| decoder.latents_per_frame(sizes.latent_width as usize))?;
    match (
        arguments.frames.map(|frames| usize::from(frames) * per_frame),
        diffusion.sampling.length,
    ) {
        (Some(length), _) if length > MAX_LENGTH => {
            Err(bad_input!("--frames asks for {length} latents, and the limit is {MAX_LENGTH}"))
        }
        (Some(length), _) => Ok(length),
        (None, Some(length)) if length.is_multiple_of(per_frame) => Ok(length),
        (None, Some(length)) => Err(bad_input!(
            "{key} is {length}, and a frame of the decoder takes {per_frame} latents. Make it a multiple, \
             or give --frames"
        )),
        (None, None) => Err(bad_input!("{key} is missing. Give it, or --decoder and --frames")),
    }
}

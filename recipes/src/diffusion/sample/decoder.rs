//! Decodes latents with a trained auto-encoder, for `baton sample`.
//!
//! A frame's latent is read row by row with its channels running fastest, and cut into the
//! transformer's latents. Frames follow one another.

use std::path::Path;

use anyhow::Result;
use baton_data::frames::Size;
use baton_runtime::TensorFile;
use baton_stages::diffusion::auto_encoder::{self, DENOISE, latent_batch};
use baton_trainer::config::Override;
use baton_trainer::trained::Trained;
use baton_trainer::{Job, JobLoader, Workload, bad_input, run_folder};
use tch::Tensor;

use crate::diffusion::config::{AUTO_ENCODER, CHOICE, DiffusionConfig};
use crate::diffusion::data::{Latents, starting_noise};
use crate::diffusion::network::{Network, frame_size, random_tensor, values};
use crate::diffusion::{NAME, adapt};

pub struct Decoder {
    trained: Trained,
    sizes: auto_encoder::Config,
}

impl Decoder {
    /// Opens the auto-encoder at `path`. A run has its own config. A lone weights file is described
    /// by that of the transformer, which also says how buckets are reached.
    pub fn open(loader: &JobLoader, path: &Path, transformer: &Job) -> Result<Self> {
        let is_file =
            path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("safetensors"));
        let is_lone = is_file && run_folder::of_weights(path)?.is_none();
        let mut loader = loader.clone();
        let overrides = &mut loader.overrides;
        overrides.retain(|change| change.is_within(AUTO_ENCODER));
        overrides.extend(
            ["s3", "gcp"].map(|block| Override::new(block, transformer.document[block].clone())),
        );
        overrides.extend(is_lone.then(|| Override::new(CHOICE, AUTO_ENCODER.into())));
        let describe = |weights: &TensorFile| {
            Err(bad_input!(
                "{} is in no run, so it has no config. Give the run's folder, or a .safetensors file",
                weights.path().display()
            ))
        };
        let config = is_lone.then_some(&*transformer.file);
        let (job, weights) =
            Trained::for_files(&loader, path, config, &|it| adapt(it, AUTO_ENCODER), describe)?;
        Self::new(Trained { job, weights: Some(weights) })
    }

    pub fn new(trained: Trained) -> Result<Self> {
        match trained.job.model::<DiffusionConfig>(NAME)?.network {
            Network::AutoEncoder(sizes) => Ok(Self { trained, sizes }),
            Network::Transformer(_) => Err(bad_input!(
                "{} chooses the transformer, and decoding takes the run of `{AUTO_ENCODER}`",
                trained.job.file.display()
            )),
        }
    }

    pub fn size(&self) -> Size {
        frame_size(&self.sizes)
    }

    /// Returns how many of a transformer's latents, which have this width, make one frame.
    pub fn latents_per_frame(&self, width: usize) -> Result<usize> {
        let each = values(&self.sizes.latent_shape());
        if !each.is_multiple_of(width) {
            return Err(bad_input!(
                "the two models do not fit: {}, which is no multiple of the transformer's `io_dim` ({width})",
                self.describe()
            ));
        }
        Ok(each / width)
    }

    /// Reads a latent file, which must hold whole frames.
    pub fn read(&self, file: &Path) -> Result<Latents> {
        let (latents, frame) = (Latents::read(file)?, self.sizes.latent_shape());
        let fits = match latents.shape[..] {
            [_, rows, columns, channels] => {
                [rows, columns, channels] == frame.map(|size| size as usize)
            }
            _ => latents.values.len().is_multiple_of(values(&frame)),
        };
        if !fits {
            let (file, shape) = (file.display(), latents.shape);
            let expected = self.describe();
            return Err(bad_input!("{file} has latents of the shape {shape:?}, but {expected}"));
        }
        Ok(latents)
    }

    fn describe(&self) -> String {
        let (file, shape) = (self.trained.job.file.display(), self.sizes.latent_shape());
        let count = values(&shape);
        format!("a frame of the auto-encoder in {file} has {count} latent values {shape:?}")
    }

    /// Decodes the frames, and concatenates them. All start from the same noise, so that still parts
    /// do not flicker.
    pub fn frames(&self, latents: &Latents, steps: Option<usize>, seed: u64) -> Result<Vec<f32>> {
        let job = &self.trained.job;
        let diffusion = job.model::<DiffusionConfig>(NAME)?;
        let [latent, image] =
            [self.sizes.latent_shape(), self.sizes.image_shape()].map(|[a, b, c]| [1, a, b, c]);
        let latents =
            Tensor::f_from_slice(&latents.values)?.f_view([-1, latent[1], latent[2], latent[3]])?;
        let count = latents.size()[0];
        let per_call = count.min(job.pipeline.inference_micro_batches_per_call as i64);
        let stand_in =
            move |_| Ok(latent_batch(random_tensor(&latent, 0)?, random_tensor(&image, 1)?, 0.5));
        let input_bytes = 4 * (values(&latent) + values(&image)) as u64;
        let work = Workload::new(DENOISE, [per_call as usize, 1], input_bytes, stand_in);
        let mut pipeline = diffusion.pipeline(&self.trained, work)?;

        let noise =
            Tensor::f_from_slice(&starting_noise(seed, 0, values(&image)))?.f_view(image)?;
        let steps = steps.unwrap_or(diffusion.sampling.steps);
        let (bar, mut frames) = (job.session.bar("decoding", 0, count as u64), Vec::new());
        for part in latents.f_split(per_call, 0)? {
            let noise = noise.f_repeat([part.size()[0], 1, 1, 1])?;
            let images = auto_encoder::decode(&mut pipeline, &part, &noise, steps)?;
            frames.extend(Vec::<f32>::try_from(images.f_view([-1])?)?);
            bar.inc(part.size()[0] as u64);
        }
        Ok(frames)
    }
}

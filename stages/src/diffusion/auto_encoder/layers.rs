//! The layers of both halves. Between them go grids `[images, rows, columns, width]`, in f32.

use baton_runtime::{Context, Layer, LayerCost, LayerError, Scope};
use baton_torch_ext::kernels;
use tch::{Kind, Tensor};

use super::convolution::{Narrowing, Widening};
use super::{Config, Norm};
use crate::diffusion::scaled::Scaled;
use crate::nn::{FLOAT, linear_cost};

/// Epsilon is added to the variance, so that a constant row gives zeros.
const EPSILON: f64 = 1e-5;
const EXPANSION: i64 = 4;

/// This layer turns images, and for the decoder also their latents, into a grid.
pub struct Entry {
    patches: Scaled,
    latents: Option<Scaled>,
    width: i64,
    config: Config,
}

impl Entry {
    pub fn of_encoder(scope: &mut Scope, config: &Config) -> Self {
        let width = config.encoder.width;
        let patches = Scaled::new(scope, "enc_in.patches", &[width, config.patch_values()]);
        Self { patches, latents: None, width, config: *config }
    }

    pub fn of_decoder(scope: &mut Scope, config: &Config) -> Self {
        let width = config.decoder.width;
        let patches = Scaled::new(scope, "dec_in.patches", &[width, config.patch_values()]);
        let latents = Scaled::new(scope, "dec_in.latents", &[width, config.latent_channels]);
        Self { patches, latents: Some(latents), width, config: *config }
    }
}

impl Layer for Entry {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let (shape, [rows, columns, _]) = (inputs[0].size(), self.config.latent_shape());
        if shape[1..] != self.config.image_shape() {
            let takes = self.config.image_shape();
            return Err(
                format!("the model takes images of {takes:?}, not {:?}", &shape[1..]).into()
            );
        }
        let [patch_width, patch_height] = self.config.patch;
        let patches = inputs[0]
            .view([-1, rows, patch_height, columns, patch_width, 3])
            .permute([0, 1, 3, 5, 2, 4])
            .flatten(3, 5);
        let mut grid = self.patches.apply(context, &patches).to_kind(Kind::Float);
        if let Some(latents) = &self.latents {
            grid = &grid + latents.apply(context, &inputs[1]);
        }
        Ok(vec![grid])
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        linear_cost(self.config.positions(rows), [self.width, self.config.patch_values()])
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?}", self.config.patch))
    }
}

/// This is a residual block. In the decoder it also reads each image's noise level.
pub struct Block {
    up: Widening,
    down: Narrowing,
    width: i64,
    config: Config,
}

impl Block {
    pub fn new(scope: &mut Scope, name: &str, width: i64, config: &Config) -> Self {
        Self {
            up: Widening::new(scope, &format!("{name}.up"), width, EXPANSION * width),
            down: Narrowing::new(scope, &format!("{name}.down"), EXPANSION * width, width),
            width,
            config: *config,
        }
    }
}

impl Layer for Block {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let grid = &inputs[0];
        let axis = if self.config.norm == Norm::Row { 2 } else { 3 };
        let centred = grid - grid.mean_dim(axis, true, None);
        let mut normal = &centred * (centred.square().mean_dim(axis, true, None) + EPSILON).rsqrt();
        // After the norm, which would take away anything that is the same along a row.
        if let Some(level) = inputs.get(1) {
            let first_channel = level.view([-1, 1, 1, 1]) * (self.width as f64).sqrt();
            normal = &normal + first_channel.constant_pad_nd([0, self.width - 1]);
        }
        let hidden = kernels::gelu(&self.up.apply(context, &normal));
        Ok(vec![grid + self.down.apply(context, &hidden)])
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let (positions, width) = (self.config.positions(rows), self.width as u64);
        let mut cost = LayerCost::from_flops(144.0 * positions as f64 * (width * width) as f64);
        cost.output_bytes = FLOAT * positions * width;
        cost.saved_bytes = 19 * cost.output_bytes;
        cost.deferred_bytes = 26 * cost.output_bytes;
        cost.forward_scratch_bytes = 36 * cost.output_bytes;
        cost.input_backward_scratch_bytes = 28 * cost.output_bytes;
        cost
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?}", self.config.norm))
    }
}

/// This layer turns the encoder's grid into latents.
pub struct Latents {
    map: Scaled,
    config: Config,
}

impl Latents {
    pub fn new(scope: &mut Scope, config: &Config) -> Self {
        let shape = [config.latent_channels, config.encoder.width];
        Self { map: Scaled::new(scope, "enc_out", &shape), config: *config }
    }
}

impl Layer for Latents {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Ok(vec![self.map.apply(context, &inputs[0]).to_kind(Kind::Float)])
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let Config { latent_channels, encoder, .. } = self.config;
        linear_cost(self.config.positions(rows), [latent_channels, encoder.width])
    }

    fn cost_key(&self) -> Option<String> {
        Some(String::new())
    }
}

/// This layer turns the decoder's grid into the predicted noise, in the shape of the images.
pub struct Pixels {
    map: Scaled,
    config: Config,
}

impl Pixels {
    pub fn new(scope: &mut Scope, config: &Config) -> Self {
        let shape = [config.patch_values(), config.decoder.width];
        Self { map: Scaled::new(scope, "dec_out", &shape), config: *config }
    }
}

impl Layer for Pixels {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let ([rows, columns, _], [height, width, _]) =
            (self.config.latent_shape(), self.config.image_shape());
        let [patch_width, patch_height] = self.config.patch;
        let patches = self.map.apply(context, &inputs[0]).to_kind(Kind::Float);
        let pixels = patches.view([-1, rows, columns, 3, patch_height, patch_width]);
        Ok(vec![pixels.permute([0, 1, 4, 2, 5, 3]).reshape([-1, height, width, 3])])
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let shape = [self.config.patch_values(), self.config.decoder.width];
        linear_cost(self.config.positions(rows), shape)
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?}", self.config.patch))
    }
}

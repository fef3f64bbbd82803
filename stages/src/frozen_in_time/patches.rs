//! Cuts frames into patches. A convolution whose stride is its size is one product over their pixels.

use baton_runtime::{Context, LayerError};
use tch::{Kind, Tensor};

use super::VideoConfig;

/// Maps clips `[clips, frames, 3, size, size]` to `[clips, frames, patches, pixels]`. Clips of bytes are
/// normalised here.
pub fn cut(context: &Context, config: &VideoConfig, input: &Tensor) -> Result<Tensor, LayerError> {
    let &VideoConfig { image_size, patch_size, max_frames, .. } = config;
    let (clips, frames, _, height, width) = input.size5()?;
    if (height, width) != (image_size, image_size) || frames > max_frames {
        let takes = format!("up to {max_frames} frames of {image_size}x{image_size}");
        return Err(format!("the model takes {takes}, not {frames} of {width}x{height}").into());
    }
    let side = image_size / patch_size;
    let pixels = input
        .narrow(3, 0, side * patch_size)
        .narrow(4, 0, side * patch_size)
        .reshape([clips, frames, 3, side, patch_size, side, patch_size])
        .permute([0, 1, 3, 5, 2, 4, 6]);
    let is_bytes = pixels.kind() == Kind::Uint8;
    let pixels = if is_bytes { normalised(context, config, &pixels) } else { pixels };
    Ok(pixels.reshape([clips, frames, side * side, -1]))
}

/// Normalises any view of bytes `[.., 3, height, width]` into contiguous f32.
fn normalised(context: &Context, config: &VideoConfig, bytes: &Tensor) -> Tensor {
    let per_channel = |numbers: [f32; 3]| {
        let make = |device| Tensor::from_slice(&numbers).view([3, 1, 1]).to_device(device);
        context.constant(&format!("channels of {numbers:?}"), make)
    };
    let mut values = Tensor::empty(bytes.size(), (Kind::Float, bytes.device()));
    values.copy_(bytes);
    values -= per_channel(config.norm_mean.map(|mean| 255.0 * mean));
    values *= per_channel(config.norm_std.map(|std| 1.0 / (255.0 * std)));
    values
}

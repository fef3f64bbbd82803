//! Images, latents and captioned videos, for the diffusion models.

//! Latent video diffusion.

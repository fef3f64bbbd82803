//! Latent video diffusion: its config, its two tasks, `baton embed` and `baton sample`.

pub mod embed;
pub mod sample;

use crate::config::Reader;

pub const READER: Reader = Reader {
    name: "latent diffusion",
    marks: &["diffusion_auto_encoder", "transformer_ardm"],
    read: |_| Err("this model is not built yet".to_owned()),
    run_files: |_, _| Vec::new(),
};

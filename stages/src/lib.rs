//! Models as named layer groups, with their losses, metrics and weight names.
//!
//! Nothing here knows a device, a rank or a schedule.

pub mod bert;
pub mod bleu;
pub mod diffusion;
mod encoder;
pub mod frozen;
pub mod gnmt;
mod nn;
pub mod retrieval;
mod tokens;
pub mod weights;

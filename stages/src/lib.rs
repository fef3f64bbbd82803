//! Models as named layer groups, with their losses, metrics and weight names.
//!
//! Nothing here knows a device, a rank or a schedule. To build a network of your own, start with the
//! parts in [`nn`], or with the whole transformer layers in [`encoder`].

pub mod bert;
pub mod bleu;
pub mod diffusion;
pub mod encoder;
pub mod frozen_in_time;
pub mod gnmt;
pub mod nn;
pub mod retrieval;
pub mod tokens;
pub mod weights;

/// This is the former name of [`frozen_in_time`].
#[deprecated(note = "renamed to `frozen_in_time`")]
pub mod frozen {
    pub use crate::frozen_in_time::*;
}

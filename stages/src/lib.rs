//! Models as named layer groups, with their losses, metrics and weight names.
//!
//! Nothing here knows a device, a rank or a schedule.

pub mod frozen;
mod nn;
pub mod retrieval;
mod tokens;

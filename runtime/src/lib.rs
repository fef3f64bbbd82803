//! A pipeline-parallel training runtime on libtorch.
//!
//! Describe a [`Model`] as named groups of [`Layer`]s wired into [`Graph`]s, say in a [`Split`]
//! where the layers go, and train or run it through a [`Pipeline`]. The split changes speed and
//! memory, never the result: on one build and CPU type, and with one number of threads, every
//! split gives the same bits. A [`Plan`] shows what a split would cost without running it.
//!
//! `examples/own_model.rs` is a whole program.

mod batch;
mod error;
mod execute;
mod model;
mod pipeline;
mod plan;
mod seed;
mod storage;
mod update;

pub use batch::Batch;
pub use error::{Error, LayerError, Result};
pub use execute::{Context, Span};
pub use model::{Graph, Init, Layer, LayerCost, LayerId, Model, Parameter, Scope};
pub use pipeline::{Options, Pipeline, UpdateReport};
pub use plan::{GroupDevices, Placement, Plan, Recompute, Schedule, Split};
pub use storage::{Checkpoint, TensorFile};
pub use update::{LossScaling, Optimizer, Progress};

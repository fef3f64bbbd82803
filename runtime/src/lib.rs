//! A pipeline-parallel training runtime on libtorch.
//!
//! Describe a [`Model`] as named groups of [`Layer`]s wired into [`Graph`]s, say in a [`Split`]
//! where the layers go, and train or run it through a [`Pipeline`]. The split changes speed and
//! memory, never the result: on one build and CPU type, and with one number of threads, every
//! split gives the same bits. A [`Plan`] shows what a split would cost without running it,
//! from the layers' estimates or from what a [`Profiler`] measured.
//!
//! A pipeline may have replicas, and may span the processes of a [`ProcessGroup`].
//!
//! `examples/own_model.rs` is a whole program.

mod batch;
mod error;
mod execute;
mod model;
mod options;
mod panics;
mod pipeline;
mod plan;
mod process_group;
mod seed;
mod storage;
mod update;

pub use batch::Batch;
pub use error::{Error, LayerError, Result};
pub use execute::{CostSource, Gpu, Profiler};
pub use model::{Context, Graph, Init, Layer, LayerCost, LayerId, Model, Parameter, Scope};
pub use options::Options;
pub use pipeline::{Pipeline, UpdateReport};
pub use plan::{
    GroupDevices, MeasuredCosts, PlacedLayer, Placement, Plan, Recompute, Resident, Schedule, Span,
    Split,
};
pub use process_group::{ProcessGroup, Rendezvous};
pub use storage::{Checkpoint, ShardedSnapshot, Snapshot, TensorFile};
pub use update::{BiasCorrection, LossScaling, Momentum, Optimizer, Progress};

/// This is the former name of [`ProcessGroup`].
#[deprecated(note = "renamed to `ProcessGroup`")]
pub type Group = ProcessGroup;

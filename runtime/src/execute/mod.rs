//! The one executor. Each physical device has a `worker` thread that owns a `store` of parameters
//! and a `link` to the others, and runs its list of actions as a `run`. A GPU may `replay` a
//! layer's passes. The `profiler` runs the same code on one layer at a time.

mod board;
mod call;
mod context;
mod cost_cache;
mod courier;
mod ending;
mod kept;
mod link;
mod loss;
mod packing;
mod panics;
mod passes;
mod peaks;
mod probe;
mod profiler;
mod replay;
mod run;
mod store;
mod tape;
mod worker;

pub use context::Context;
pub use profiler::Profiler;
pub(crate) use run::{Job, JobResult};
pub(crate) use store::Slot;
pub(crate) use worker::{Pending, Worker, Workers};

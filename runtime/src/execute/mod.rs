//! The one executor. Each physical device has a `worker` thread that owns a `store` of parameters
//! and a `link` to the others, and runs its list of actions as a `run`. Messages go over the
//! `message_bus` within a process, and through a `transfer_thread` between processes. Replicas exchange
//! their buckets in a `collective`. A GPU may `replay` a layer's passes.
//! The `profiler` runs the same code on one layer at a time.

mod call;
mod collective;
mod cost_cache;
mod ending;
mod gpu;
mod link;
mod loss;
mod message_bus;
mod passes;
mod peaks;
mod probe;
mod profiler;
mod replay;
mod run;
mod stopwatch;
mod store;
mod tape;
mod transfer_thread;
mod worker;

pub use gpu::Gpu;
pub use profiler::{CostSource, Profiler};
pub(crate) use run::{Job, JobResult};
pub(crate) use store::Slot;
pub(crate) use worker::{Pending, Worker, Workers};

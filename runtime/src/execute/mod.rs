//! The one executor. Each physical device has a `worker` thread that owns a `store` of parameters
//! and a `link` to the others, and runs its list of actions as a `run`.

mod context;
mod link;
mod loss;
mod panics;
mod passes;
mod run;
mod store;
mod tape;
mod worker;

pub use context::Context;
pub use run::Span;
pub(crate) use run::{Job, JobResult};
pub(crate) use store::Slot;
pub(crate) use worker::{Pending, Workers};

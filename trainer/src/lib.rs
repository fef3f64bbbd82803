//! A training loop for [`baton_runtime`]: resume, signals, memory budgets, run folders and reports.
//!
//! To train a model of your own:
//!
//! 1. Implement [`Task`], which builds the model and yields its batches.
//! 2. Make a [`Recipe`], which reads the model's keys from a config and opens the task.
//! 3. Load a [`Job`] with a [`JobLoader`], and hand it to [`train()`], [`plan()`], [`tune()`] or
//!    [`bench()`]. [`report()`] draws the run.
//!
//! A job runs in a [`Session`], which has the devices, the other ranks and the progress bars. The
//! default session changes nothing in the process, and [`Session::owning_the_process`] is for a
//! program that does nothing else. Messages go through the `tracing` crate.
//!
//! `examples/own_trainer` in Baton's repository is a whole program. The modules that this
//! documentation hides serve Baton's own commands, and may change in any release.

mod bench;
mod bench_loader;
pub mod config;
#[doc(hidden)]
pub mod error;
#[doc(hidden)]
pub mod files;
#[doc(hidden)]
pub mod fingerprints;
#[doc(hidden)]
pub mod forward;
mod job;
#[doc(hidden)]
pub mod model_folder;
#[doc(hidden)]
pub mod outputs;
mod plan;
mod report;
#[doc(hidden)]
pub mod run_folder;
mod session;
#[doc(hidden)]
pub mod setup;
mod task;
#[doc(hidden)]
pub mod text;
mod timetable;
mod train;
#[doc(hidden)]
pub mod trained;
mod tune;

pub use bench::bench;
pub use bench_loader::bench_loader;
pub use error::BadInput;
pub use job::{ConfigInput, Job, JobLoader, ParsedConfig, Recipe, Use};
#[doc(hidden)]
pub use plan::describe;
pub use plan::{PlanOptions, plan};
pub use report::{report, report_with};
pub use session::{Accelerator, Devices, Machine, Outcome, Ranks, Session};
pub use task::{
    DataSummary, Epoch, Example, Inputs, Phase, Task, TaskSpec, Updates, Validation, Workload,
};
pub use train::{TrainOptions, train};
pub use tune::{TuneOptions, tune};

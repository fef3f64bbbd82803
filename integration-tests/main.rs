//! Tests whole runs, through the library and through the binary.
//!
//! Ignored tests need more than a checkout: `BATON_SAMPLES` names a folder of published configs
//! and real clips, and `BATON_ORACLE_PYTHON` a Python with `transformers`. `make test-samples` runs
//! them, but for those in `full_size`, which `make test-full` adds.

mod bad_input;
mod bert;
mod cards;
mod check;
mod diffusion;
mod dry_gpus;
mod feeding;
mod full_size;
mod gnmt;
mod golden;
mod golden_model;
#[path = "gpu/checks.rs"]
mod gpu_checks;
mod image_text;
mod inference;
mod init;
mod memory;
mod nothing_lost;
mod nothing_misread;
mod pairs;
mod planning;
mod pretrained;
mod published;
mod ranks;
mod rehearsal;
mod released;
mod report;
mod runs;
mod same_bits;
mod shards;
mod slurm;
mod storage;
mod support;
mod tools;
mod torch_files;
mod trainer;
mod tuning;

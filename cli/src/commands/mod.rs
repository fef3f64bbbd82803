//! Holds the shared commands that are more than one call to the trainer.

pub mod budget;
pub mod check;
pub mod doctor;
pub mod embed;
pub mod eval;
pub mod export;
pub mod export_folder;

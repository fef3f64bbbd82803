//! The commands other than `train`.

pub mod bench;
pub mod budget;
pub mod check;
pub mod demo;
pub mod doctor;
pub mod export;
pub mod plan;
pub mod tune;

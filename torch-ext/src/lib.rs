//! The parts of libtorch that tch does not bind, and faster CPU kernels, behind safe functions.
//!
//! This crate serves Baton's other crates, and is not an interface for users' programs.
#![allow(unsafe_code)]

pub mod adamw;
pub mod autograd;
pub mod c10d;
pub mod device;
mod ffi;
pub mod files;
pub mod graph;
pub mod imitation;
pub mod kernels;
pub mod lists;
pub mod memory;
pub mod random;
pub mod storage;
pub mod stream;

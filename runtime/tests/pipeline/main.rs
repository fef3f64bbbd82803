//! The runtime through its public interface. Unless a test says otherwise, it passes when the loss
//! and every gradient equal those of plain autograd on the unsplit model.

mod buffers;
mod checkpoints;
mod dataflow;
mod failures;
mod generation;
mod memory;
mod optimizers;
mod placement;
mod process_groups;
mod profiling;
mod random_graphs;
mod replay;
mod replicas;
mod same_bits;
mod shapes;
mod sharded_checkpoints;
mod support;
mod timeline;
mod updates;

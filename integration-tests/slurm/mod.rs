//! Tests `scripts/train.sbatch` under a real Slurm, and the memory limits of a job. All need root.

mod cluster;
mod full_size;
mod memory_limits;

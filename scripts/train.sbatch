#!/bin/bash
# Trains on several machines under Slurm, and goes on by itself after a time limit or a pre-emption.
#
#   sbatch scripts/train.sbatch CONFIG --out FOLDER_THAT_ALL_NODES_SEE [--replicas N ...]
#
#SBATCH --job-name=baton
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the time limit, every rank gets SIGUSR1.
#SBATCH --signal=USR1@300

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" baton train "$@" --resume
status=$?

# A pre-emption with a grace time sends SIGTERM to the ranks alone, and Slurm requeues only a job that
# outlasts that time. Without a grace time, it ends this script too and requeues the job itself.
is_preempted() {
  [[ $(SLURM_TIME_FORMAT=standard scontrol show job "$SLURM_JOB_ID") == *PreemptTime=[0-9]* ]]
}

# `Incomplete` leaves out a job that has been cancelled meanwhile.
if ((status == 128 + $(kill -l USR1))) || { ((status != 0)) && is_preempted; }; then
  scontrol requeue Incomplete "$SLURM_JOB_ID"
fi
exit "$status"

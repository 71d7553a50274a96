#!/bin/bash
# Trains with LLaMA-Factory on one node, and loses no step when the job is pre-empted or reaches its time limit.
# The yaml must set `enable_jit_checkpoint: true`, and leave `overwrite_output_dir` off.
#
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Slurm sends USR1 to this script 10 minutes before the time limit. It does so on pre-emption too, if the cluster has
# `PreemptParameters=send_user_signal` and a `GraceTime`.
#SBATCH --signal=B:USR1@600

torchrun --standalone --nproc-per-node "${SLURM_GPUS_ON_NODE:-8}" -m llamafactory.launcher "$1" &
launcher=$!

save_and_requeue() {
    pkill -TERM -P "$launcher"  # the ranks alone, since torchrun would give them only 30 seconds
    wait "$launcher"
    scontrol requeue "$SLURM_JOB_ID"
    exit
}
trap save_and_requeue USR1
wait "$launcher"

#!/usr/bin/env bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@180
#
# From the checkout: sbatch accelerate_configs/slurm.sh train/contrastive.py --checkpoint_dir SHARED_FOLDER ...
# SIGTERM, sent three minutes before the time limit, makes the run save and stop. The same command continues it.
set -euo pipefail

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=170  # seconds that the launcher allows for that save; torch 2.11 allows 30

# In SLURM 22.05 and 23.02, srun does not inherit --cpus-per-task (see that option in sbatch's manual), which leaves a
# machine's processes and loader workers one core. The rank differs on each machine, so it is expanded there.
srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file accelerate_configs/multi_node.yaml \
    --num_machines "$SLURM_NNODES" \
    --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
    --main_process_ip "$first" \
    --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
    "$@"

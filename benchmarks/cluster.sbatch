#!/usr/bin/env bash
# The benchmark on a Slurm cluster. From a checkout that all nodes see, after `make lint`:
#
#   sbatch --nodes 4 --gpus-per-node 8 benchmarks/cluster.sbatch \
#     --device cuda --synthetic 130 --dir /shared/scratch --cold --json out.json --chart out.svg
#
#SBATCH --job-name dcp-ext-benchmark
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
#SBATCH --time 01:00:00
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun --cpu-bind none "${VENV:-.venv}/bin/torchrun" \
  --nnodes "$SLURM_JOB_NUM_NODES" \
  --nproc-per-node "${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}" \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:${PORT:-29500}" \
  -m benchmarks "$@"

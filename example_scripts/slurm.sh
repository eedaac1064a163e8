#!/usr/bin/env bash
# One task for each GPU. Each takes its rank and the first node's name from Slurm's variables.
# Five minutes before the time limit, Slurm's signal makes the job save and exit. Submit it again to carry on.
# Usage, from the repository's root: sbatch example_scripts/slurm.sh --task-name DATA [more flags]
#SBATCH --job-name=highball
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
set -euo pipefail

exec srun python "$SLURM_SUBMIT_DIR/dist_lm_train.py" \
    --model-name EleutherAI/pythia-1.4b --pipeline-group-size 2 --dp-mode cocktail_sgd \
    --seq-length 2048 --batch-size 8 --micro-batch-size 1 --lr 2e-5 --warmup-steps 20 \
    --checkpoint-path model_ckpts/slurm --checkpoint-steps 100 --keep-checkpoints 2 \
    --project-name highball --job-id slurm \
    "$@"

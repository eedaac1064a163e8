#!/usr/bin/env bash
# Fine-tune Pythia 1.4B on 4 GPUs: 2 stages × 2 replicas, with compressed syncs.
# Usage: finetune_pythia.sh --task-name DATA [more flags, which override these]
set -euo pipefail

exec highball train \
    --model-name EleutherAI/pythia-1.4b \
    --pipeline-group-size 2 --data-group-size 2 --dp-mode cocktail_sgd \
    --seq-length 2048 --batch-size 8 --micro-batch-size 1 --lr 2e-5 --warmup-steps 20 \
    --checkpoint-path model_ckpts/pythia --checkpoint-steps 100 --keep-checkpoints 2 \
    --project-name highball --job-id pythia \
    "$@"

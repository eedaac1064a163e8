#!/usr/bin/env bash
# Fine-tune OPT 1.3B on 4 GPUs: 4 replicas that share out the optimizer's state.
# Usage: finetune_opt.sh --task-name DATA [more flags, which override these]
set -euo pipefail

exec highball train \
    --model-name facebook/opt-1.3b \
    --data-group-size 4 --dp-mode sharded_ps \
    --seq-length 2048 --batch-size 8 --micro-batch-size 1 --lr 2e-5 --warmup-steps 20 \
    --checkpoint-path model_ckpts/opt --checkpoint-steps 100 --keep-checkpoints 2 \
    --project-name highball --job-id opt \
    "$@"

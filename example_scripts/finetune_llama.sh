#!/usr/bin/env bash
# Fine-tune Llama 2 7B on 8 GPUs: 4 stages × 2 replicas, with compressed syncs.
# Usage: finetune_llama.sh --task-name DATA [more flags, which override these]
set -euo pipefail

exec highball train \
    --model-name meta-llama/Llama-2-7b-hf \
    --pipeline-group-size 4 --data-group-size 2 --dp-mode cocktail_sgd \
    --seq-length 2048 --batch-size 8 --micro-batch-size 1 --gradient-accumulate-step 2 --lr 1e-5 --warmup-steps 20 \
    --checkpoint-path model_ckpts/llama --checkpoint-steps 100 --keep-checkpoints 2 \
    --project-name highball --job-id llama \
    "$@"

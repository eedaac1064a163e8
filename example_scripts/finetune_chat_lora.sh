#!/usr/bin/env bash
# Train LoRA adapters on rows of chat `messages`, with the loss on the assistant's turns.
# Usage: finetune_chat_lora.sh --task-name DATA [more flags, which override these]
set -euo pipefail

exec highball train \
    --model-name HuggingFaceTB/SmolLM2-135M-Instruct --lora-rank 16 \
    --data-group-size 2 --dp-mode allreduce \
    --seq-length 1024 --batch-size 8 --micro-batch-size 2 --lr 2e-4 --warmup-steps 10 \
    --checkpoint-path model_ckpts/chat-lora --checkpoint-steps 100 --keep-checkpoints 2 \
    --project-name highball --job-id chat-lora \
    "$@"

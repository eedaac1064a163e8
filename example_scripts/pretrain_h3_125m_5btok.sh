#!/usr/bin/env bash
# Pretrain the 125M H3 hybrid on 8 GPUs, with exact allreduce.
# 9,537 steps × 8 replicas × 32 sequences × 2,048 tokens = 5.0B tokens. Extra flags override these.
set -euo pipefail

exec highball train \
    --model-type h3 --load-pretrained-model false --tokenizer-name gpt2 \
    --num-layers 12 --embedding-dim 768 \
    --task-name pile --evaluation-data pile --evaluation-steps 2000 --evaluation-num-batch 256 \
    --seq-length 2048 --batch-size 32 --micro-batch-size 1 --total-steps 9537 \
    --optimizer adam --lr 6e-4 --warmup-steps 200 --seed 42 \
    --data-group-size 8 --dp-mode allreduce \
    --checkpoint-path model_ckpts/h3-125m --checkpoint-steps 500 --keep-checkpoints 3 \
    --project-name highball --job-id h3-125m \
    "$@"

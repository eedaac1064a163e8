#!/usr/bin/env bash
# Hold a run that sites join with site.sh. It writes the invite to invite.txt. Run it again to resume.
# Extra flags override these, such as --address PUBLIC_ADDRESS:7070 behind a forwarded port.
set -euo pipefail

exec highball host \
    --model-name HuggingFaceTB/SmolLM2-135M --task-name train.jsonl \
    --seq-length 512 --batch-size 8 --lr 1e-4 --total-steps 1000 \
    --checkpoint-path runs/ours --invite-file invite.txt \
    "$@"

#!/usr/bin/env bash
# Fine-tune distilgpt2 as 2 stages × 2 replicas of CocktailSGD, one process for each rank, and export it.
# It is small enough for a CPU.
# Usage: finetune_distilgpt2.sh --task-name DATA [--evaluation-data DATA] [more flags, which override these]
set -euo pipefail

run=${RUN_DIR:-model_ckpts/distilgpt2}
root=$(dirname "$0")/..
pids=()
trap 'kill "${pids[@]}" 2>/dev/null || true' TERM
trap : INT  # The terminal sends Ctrl-C to the ranks too.
for rank in 0 1 2 3; do
    python "$root/dist_lm_train.py" \
        --model-name distilbert/distilgpt2 \
        --pipeline-group-size 2 --data-group-size 2 --dp-mode cocktail_sgd \
        --seq-length 128 --batch-size 4 --micro-batch-size 2 --total-steps 60 --lr 1e-4 --warmup-steps 5 \
        --checkpoint-path "$run/checkpoints" --metrics-file "$run/metrics.jsonl" \
        --project-name highball --job-id distilgpt2 --dist-url tcp://127.0.0.1:9000 \
        "$@" --rank "$rank" &
    pids+=($!)
done
status=0
for pid in "${pids[@]}"; do
    while kill -0 "$pid" 2>/dev/null; do wait "$pid" || true; done  # A signal ends a wait early.
    wait "$pid" || status=$?
done
[ "$status" = 0 ] || exit "$status"

# Export from wherever the checkpoints went.
checkpoints=$run/checkpoints
while [ $# -gt 0 ]; do
    case $1 in
        --checkpoint-path) checkpoints=$2 ;;
        --checkpoint-path=*) checkpoints=${1#*=} ;;
    esac
    shift
done
python -m highball export --checkpoint-path "$checkpoints" --output "$run/model" --overwrite

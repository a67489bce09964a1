#!/usr/bin/env bash
# The six gradient-cache configurations, named GPUS_BATCH_CHUNK. Further flags go to grad_cache.py.
#   EXP_DIR=out/big run/grad_cache.sh 4gpu_4096_256 --train_data pairs.jsonl
set -euo pipefail

case ${1:-} in
    4gpu_4096_256) ranks=4 batch=4096 chunk=256 ;;
    4gpu_64_16) ranks=4 batch=64 chunk=16 ;;
    2gpu_128_64) ranks=2 batch=128 chunk=64 ;;
    1gpu_256_64) ranks=1 batch=256 chunk=64 ;;
    1gpu_256_128) ranks=1 batch=256 chunk=128 ;;
    1gpu_256_nocache) ranks=1 batch=256 chunk=-1 ;;
    *)
        echo "error: name one of 4gpu_4096_256 4gpu_64_16 2gpu_128_64 1gpu_256_64 1gpu_256_128 1gpu_256_nocache" >&2
        exit 2
        ;;
esac
output=${EXP_DIR:-out/$1}
shift

# A run has 10,000 steps on any data, unless the flags give a length, or it resumes and has one already.
length=(--max_steps 10000)
if [[ " $*" == *" --max_epochs"* || (" $*" == *" --resume"* && -e $output/metrics.jsonl) ]]; then
    length=()
fi

# shellcheck source=run/signals.sh
source "$(dirname "$0")/signals.sh"
mkdir -p "$output"
exec > >(trap '' TERM USR1 INT HUP && exec tee -a "$output/train.log") 2>&1 # the log outlives a signal, to show the save
exec torchrun --standalone --nproc_per_node="$ranks" -- "$(dirname "$0")/../grad_cache.py" \
    --model_name_or_path "${MODEL:-bert-base-uncased}" --output_dir "$output" \
    --q_len 128 --d_len 256 --batch_size "$batch" --chunk_sizes "$chunk" ${length[@]+"${length[@]}"} "$@"

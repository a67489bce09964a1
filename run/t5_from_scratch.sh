#!/usr/bin/env bash
# T5 v1.1 base from random weights, after nanoT5's recipe. It has not been run at this size. It differs in three things:
# Adam's epsilon is 1e-8 (not 1e-6), the warm-up starts near 0 (not at half the peak), and the output layer starts at
# deviation d_model ** -0.5 (not 1).
#   run/t5_from_scratch.sh --train_data c4/train --valid_data c4/validation [flags of t5_span.py]
#   OUTPUT_DIR (out/t5_from_scratch), MODEL (google/t5-v1_1-base), NPROC_PER_NODE (one rank a GPU)
set -euo pipefail

# shellcheck source=run/signals.sh
source "$(dirname "$0")/signals.sh"
# shellcheck source=run/compile.sh
source "$(dirname "$0")/compile.sh"
exec torchrun --standalone --nproc_per_node="${NPROC_PER_NODE:-auto}" -- "$(dirname "$0")/../t5_span.py" \
    --model_name "${MODEL:-google/t5-v1_1-base}" --from_scratch true --dropout 0 --resume \
    --output_dir "${OUTPUT_DIR:-out/t5_from_scratch}" --source_max_token_len 512 \
    --optimizer adamw_rms --lr 2e-2 --min_lr 1e-5 --warmup 10000 --beta2 0.999 --max_grad_norm 1.0 \
    --max_steps 65536 --global_batch_size 128 --micro_batch_size 32 \
    --valid_batch_size 32 --max_valid_samples 64000 --eval_steps 5000 --save_steps 5000 \
    --compile "$(can_compile "$@")" "$@"

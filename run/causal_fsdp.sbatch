#!/usr/bin/env bash
# A causal model that is larger than one GPU, sharded over two nodes. Submit from the repository's root (or set REPO),
# with the environment active. $DATA_DIR holds a training and a validation split:
#   MODEL=models/llama-2-7b DATA_DIR=data OUTPUT_DIR=out/7b sbatch run/causal_fsdp.sbatch [flags of gpt2_pretrain.py]
#SBATCH --job-name=causal_fsdp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
repo=${REPO:-$SLURM_SUBMIT_DIR}
output=${OUTPUT_DIR:-out/causal_fsdp} data=${DATA_DIR:-data}
# shellcheck source=run/requeue.sh
source "$repo/run/requeue.sh"
# shellcheck source=run/signals.sh
source "$repo/run/signals.sh"
# shellcheck source=run/compile.sh
source "$repo/run/compile.sh"

torchrun_and_requeue "$output" "${NPROC_PER_NODE:-8}" "$repo/gpt2_pretrain.py" --resume --output_dir "$output" \
    --model_name_or_path "${MODEL:?name a causal model}" --train_data "$data" --valid_data "$data" \
    --strategy fsdp --gradient_checkpointing --precision bf16 --block_size 4096 --micro_batch_size 1 \
    --global_batch_size 256 --lr 3e-5 --warmup 100 --max_valid_samples 256 --compile "$(can_compile "$@")" "$@"

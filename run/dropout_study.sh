#!/usr/bin/env bash
# One variant of the GPT-2 dropout study: dropout_study.sh none|random|agd [flags of gpt2_pretrain.py]
#   DATA_DIR        holds train.bin and val.bin
#   OUTPUT_BASE     gets a folder for each variant (out)
#   NPROC_PER_NODE  ranks on a node (one a GPU)
# For several nodes, let MPI start this once on each, with MASTER_ADDR and MASTER_PORT set.
set -euo pipefail
variant=${1:?name the variant: none, random or agd}
shift
: "${DATA_DIR:?set it to the folder that holds train.bin and val.bin}"

nodes=(--standalone)
if ((${OMPI_COMM_WORLD_SIZE:-1} > 1)); then
    nodes=(--nnodes="$OMPI_COMM_WORLD_SIZE" --node_rank="$OMPI_COMM_WORLD_RANK")
    nodes+=(--master_addr="$MASTER_ADDR" --master_port="$MASTER_PORT")
fi

# shellcheck source=run/signals.sh
source "$(dirname "$0")/signals.sh"
# shellcheck source=run/compile.sh
source "$(dirname "$0")/compile.sh"
exec torchrun "${nodes[@]}" --nproc_per_node="${NPROC_PER_NODE:-auto}" -- "$(dirname "$0")/../gpt2_pretrain.py" \
    --dropout_mode "$variant" --output_dir "${OUTPUT_BASE:-out}/dropout_$variant" \
    --train_data "$DATA_DIR/train.bin" --valid_data "$DATA_DIR/val.bin" \
    --model_name_or_path gpt2-medium --from_scratch true --block_size 1024 --global_batch_size 480 --micro_batch_size 12 \
    --lr 6e-4 --min_lr 6e-5 --warmup 2000 --beta1 0.9 --beta2 0.95 --weight_decay 0.1 --max_grad_norm 1.0 \
    --max_epochs 10 --eval_steps 1000 --save_steps 5000 --keep_checkpoints 3 --compile "$(can_compile "$@")" "$@"

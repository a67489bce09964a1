#!/usr/bin/env bash
# Sets up, then trains all four on the built-in sample. Each prints its scores before and after.
#   run/demo.sh [grad_cache|gpt2_pretrain|t5_span|latent_gpt2]...
# The models are tiny and start from random weights; only configs and tokenizers are downloaded (a few MB).
set -euo pipefail
cd "$(dirname "$0")/.."
source run/setup.sh base
output=${OUTPUT_DIR:-out/demo-$(date +%Y%m%d-%H%M%S)}

train() {
    local name=$1
    shift
    printf '\n==== %s.py\n' "$name"
    python "$name.py" --output_dir "$output/$name" --from_scratch true --dropout 0 --log_steps 50 "$@"
}

grad_cache() {
    train grad_cache --model_name_or_path bert-base-uncased --q_len 32 --d_len 64 \
        --config_overrides num_hidden_layers=1,hidden_size=96,num_attention_heads=2,intermediate_size=192 \
        --batch_size 128 --chunk_sizes 32 --lr 5e-3 --temperature 0.1 --max_steps 100
}

gpt2_pretrain() {
    train gpt2_pretrain --config_overrides n_layer=2,n_embd=64,n_head=2 --block_size 64 \
        --dropout_mode agd --dropout 0.1 --global_batch_size 8 --micro_batch_size 8 --lr 6e-3 --max_steps 150
}

t5_span() {
    train t5_span --config_overrides num_layers=2,d_model=64,d_kv=32,num_heads=2,d_ff=256 \
        --source_max_token_len 64 --global_batch_size 16 --micro_batch_size 16 --lr 2e-2 --max_steps 200
}

latent_gpt2() {
    train latent_gpt2 --config_overrides n_layer=2,n_embd=96,n_head=4 --max_seq_length 32 \
        --pixels_per_patch 16 --dpi 126 --batch_size 8 --max_steps 1500 --log_steps 250 --eval_steps 0
    python latent_gpt2.py --backbone_path "$output/latent_gpt2/final" --output_dir "$output/latent_gpt2" \
        --prompt "Return the "
}

(($#)) || set -- grad_cache gpt2_pretrain t5_span latent_gpt2
for name; do
    case $name in
        grad_cache) grad_cache ;;
        gpt2_pretrain) gpt2_pretrain ;;
        t5_span) t5_span ;;
        latent_gpt2) latent_gpt2 ;;
        *) echo "error: $name is not one of grad_cache gpt2_pretrain t5_span latent_gpt2" >&2 && exit 2 ;;
    esac
done

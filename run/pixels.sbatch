#!/usr/bin/env bash
# Pixel GPT-2, stage 1, on four nodes with no network. Submit from the repository's root (or set REPO), with the
# environment active:
#   MODEL_DIR=models DATA_DIR=data OUTPUT_DIR=out/stage1 sbatch run/pixels.sbatch [flags of latent_gpt2.py]
# It trains the plain head on grey pixels. For a model that writes, add --head columns --optim muon --lr 4e-3.
#SBATCH --job-name=latent_gpt2
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=05:30:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
repo=${REPO:-$SLURM_SUBMIT_DIR}
output=${OUTPUT_DIR:-out/24D_gpt2_1} models=${MODEL_DIR:-models} data=${DATA_DIR:-data} ranks=${NPROC_PER_NODE:-4}
# shellcheck source=run/requeue.sh
source "$repo/run/requeue.sh"
# shellcheck source=run/signals.sh
source "$repo/run/signals.sh"
export HF_HUB_OFFLINE=1 TRANSFORMERS_OFFLINE=1 HF_DATASETS_OFFLINE=1 WANDB_DISABLED=${WANDB_DISABLED:-True}

torchrun_and_requeue "$output" "$ranks" \
    "$repo/latent_gpt2.py" --resume --output_dir "$output" --exp_type 24D_gpt2_1 --stage 1 --seed 42 \
    --backbone_path "$models/gpt2" --dataset_paths "$data/enwiki" "$data/bookcorpus" \
    --render_path "$models/pixel-base" --font_file "${FONT_FILE:-GoNotoCurrent.ttf}" --dpi 180 --pixels_per_patch 24 \
    --head plain --optim AdamW --lr 1.5e-4 --beta1 0.99 --beta2 0.999 --decay 0.05 \
    --batch_size 192 --sub_size 6 --mix_precision fp16 --total_steps 100 --save_freq 500 --best_save_freq 50 --mp_workers 8 \
    --num_gpu_per_node "$ranks" --num_node "$SLURM_JOB_NUM_NODES" "$@"

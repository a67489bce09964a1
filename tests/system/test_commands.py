"""The command lines that users already have, and the recipes in run/, with tiny models and a few steps."""

import json
import shutil

import numpy as np
import pytest
import tiny
from launcher import ROOT, Ranks, finish, free_port, metrics, shell, torchrun_arguments
from retrievers import sentence_model

SIX = {
    "4gpu_4096_256": (4, 4096, 256),
    "4gpu_64_16": (4, 64, 16),
    "2gpu_128_64": (2, 128, 64),
    "1gpu_256_64": (1, 256, 64),
    "1gpu_256_128": (1, 256, 128),
    "1gpu_256_nocache": (1, 256, -1),
}


def flags_of(folder):
    return json.loads((folder / "run.json").read_text())["flags"]


@pytest.mark.parametrize("name", SIX)
def test_the_six_gradient_cache_configurations(name, assets, tmp_path):
    (ranks, batch, chunk), output = SIX[name], tmp_path / "my run"
    (output / "wandb").mkdir(parents=True)
    more = ["--max_steps", 1, "--cache_dir", assets / "cache", "--train_data", assets / "pairs_train.jsonl"]
    launch, argv = torchrun_arguments(
        ["run/grad_cache.sh", name, *more], tmp_path, {"EXP_DIR": output, "MODEL": assets / "bert"}
    )
    assert f"--nproc_per_node={ranks}" in launch
    assert f"--q_len 128 --d_len 256 --batch_size {batch} --chunk_sizes {chunk} " in " ".join(argv)
    Ranks("grad_cache.py", argv, ranks, env={"WORLD_SIZE": str(ranks)}).succeeds()
    assert flags_of(output)["global_batch_size"] == ranks * batch and metrics(output)[0]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("script", "mode"), [("with_dropout", "random"), ("without_dropout", "none"), ("with_agd", "agd")]
)
def test_the_dropout_study(script, mode, assets, tmp_path):
    (data := tmp_path / "my data").mkdir()
    for name in ("train.bin", "val.bin"):
        np.random.default_rng(0).integers(0, 300, 3000, np.uint16).tofile(data / name)
    env = {"DATA_DIR": data, "OUTPUT_BASE": tmp_path / "my runs", "NPROC_PER_NODE": 1}
    recipe = [f"run/train_{script}.sh", "--resume", "--model_name_or_path", assets / "gpt2", "--cache_dir", tmp_path]
    recipe += ["--max_steps", 2, "--global_batch_size", 3]
    if mode == "agd":  # as two nodes under MPI
        env |= {"OMPI_COMM_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        nodes = [shell(["bash", *recipe], env | {"OMPI_COMM_WORLD_RANK": node}) for node in (0, 1)]
        assert "2 x cpu" in [finish(node) for node in nodes][0]
    else:
        Ranks("gpt2_pretrain.py", torchrun_arguments(recipe, tmp_path, env)[1]).succeeds()
    output = tmp_path / "my runs" / f"dropout_{mode}"
    assert flags_of(output)["dropout_mode"] == mode and metrics(output)[-1]["lr"] == pytest.approx(2 * 6e-4 / 2000)


def test_the_t5_command(assets, tmp_path):
    shutil.copy(assets / "mixed_train.txt", tmp_path / "corpus.txt")
    command = f"""python t5_span.py --max_epochs 200 --gpus 4 --patience 10 --log_every_n_steps 10 --precision bf16
        --save_dir {tmp_path}/outputs --save_top_k -1 --monitor avg_train_loss --mode min --gradient_clip_val 1.0
        --seed 1990303 --model_type mt5 --model_name {assets}/mt5 --lr 1e-3 --l2 0. --warmup 0.1
        --show_training_ex 100 --training_objective span_corruption
        --data_dir {tmp_path} --train_data corpus.txt --num_workers 32
        --micro_batch_size 2 --global_batch_size 128 --valid_batch_size 4
        --corruption_rate 0.15 --max_extra_id 100 --source_max_token_len 512 --target_max_token_len 512
        --check_val_every_n_epoch 1 --strategy deepspeed_stage_3 --max_steps 2 --cache_dir {tmp_path}"""
    out = Ranks("t5_span.py", command.split()[2:]).succeeds().out
    assert "4 CPU ranks" in out and "4 x cpu, bfloat16, global batch 128" in out and "GB of disk" in out
    assert len(list(tmp_path.glob("outputs/epochs/*/model.safetensors"))) == 2
    assert (tmp_path / "outputs/best/config.json").exists()


def test_the_pixel_command(assets, tmp_path):
    tiny.build_pixel_inputs(tmp_path, assets)
    command = f"""torchrun --nnodes=2 --nproc-per-node=1 --rdzv-backend=c10d --rdzv-id=123
        --rdzv-endpoint=127.0.0.1:{free_port()}
        {ROOT}/latent_gpt2.py --model LatentGPT2 --exp_type 24D_gpt2_1 --backbone_path models/gpt2
        --render_path models/pixel-base --dataset_paths data/enwiki data/bookcorpus
        --optim AdamW --lr 1.5e-4 --beta1 0.99 --beta2 0.999 --decay 0.05 --stage 1
        --total_steps 1 --save_freq 500 --best_save_freq 50 --seed 42 --batch_size 192 --sub_size 6
        --font_file GoNotoCurrent.ttf --dpi 180 --pixels_per_patch 24
        --mix_precision fp16 --half_coder true --mp_workers 8 --num_gpu_per_node 1 --num_node 2
        --max_seq_length 16 --cache_dir cache"""
    env = {"TRANSFORMERS_OFFLINE": 1, "HF_DATASETS_OFFLINE": 1, "WANDB_DISABLED": "True"}
    nodes = [shell(command.split(), env, cwd=tmp_path) for _ in range(2)]
    out = "".join(map(finish, nodes))
    assert "2 x cpu" in out and "global batch 192" in out
    assert (tmp_path / "out/24D_gpt2_1/best/font.ttf").exists()


@pytest.mark.parametrize("name", tiny.JOBS)
def test_a_trainer_common_and_trainer_io_run_when_copied_alone(name, assets, tmp_path):
    job = tiny.Job(name, assets, valid=False)
    shutil.copytree(ROOT / "trainer_io", tmp_path / "trainer_io")
    for file in (job.script, "common.py"):
        shutil.copy(ROOT / file, tmp_path)
    alone = f"import sys\nsys.path[:] = [{str(tmp_path)!r}] + [p for p in sys.path if p not in ('', {str(ROOT)!r})]\n"
    alone += "[sys.modules.pop(name) for name in list(sys.modules) if name.startswith(('common', 'trainer_io'))]\n"
    alone += "import common, trainer_io\nprint(common.__file__, trainer_io.__file__)"
    (tmp_path / "a.csv").write_text("Title,Body\n" + "".join(f"{text[:5]},{text}\n" for text in tiny.sentences(20, 0)))
    flags = ["--train_data", tmp_path / "a.csv", "--fields", "text=body"]
    if name == "grad_cache":
        source = sentence_model(assets / "bert", tmp_path / "source", dense=(8,))
        flags[3:] = ["query=title", "positive=body", "--model_name_or_path", source, "--lora_rank", 2]
    if name == "gpt2":  # on the built-in sample
        del job.flags[2:4]
        flags = ["--max_valid_samples", 2]
    out = Ranks(tmp_path / job.script, job.argv(tmp_path / "run", "", *flags), prelude=alone).succeeds().out
    assert out.startswith(f"{tmp_path}/common.py {tmp_path}/trainer_io") and len(metrics(tmp_path / "run")) == 6
    assert ("built-in sample" in out) == (name == "gpt2")


@pytest.mark.parametrize("recipe", ["train_with_agd.sh", "t5_from_scratch.sh"])
def test_recipes_compile_on_a_gpu_where_that_works(recipe, tmp_path):
    for smi, trial, expected in ((0, 0, "true"), (0, 1, "false"), (1, 0, "false")):
        for name, status in (("nvidia-smi", smi), ("python", trial)):
            (tmp_path / name).write_text(f"#!/bin/sh\nexit {status}\n")
            (tmp_path / name).chmod(0o755)
        env = {"DATA_DIR": tmp_path}
        launch, argv = torchrun_arguments([f"run/{recipe}"], tmp_path, env)
        assert argv[-2:] == ["--compile", expected] and launch[0].startswith("notice") == bool(trial)


def test_a_module_runs_with_a_world_size_and_no_rank(assets, tmp_path):
    argv = tiny.Job("grad_cache", assets, valid=False).argv(tmp_path, "--max_steps 1")
    assert "1 x cpu" in finish(shell(["python", "-m", "grad_cache", *argv], {"WORLD_SIZE": 1}))

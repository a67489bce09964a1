"""Tiny models and data, made on the spot, and the flags with which each trainer runs on them."""

import json
import random
from pathlib import Path

import torch
import transformers as hf
from launcher import Ranks

WORDS = "the a cat dog bird fish sees likes chases finds red blue small large river tree stone house near under".split()
CHINESE = "问题答案天地人山水火木金土日月"


def sentences(count, seed, most=12):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(3, most))) for _ in range(count)]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def put(path, content, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return path


def save(folder, model_class, config, tokenizer):
    torch.manual_seed(0)
    model = model_class(config)
    if config.model_type == "mt5":
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 4)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def build_bert(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *"bcdefghijklmnopqrstuvwxyz"]
    tokenizer = hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    save(folder, hf.BertModel, hf.BertConfig(vocab_size=len(words), initializer_range=0.2, **shape), tokenizer)


def build_gpt2(folder):
    texts = [*sentences(50, 0), *["a\n\n\nb  \n \n   c.\n"] * 20]
    tokenizer = hf.GPT2Tokenizer().train_new_from_iterator([texts], 331, show_progress=False)
    shape = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 1024, "bos_token_id": 0, "eos_token_id": 0}
    save(folder, hf.GPT2LMHeadModel, hf.GPT2Config(vocab_size=len(tokenizer), **shape), tokenizer)


def build_t5(folder, multilingual=False, filler=0):
    """mT5 has a separate head and its sentinels inside the vocabulary; `filler` pushes every word's id up."""
    pieces = ["<pad>", "</s>", "<unk>", *(f"§{index}" for index in range(filler)), "▁"]
    pieces += [*(f"▁{word}" for word in WORDS), *"abcdefghijklmnopqrstuvwxyz0123456789<>/_:：", *CHINESE]
    pieces += [f"{'▁' * multilingual}<extra_id_{index}>" for index in reversed(range(100))]
    vocabulary = [(piece, 0.0 if piece[-1] == ">" and piece != ">" else -5.0) for piece in pieces]
    tokenizer = hf.T5Tokenizer(vocab=vocabulary, extra_ids=0 if multilingual else 100)
    shape = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    model, config = (
        (hf.MT5ForConditionalGeneration, hf.MT5Config) if multilingual else (hf.T5ForConditionalGeneration, hf.T5Config)
    )
    save(folder, model, config(vocab_size=len(tokenizer) + 5, **shape), tokenizer)


def retrieval_rows(count, seed):
    """Queries and passages repeat, and rows have from none to three negatives."""
    rng, queries, passages = random.Random(seed), sentences(count * 2 // 3, seed, 5), sentences(count, seed + 1, 30)
    return [
        {"query": rng.choice(queries), "pos": rng.sample(passages, 1 + i % 2), "neg": rng.sample(passages, i % 4)}
        for i in range(count)
    ]


def build(folder):
    hf.logging.disable_progress_bar()
    build_bert(folder / "bert")
    build_gpt2(folder / "gpt2")
    build_t5(folder / "t5")
    build_t5(folder / "mt5", multilingual=True)
    for split, count, seed in (("train", 37, 1), ("valid", 11, 5)):
        write_rows(folder / f"pairs_{split}.jsonl", retrieval_rows(count, seed))
        lines = sentences(2 * count, seed)
        (folder / f"text_{split}.txt").write_text("\n\n".join(lines) + "\n")
        mixed = [f"问题：{line}答案：{line[: len(line) // 2]}" if i % 4 == 0 else line for i, line in enumerate(lines)]
        (folder / f"mixed_{split}.txt").write_text("\n".join(mixed) + "\n", "utf-8")


# name: (script, model, data, flags)
JOBS = {
    "grad_cache": (
        "grad_cache.py",
        "bert",
        "pairs_{}.jsonl",
        "--chunk_sizes 5 4 --q_len 8 --d_len 24 --num_negatives 2",
    ),
    "gpt2": ("gpt2_pretrain.py", "gpt2", "text_{}.txt", "--from_scratch --block_size 16 --micro_batch_size 2"),
    "t5": ("t5_span.py", "mt5", "mixed_{}.txt", "--source_max_token_len 24 --micro_batch_size 2"),
    "pixels": (
        "latent_gpt2.py",
        "gpt2",
        "text_{}.txt",
        "--max_seq_length 24 --pixels_per_patch 12 --dpi 90 --micro_batch_size 2 --new_patches 4 --dropout 0.1",
    ),
}


class Job:
    """One trainer on its tiny model and data. Later flags override earlier ones."""

    def __init__(self, name, assets, valid=True):
        self.name, (self.script, model, data, flags) = name, JOBS[name]
        self.model, self.train, self.valid = (
            assets / model,
            assets / data.format("train"),
            assets / data.format("valid"),
        )
        self.flags = ["--model_name_or_path", self.model, "--train_data", self.train, "--cache_dir", assets / "cache"]
        self.flags += ["--valid_data", self.valid] * valid + flags.split()
        self.flags += "--global_batch_size 7 --max_steps 6 --log_steps 1 --lr 3e-3 --precision fp32".split()

    def argv(self, output, flags="", *more):
        return [*self.flags, "--output_dir", output, *flags.split(), *more]

    def start(self, output, flags="", *more, **options):
        return Ranks(self.script, self.argv(output, flags, *more), **options)

    def run(self, *arguments, **options):
        return self.start(*arguments, **options).succeeds()


def adamw(job):
    """The flag that gives a job AdamW alone, whose first moment shows the raw gradient."""
    return {"t5": " --optimizer adamw", "pixels": " --optim adamw"}.get(job.name, "")


def at_step(step, action, ranks=None):
    """A prelude that runs `action` as `step` begins."""
    return f"""
import os, signal, time, torch, common
seed_step = common.seed_step
def planted(seed, step, rank):
    if step == {step} and rank in {ranks or range(99)}:
        {action}
    seed_step(seed, step, rank)
common.seed_step = planted
"""


KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def build_pixel_inputs(folder, assets):
    """models/ and data/ as the four-node pixel job expects them. Pillow's font stands in for the users' own."""
    import datasets
    from PIL import ImageFont

    (folder / "models/pixel-base").mkdir(parents=True)
    (folder / "models/pixel-base/GoNotoCurrent.ttf").write_bytes(ImageFont.load_default(10).font_bytes)
    (folder / "models/gpt2").symlink_to(assets / "gpt2")
    for seed, name in enumerate(("enwiki", "bookcorpus")):
        datasets.Dataset.from_dict({"text": sentences(100, seed)}).save_to_disk(folder / "data" / name)


def flags_of_run(folder, leave_out=()):
    """The command line of a run, from its run.json."""
    flags, argv = json.loads((folder / "run.json").read_text())["flags"], []
    for name in (name for name in flags["given"] if name not in leave_out):
        argv += [f"--{name}", *(flags[name] if isinstance(flags[name], list) else [flags[name]])]
    return argv

"""run/vocabulary.py, run/quick_start.sh and the dropout study's recipes."""

import gzip
import json
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import tiny
import torch
from causal_models import tokens_of, windows_of
from launcher import ROOT, Ranks, finish, metrics, shell, wait_until
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Tokenizer

import common
import gpt2_pretrain
from trainer_io.models import Source

# The end has characters and a frequent word that the first nine tenths lack.
BOOK = topics["specialnames"][:12_000] + " Zoë , 猫 's 🙂\n" + " qzqz" * 100
CUT = len(BOOK) * 9 // 10


@pytest.fixture
def book(tmp_path):
    (tmp_path / "a book.txt").write_bytes(BOOK.encode())
    return tmp_path / "a book.txt"


@pytest.fixture
def python(monkeypatch):
    """Runs a script in this process, which has paid for the imports."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [str(ROOT / script), *map(str, arguments)])
        runpy.run_path(sys.argv[0], run_name="__main__")

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return run


@pytest.fixture
def prepare(python, tmp_path):
    def run(book, *flags, name="model"):
        python("run/vocabulary.py", book, "--output_dir", tmp_path / name, *flags)
        return tmp_path / name

    return run


@pytest.fixture
def quick_start(tmp_path):
    """Runs the script with a `python` that only takes notes. Gives its status, its errors and the commands."""
    stand_in, notes = tmp_path / "bin/python", tmp_path / "notes"
    stand_in.parent.mkdir()
    stand_in.write_text(f"#!/bin/sh\nprintf '%s\\0' \"$@\" '' >> {shlex.quote(str(notes))}\n")
    stand_in.chmod(0o755)

    def run(*arguments, root=ROOT):
        notes.write_text("")
        env = {"PATH": f"{stand_in.parent}:/usr/bin:/bin"}
        process = shell([root / "run/quick_start.sh", *arguments], env, cwd=tmp_path, stderr=subprocess.PIPE)
        errors = process.communicate(timeout=60)[1]
        return process.returncode, errors, [command.split("\0") for command in notes.read_text().split("\0\0")[:-1]]

    return run


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("family", ["qwen3", "llama", "gpt2"])
def test_each_character_has_its_sorted_place_as_id(prepare, book, family):
    folder = prepare(book, "--model_type", family)
    tokenizer, alphabet = AutoTokenizer.from_pretrained(folder), sorted(set(BOOK))
    ids = tokenizer(BOOK).input_ids
    assert ids == [alphabet.index(character) for character in BOOK]
    assert tokenizer.decode(ids) == BOOK
    assert tokenizer("ж").input_ids == [tokenizer.unk_token_id]
    assert [files(folder)[name].decode() for name in ("train.txt", "valid.txt")] == [BOOK[:CUT], BOOK[CUT:]]


def test_byte_pairs_are_those_that_transformers_learns_from_the_training_part(prepare, book):
    ours = AutoTokenizer.from_pretrained(prepare(book, "--vocab_size", 400))
    theirs = GPT2Tokenizer().train_new_from_iterator([[BOOK[:CUT]]], 400, show_progress=False)
    assert len(ours) == 400 and ours.get_vocab() == theirs.get_vocab()
    assert ours(BOOK).input_ids == theirs(BOOK).input_ids
    assert ours.decode(ours(BOOK + "ж").input_ids) == BOOK + "ж"


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("windows.txt", BOOK.replace("\n", "\r\n").encode("utf-8-sig"), "utf-8"),
        ("wide.txt", BOOK.encode("utf-16"), "utf-16"),
        ("packed.txt.gz", gzip.compress(BOOK.encode()), "utf-8"),
    ],
    ids=["BOM and CRLF", "UTF-16", "gzip"],
)
def test_a_book_as_people_save_it_gives_the_same_folder(prepare, book, name, content, encoding):
    book.with_name(name).write_bytes(content)
    assert files(prepare(book.with_name(name), "--encoding", encoding, name="other")) == files(prepare(book))


@pytest.mark.parametrize("flags", [[], ["--vocab_size", 300]], ids=["characters", "BPE"])
def test_rows_in_a_folder_stay_documents_and_their_validation_split_stays_out(prepare, tmp_path, flags):
    texts = ["the cat sees a dog"] * 7 + ["a small fish"]  # the last tenth begins inside an end-of-text marker
    (tmp_path / "data").mkdir()
    tiny.write_rows(tmp_path / "data/train.jsonl", [{"body": text} for text in texts])
    tiny.write_rows(tmp_path / "data/valid.jsonl", [{"body": "zzz"}])
    folder = prepare(tmp_path / "data", "--fields", "text=body", *flags)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert [files(folder)[name].count(b"<|endoftext|>") for name in ("train.txt", "valid.txt")] == [6, 1]
    assert (
        tokens_of(windows_of(folder / "train.txt", folder)) == [*tokenizer.encode(texts[0]), tokenizer.eos_token_id] * 7
    )
    assert len(tokenizer) == len(set("".join(texts))) + 2 or flags


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        (None, [], "does not exist"),
        (b"", [], "empty"),
        (b"a", [], "too little text"),
        ("café au lait".encode("cp1252"), [], "--encoding"),
        (b'{"body": "a row"}\n', [], "--fields"),
        (b"some text", ["--fields", "text=body"], "no row of the data has that column"),
        (b"some text", ["--encoding", "nonsense"], "--encoding"),
        (b"some text", ["--vocab_size", "256"], "--vocab_size"),
        (b"some text", ["--block_size", "0"], "--block_size"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(prepare, refusal, tmp_path, content, flags, words):
    if content is not None:
        (tmp_path / "book").write_bytes(content)
    assert words in refusal(prepare, tmp_path / "book", *flags)
    assert not (tmp_path / "model").exists()


def test_preparing_can_be_repeated_but_replaces_nothing(prepare, book, refusal):
    before = files(prepare(book))
    folder = prepare(book)
    assert "choose a new folder" in refusal(prepare, book, "--vocab_size", 300)
    assert files(folder) == before


def test_the_quick_start_learns_scores_the_last_tenth_and_writes(quick_start, python, book, tmp_path, capsys):
    output = tmp_path / "a run"
    book.write_bytes(BOOK.encode("utf-16"))
    flags = [f"--output_dir={output}", "--encoding", "utf-16", "--block_size", 80, "--max_steps", 12]
    flags += ["--global_batch_size", 8, "--cache_dir", tmp_path / "cache"]
    (output / "final").mkdir(parents=True)  # as the trainer would
    status, _, (preparing, training, writing) = quick_start(book, *flags)
    (output / "final").rmdir()
    assert status == 0
    python(*preparing)
    python(*training)

    first, last = metrics(output, "valid_loss")
    model, alphabet = AutoModelForCausalLM.from_pretrained(output / "final"), sorted(set(BOOK))
    windows = torch.tensor([alphabet.index(character) for character in BOOK[CUT:]]).unfold(0, 81, 80)
    assert model.config.model_type == "qwen3" and last["step"] == 12
    assert last["valid_loss"] == pytest.approx(model(windows, labels=windows).loss.item(), rel=1e-3)
    assert last["valid_loss"] < first["valid_loss"] - 0.1

    capsys.readouterr()
    python(*writing, "--temperature", 0)  # so young a model might draw a special token
    written = capsys.readouterr().out.replace("<|unknown|>", "?")  # so short a run may still draw that token
    assert len(written) == 1 + 500 + 1  # between the prompt and the line's end


@pytest.mark.parametrize(
    ("overrides", "mlp", "heads", "attention"),
    [
        ("hidden_size=256", 512, 8, 256),
        ("num_attention_heads=4, hidden_size=256,intermediate_size=100", 100, 4, 256),
        ("hidden_size=96,head_dim=16,num_key_value_heads=2", 192, 6, 96),
        ("num_hidden_layers=1", 128, 2, 32),
    ],
)
def test_the_mlp_and_attention_grow_with_the_width(quick_start, prepare, book, overrides, mlp, heads, attention):
    training = quick_start(book, f"--config_overrides={overrides}")[2][1]
    overrides = training[training.index("--config_overrides") + 1]
    config = Source(common.Flags(str(prepare(book)), config_overrides=overrides)).config
    layer = AutoModelForCausalLM.from_config(config).model.layers[0]
    assert (layer.mlp.up_proj.out_features, layer.self_attn.q_proj.out_features) == (mlp, attention)
    assert config.num_attention_heads == heads


@pytest.mark.parametrize("flags", [[], ["--config_overrides", "hidden_size=32"]], ids=["plain", "narrow"])
@pytest.mark.parametrize("is_released", [True, False], ids=["released", "today's"])
def test_the_same_command_resumes_a_run_with_its_own_recipe(flags, is_released, releases, quick_start, book, tmp_path):
    root, whole, broken = releases[3] if is_released else ROOT, tmp_path / "whole", tmp_path / "broken"
    flags = [*flags, "--max_steps", 4, "--save_steps", 2, "--log_steps", 1, "--global_batch_size", 4]
    flags += ["--precision", "fp32", "--cache_dir", tmp_path / "cache", "--output_dir", broken]
    for command in quick_start(book, *flags, root=root)[2]:
        Ranks(command[0], command[1:], root=root).succeeds()
    shutil.copytree(broken, whole)
    for name in ("checkpoints/step_000004", "final"):
        shutil.rmtree(broken / name)
    for command in quick_start(book, *flags, "--resume")[2]:
        Ranks(command[0], command[1:]).succeeds()
    for key in ("lr", "loss"):
        expected, got = ([row[key] for row in metrics(run)] for run in (whole, broken))
        assert got == pytest.approx(expected, rel=1e-5)


def test_a_run_that_has_begun_needs_only_its_folder(quick_start, tmp_path):
    """It has no checkpoint yet. The trainer restores its flags, unless the script gives others."""
    tiny.put(tmp_path / "run/metrics.jsonl", "")
    (tmp_path / "run/run.json").write_text(json.dumps({"config_overrides": "hidden_size=32,head_dim=32"}))
    for overrides, passed_on in (("hidden_size=32", False), ("hidden_size=48", True)):
        (training,) = quick_start("--output_dir", "run", "--resume", "--config_overrides", overrides)[2]
        assert "--max_steps" not in training and ("--config_overrides" in training) == passed_on


def test_with_no_book_it_takes_the_built_in_sample(quick_start, python, tmp_path):
    preparing, training = quick_start("--output_dir", tmp_path / "run", "--seed", 1)[2]
    python(*preparing)
    train, valid = ((tmp_path / "run/start" / name).read_text().splitlines() for name in ("train.txt", "valid.txt"))
    assert len(train) > 1000 and not set(train) & set(valid) and training[-2:] == ["--seed", "1"]


def test_the_benchmark_runs_the_scripts_own_recipe(quick_start, book):
    from bench.experiments.quick_start import recipe

    assert quick_start(book)[2][1][-len(recipe()) :] == recipe()


@pytest.mark.parametrize(
    ("name", "mode"), [("without_dropout", "none"), ("with_dropout", "random"), ("with_agd", "agd")]
)
def test_the_dropout_study_starts_from_random_weights(name, mode, tmp_path):
    (tmp_path / "torchrun").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "torchrun").chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "DATA_DIR": "data"}
    argv = finish(shell(["bash", f"run/train_{name}.sh", "--compile", "false"], env)).split("gpt2_pretrain.py")[1]
    cfg = common.parse_flags(gpt2_pretrain.Config, "", argv.split())
    assert (cfg.model_name_or_path, cfg.from_scratch, cfg.dropout_mode) == ("gpt2-medium", True, mode)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGUSR1, 2)])
def test_a_signal_to_the_script_reaches_the_trainer_and_waits_for_its_save(number, status, tmp_path):
    trainer = f"trap 'sleep 0.2; touch saved; exit {status}' TERM; touch began; for _ in $(seq 99); do sleep 0.1; done"
    tiny.put(tmp_path / "python", f"#!/bin/sh\ncase $1 in *gpt2_pretrain.py) {trainer} ;; esac\n").chmod(0o755)
    script = shell([ROOT / "run/quick_start.sh"], {"PATH": f"{tmp_path}:/usr/bin:/bin"}, cwd=tmp_path)
    wait_until((tmp_path / "began").exists, 10)
    time.sleep(0.1)  # the script sets its trap just after it has started the trainer
    script.send_signal(number)
    assert script.wait(20) == status and (tmp_path / "saved").exists()


def test_a_stopped_run_writes_nothing(quick_start, book):
    status, _, commands = quick_start(book)
    assert status == 0 and [Path(command[0]).name for command in commands] == ["vocabulary.py", "gpt2_pretrain.py"]


@pytest.mark.parametrize(
    "arguments",
    [
        [""],
        ["--train_data", "book"],
        ["book", "--resume"],
        ["--seed", "1", __file__],
        ["book", "--output_dir"],
        ["book", "--encoding", "--resume"],
    ],
)
def test_the_script_refuses_in_one_line(quick_start, arguments):
    status, errors, commands = quick_start(*arguments)
    assert (status, len(errors.splitlines()), commands) == (2, 1, [])

"""What was written for a released commit, or saved by one, works with today's code."""

import ast
import importlib
import inspect
import json
import runpy
import shutil
import sys
import types
from typing import TypeVar, get_origin

import numpy as np
import pytest
import torch
from launcher import Ranks, metrics
from PIL import Image
from test_models import build_t5, sentence_model
from tiny import Job, at_step, retrieval_rows, sentences, write_rows
from transformers import AutoModel, AutoTokenizer, HfArgumentParser

import common
import grad_cache

MODULES = ["common", "grad_cache", "gpt2_pretrain", "t5_span", "latent_gpt2"]


@pytest.fixture(scope="module", params=[1, 2], ids="format{}".format)
def released(request, releases):
    """A release's modules by name, loaded beside today's."""
    modules, release = {}, releases[request.param]
    with pytest.MonkeyPatch.context() as patch:
        for name in MODULES:
            modules[name] = types.SimpleNamespace(**runpy.run_path(f"{release}/{name}.py", run_name=name))
            patch.setitem(sys.modules, name, modules[name])
    assert all(modules[name].common is modules["common"] for name in MODULES[1:])
    return modules


def own_names(module):
    """The public names that a module does not merely import."""
    with open(module.__file__, "rb") as file:
        imports = [node for node in ast.parse(file.read()).body if isinstance(node, ast.Import | ast.ImportFrom)]
    imported = {alias.asname or alias.name.partition(".")[0] for node in imports for alias in node.names}
    return [name for name in vars(module) if name[0] != "_" and name not in imported]


def assert_same_calls(old, new, where):
    was, now = inspect.signature(old).parameters, inspect.signature(new).parameters
    for place, (name, parameter) in enumerate(was.items()):
        assert name in now, f"{where} has lost {name}"
        assert (now[name].kind, now[name].default) == (parameter.kind, parameter.default), f"{where}: {name}"
        assert parameter.kind > parameter.VAR_POSITIONAL or list(now).index(name) == place, f"{where}: {name} has moved"
    for added in (now[name] for name in now if name not in was):
        optional = added.default is not added.empty or added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)
        assert optional, f"{where} now needs {added.name}"


def assert_same_class(old, new, where):
    assert_same_calls(old, new, where)  # of a dataclass or a NamedTuple, these are the fields in their order
    for base in old.__mro__:
        if base.__module__ not in MODULES:
            assert issubclass(new, base), where
            continue
        for name, member in vars(base).items():
            if name[0] != "_" or (name.endswith("__") and inspect.isfunction(member)):
                assert hasattr(new, name), f"{where} has lost {name}"
                assert callable(getattr(new, name)) == callable(getattr(old, name)), f"{where}.{name}"
                if callable(getattr(old, name)):
                    assert_same_calls(getattr(old, name), getattr(new, name), f"{where}.{name}")


def command_lines(config):
    """Every spelling of every released flag, and every choice."""
    yield []
    for action in HfArgumentParser(config, add_help=False)._actions:
        value = str(action.default or {int: 1, float: 0.5}.get(action.type, "ascii"))
        if action.choices:
            values = [[str(choice)] for choice in action.choices]
        elif action.nargs == "+":
            values = [["wandb"] if action.dest == "report_to" else ["3", "4"]]
        else:
            values = {0: [[]], "?": [[], ["true"], ["false"]]}.get(action.nargs, [[value]])
        first, *aliases = action.option_strings
        for words in [[first, *each] for each in values] + [[alias, *values[0]] for alias in aliases]:
            yield words + ["--train_data", "a"] * (action.dest == "data_dir")


@pytest.mark.parametrize("module", MODULES)
def test_every_released_name_parameter_and_flag_is_kept(module, released):
    was, now = released[module], importlib.import_module(module)
    for name in own_names(was):
        old, new, where = getattr(was, name), getattr(now, name), f"{module}.{name}"
        if get_origin(old) or not callable(old):
            assert new == old or isinstance(old, TypeVar) or (name == "FORMAT" and new > old), where
        else:
            (assert_same_class if inspect.isclass(old) else assert_same_calls)(old, new, where)
    for argv in command_lines(was.Config) if module != "common" else ():
        if (module, argv[1:]) != ("t5_span", ["fp16"]):  # which it has always refused
            old, new = vars(was.common.parse_flags(was.Config, "", argv)), common.parse_flags(now.Config, "", argv)
            assert {name: getattr(new, name) for name in old} == old, argv


@pytest.mark.parametrize("negatives", [0, 1, 3])
def test_the_retriever_draws_the_released_batches(negatives, released, assets, tmp_path):
    rows = retrieval_rows(150, 3) + [{"query": "cat", "pos": [text]} for text in sentences(50, 4)]
    cfg = grad_cache.Config(cache_dir=str(tmp_path), global_batch_size=170, num_negatives=negatives)
    tokenizer = AutoTokenizer.from_pretrained(assets / "bert")
    data = grad_cache.load_data([str(write_rows(tmp_path / "a.jsonl", rows))], "--train_data", tokenizer, cfg)
    was = released["grad_cache"]
    old_data = was.load_data([str(tmp_path / "a.jsonl")], "--train_data", tokenizer, cfg)
    for step in range(1, 6):
        old, new = was.training_batch(old_data, step, cfg), grad_cache.training_batch(data, step, cfg)
        assert [ids.tolist() for ids in new.queries + new.passages] == [i.tolist() for i in old.queries + old.passages]
        assert [(found[0], set(found)) for found in new.positives] == [(f[0], set(f)) for f in old.positives]


def code_of(release, prelude=""):
    """The options with which a job runs the released script on the released common.py."""
    check = f"import common\nassert common.__file__ == {str(release / 'common.py')!r}, common.__file__\n"
    return {"root": release, "prelude": check + prelude}


STOP = at_step(3, "os.kill(os.getpid(), signal.SIGTERM)")
PASSES = {"grad_cache": ["--chunk_sizes", 5, 4]}  # these are never recalled


def assert_goes_on(job, release, folder, *flags, repeated=False):
    """Stop a run of the release, and resume it with today's code, from its folder alone or by the whole command."""
    whole, broken = folder / "whole", folder / "broken"
    job.run(whole, "--save_steps 3 --eval_steps 3", *flags, **code_of(release))
    shutil.copytree(whole, broken, ignore=shutil.ignore_patterns("step_000006", "final"))
    argv = job.argv(broken, "", *flags) if repeated else PASSES.get(job.name, ["--micro_batch_size", 2])
    out = Ranks(job.script, [*argv, "--output_dir", broken, "--resume", "--cache_dir", folder / "cache"]).succeeds().out
    assert "step_000003" in out and "start anew" not in out  # the digests of both splits are as they were
    for key in ("loss", "lr", "valid_loss", "gen_grad_norm"):
        expected, got = ({row["step"]: row[key] for row in metrics(run, key)} for run in (whole, broken))
        assert got == pytest.approx(expected, abs=1e-4) and got == pytest.approx(expected, rel=1e-4), key


@pytest.mark.parametrize(
    ("number", "name", "flags"),
    [
        (1, "grad_cache", ""),
        (1, "gpt2", "--dropout_mode agd --gen_steps 1"),
        (1, "t5", ""),
        (1, "pixels", ""),
        (2, "grad_cache", "--lora_rank 2 --matryoshka_dims 8"),
        (2, "gpt2", "--dropout_mode agd --train_data {shards} --valid_data {shards}"),
        (2, "t5", "--optimizer adamw_rms --min_lr 1e-4 --train_data {rows}"),
        (2, "pixels", "--head columns --optim muon"),
    ],
)
def test_a_released_run_goes_on_as_it_would_have(number, name, flags, releases, assets, tmp_path):
    (shards := tmp_path / "shards").mkdir()
    for seed, stem in enumerate(("edu_train_1", "edu_train_2", "edu_val_0")):
        np.save(shards / stem, np.random.default_rng(seed).integers(0, 300, 99))
    rows = write_rows(tmp_path / "a.jsonl", [{"source": f"{s} <extra_id_0>", "target": s} for s in sentences(9, 0)])
    flags = flags.format(shards=shards, rows=rows).split()
    assert_goes_on(Job(name, assets), releases[number], tmp_path, "--dropout", 0.2, *flags)


def jsonl(**columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return "".join(json.dumps(row) + "\n" for row in rows)


TEXTS = sentences(9, 0)
PROSE = "\n".join(TEXTS * 3)
AWKWARD = {
    "gpt2": {
        "the_great_train_robbery.txt": PROSE,
        "the_acid_test.txt": PROSE[::-1],
        "license_texts.txt": PROSE,
        "index.csv": "title,body\na,b",
    },
    "t5": {"a.csv": "title,body\n" + PROSE, "b.tsv": "the cat\ta dog\n" * 9},
    "grad_cache": {
        "a.jsonl": jsonl(query=TEXTS, positive=TEXTS, label=[0, 1, 1] * 3, hard_negatives=[["D12", "D15"]] * 9),
        "b.jsonl": jsonl(query=[f"sku-{n}" for n in range(9)], positive=list("123456789"), score=[0.0] * 9),
        "c.csv": "title,body\nthe cat,a dog",
    },
}


@pytest.mark.parametrize("name", AWKWARD)
def test_no_guard_stops_a_run_of_the_first_release(name, releases, assets, tmp_path):
    (data := tmp_path / "data").mkdir()
    for file, content in AWKWARD[name].items():
        (data / file).write_text(content)
    paths = sorted(data.iterdir()) if name == "t5" else [data]
    flags = ["--train_data", *paths, "--valid_data", *paths, *["--max_unk_share", 1] * (name == "t5")]
    assert_goes_on(Job(name, assets), releases[1], tmp_path, *flags, repeated=True)


@pytest.mark.parametrize(("number", "flags"), [(1, "mixture --templates 16"), (2, "columns --lr 3e-2 --max_steps 40")])
def test_a_released_pixel_model_writes_the_same(number, flags, releases, assets, tmp_path):
    job, release = Job("pixels", assets, valid=False), releases[number]
    job.run(tmp_path, f"--binary --monospace --head {flags} --cache_dir", tmp_path / "cache", **code_of(release))
    argv = ["--backbone_path", tmp_path / "final", "--prompt", "the cat ", "--output_dir"]
    old = Ranks(job.script, [*argv, tmp_path / "old"], **code_of(release)).succeeds().out
    new = Ranks(job.script, [*argv, tmp_path / "new"]).succeeds().out
    text = old.partition("the picture is in")[0]
    assert len(set(text.removeprefix("the cat "))) > 1 and new.startswith(text)
    assert "stopped after 16 new patches" in new and (tmp_path / "new/parts.png").exists()
    pictures = [Image.open(tmp_path / name / "continuation.png") for name in ("old", "new")]
    assert pictures[0].size == pictures[1].size and pictures[0].tobytes() == pictures[1].tobytes()


def test_a_released_run_keeps_its_old_model(releases, assets, tmp_path):
    """The first release took no pooling, prompt or Dense layer from a model, and counted ByT5's sentinels upward."""
    sentence = sentence_model(assets / "bert", tmp_path / "sentence", dense=(8,), prompts={"query": "red "})
    release = releases[1]
    for name, model in (("grad_cache", sentence), ("t5", build_t5("byt5", tmp_path / "byt5", assets))):
        job, flags = Job(name, assets, valid=False), ["--resume", "--model_name_or_path", model]
        job.run(whole := tmp_path / f"{name}-whole", "", *flags, **code_of(release))
        job.run(broken := tmp_path / f"{name}-broken", "", *flags, **code_of(release, STOP))
        job.run(broken, "", *flags, prelude=at_step(4, "os.kill(os.getpid(), signal.SIGTERM)"))
        job.run(broken, "", *flags)  # from a checkpoint of today's format
        expected, got = ([row["loss"] for row in metrics(folder)] for folder in (whole, broken))
        assert got == pytest.approx(expected, abs=1e-4)
    assert not list(tmp_path.glob("grad_cache-broken/final/*Dense"))


@pytest.mark.parametrize(("name", "cause"), [("grad_cache", "name outright"), ("gpt2", "not 16-bit")])
def test_a_released_run_on_misread_files_is_refused_and_can_be_exported(name, cause, releases, assets, tmp_path):
    job, path = Job(name, assets, valid=False), tmp_path / ("a.bin" if name == "gpt2" else "a.jsonl")
    row = json.dumps({"query": "cat", "positive": "dog", "hard_negatives": ["tree"]})
    path.write_bytes(np.arange(99, dtype="int32").tobytes() if name == "gpt2" else row.encode())
    flags = ["--resume", "--train_data", path]
    job.run(tmp_path / "run", "", *flags, **code_of(releases[1]))
    (tmp_path / "run/final").rename(tmp_path / "released")
    job.start(tmp_path / "run", "--max_steps 9", *flags).refuses(cause, "--resume --max_steps 0")
    job.run(tmp_path / "run", "--max_steps 0", *flags)
    old, new = (AutoModel.from_pretrained(tmp_path / folder).state_dict() for folder in ("released", "run/final"))
    torch.testing.assert_close(new, old, rtol=0, atol=0)

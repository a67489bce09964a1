"""The wheel, built and installed without the network, and its commands away from the checkout."""

import json
import re
import shutil
import sys

import pytest
import tiny
from launcher import ROOT, Ranks, finish, metrics, shell

TRAINERS = {"grad-cache", "gpt2-pretrain", "t5-span", "latent-gpt2"}
SCRIPTS = {f"trainers-{name}" for name in ("search", "mine", "write", "vocabulary", "pixel-lambada")}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """pip builds a wheel of a folder, and installs that."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for path in [*ROOT.glob("*.py"), *(ROOT / name for name in ("pyproject.toml", "README.md", "LICENSE"))]:
        shutil.copy(path, source)
    shutil.copytree(ROOT / "run", source / "run")
    install = "-m pip install --no-deps --no-index --no-build-isolation --no-cache-dir --no-compile --target".split()
    finish(shell([sys.executable, *install, site, source]))
    return site


def command(site, folder, name, *flags):
    """Run in `folder`, with the checkout off the path. Gives the last line printed."""
    checkout = ["", str(ROOT), str(ROOT / "run")]
    prelude = f"""
import os, sys
os.chdir({str(folder)!r})
sys.path[:] = [path for path in sys.path if path not in {checkout}] + [{str(site)!r}]
for name in {[path.stem for path in ROOT.glob("*.py")]}:
    sys.modules.pop(name, None)
"""
    return Ranks(name, flags, prelude=prelude, root=site / "bin").succeeds().out.splitlines()[-1]


def test_the_package_claims_these_names_and_no_others(site):
    assert {path.name for path in site.glob("bin/*")} == TRAINERS | SCRIPTS
    names = {path.stem for path in site.iterdir() if path.suffix != ".dist-info"} - {"bin", "__pycache__"}
    assert names == {"common", "grad_cache", "gpt2_pretrain", "t5_span", "latent_gpt2", "reference_trainers"}


def test_the_commands_mine_train_and_score(site, assets, tmp_path):
    job = tiny.Job("grad_cache", assets, valid=False)
    flags = ["--model_name_or_path", job.model, "--train_data", job.train, "--output", "mined.jsonl"]
    assert json.loads(command(site, tmp_path, "trainers-mine", *flags))["rows"] > 9
    command(site, tmp_path, "grad-cache", *job.argv("run", "--max_steps 1 --train_data mined.jsonl"))
    assert len(metrics(tmp_path / "run")) == 1
    flags = ["--model_name_or_path", "run/final", "--valid_data", job.valid]
    assert json.loads(command(site, tmp_path, "trainers-search", *flags))["ndcg@10"] > 0


def test_a_command_prepares_a_vocabulary(site, assets, tmp_path):
    command(site, tmp_path, "trainers-vocabulary", assets / "text_train.txt", "--output_dir", "book")
    assert (tmp_path / "book/config.json").exists()


def test_a_command_writes(site, assets, tmp_path):
    flags = ["--model_name_or_path", assets / "gpt2", "--prompt", "the cat", "--max_new_tokens", 2]
    assert command(site, tmp_path, "trainers-write", *flags).startswith("the cat")


def test_the_manual_renames_common_for_a_project_that_has_its_own(assets, tmp_path):
    recipe = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/writing.md").read_text("utf-8"), re.DOTALL)[-1]
    (tmp_path / "common.py").write_text("raise SystemExit('the wrong common.py')")
    finish(shell(["bash", "-ec", recipe], {"checkout": ROOT}, cwd=tmp_path))
    argv = tiny.Job("grad_cache", assets, valid=False).argv(tmp_path / "run", "--max_steps 1")
    Ranks("grad_cache.py", argv, prelude="import sys; sys.modules['common'] = None", root=tmp_path).succeeds()
    assert len(metrics(tmp_path / "run")) == 1

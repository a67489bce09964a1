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
    for name in ("run", "trainer_io"):
        shutil.copytree(ROOT / name, source / name)
    install = "-m pip install --no-deps --no-index --no-build-isolation --no-cache-dir --no-compile --target".split()
    finish(shell([sys.executable, *install, site, source]))
    return site


def away_from_checkout(site, folder):
    """A prelude that leaves only the installed package to import."""
    checkout = ["", str(ROOT), str(ROOT / "run")]
    ours = [path.stem for path in [*ROOT.glob("*.py"), ROOT / "trainer_io"]]
    return f"""
import os, sys
os.chdir({str(folder)!r})
sys.path[:] = [path for path in sys.path if path not in {checkout}] + [{str(site)!r}]
for name in [name for name in sys.modules if name.partition(".")[0] in {ours}]:
    del sys.modules[name]
"""


def command(site, folder, name, *flags):
    """Run in `folder`, and give the last line printed."""
    return (
        Ranks(name, flags, prelude=away_from_checkout(site, folder), root=site / "bin").succeeds().out.splitlines()[-1]
    )


def test_the_package_claims_these_names_and_no_others(site):
    assert {path.name for path in site.glob("bin/*")} == TRAINERS | SCRIPTS
    names = {path.stem for path in site.iterdir() if path.suffix != ".dist-info"} - {"bin", "__pycache__"}
    assert names == {path.replace("-", "_") for path in TRAINERS} | {"common", "trainer_io", "reference_trainers"}
    assert {path.name for path in site.glob("trainer_io/*.py")} == {path.name for path in ROOT.glob("trainer_io/*.py")}


def test_importing_an_installed_module_leaves_the_path_and_a_users_own_modules_alone(site, tmp_path):
    (tmp_path / "vocabulary.py").write_text("IS_MINE = True")
    (tmp_path / "program.py").write_text(f"""
import importlib, sys
before = list(sys.path)
for name in {[path.stem for path in ROOT.glob("run/*.py")]}:
    importlib.import_module(f"reference_trainers.{{name}}")
    assert sys.path == before and name not in sys.modules, name
import vocabulary
assert vocabulary.IS_MINE and sys.modules["trainer_io"].__file__.startswith({str(site)!r})
""")
    Ranks("program.py", [], prelude=away_from_checkout(site, tmp_path), root=tmp_path).succeeds()


@pytest.mark.parametrize("script", sorted(path.name for path in ROOT.glob("run/[a-z]*.py")))
def test_a_script_of_the_checkout_runs_from_any_folder(script, tmp_path):
    prelude = away_from_checkout(ROOT / "run", tmp_path)  # Python puts a script's own folder on the path
    assert "--help" in Ranks(script, ["--help"], prelude=prelude, root=ROOT / "run").succeeds().out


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
    recipe = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/common.md").read_text("utf-8"), re.DOTALL)[-1]
    (tmp_path / "common.py").write_text("raise SystemExit('the wrong common.py')")
    finish(shell(["bash", "-ec", recipe], {"checkout": ROOT}, cwd=tmp_path))
    argv = tiny.Job("grad_cache", assets, valid=False).argv(tmp_path / "run", "--max_steps 1")
    Ranks("grad_cache.py", argv, prelude="import sys; sys.modules['common'] = None", root=tmp_path).succeeds()
    assert len(metrics(tmp_path / "run")) == 1

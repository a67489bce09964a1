"""The docs' snippets run as printed, and each method runs with nothing of this project around it."""

import ast
import dataclasses
import math
import re
import sys

import pytest
from launcher import ROOT, Ranks, finish, metrics, shell
from tiny import Job

# Each trainer, with the libraries that its method may need.
TRAINERS = {
    "grad_cache": {"torch", "numpy"},
    "gpt2_pretrain": {"torch"},
    "t5_span": {"numpy"},
    "latent_gpt2": {"torch", "numpy", "PIL", "transformers"},  # its backbone and that one's cache are transformers'
}


def snippet(name):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{name}.md").read_text("utf-8"), re.DOTALL)
    assert "assert " in code
    return code


@pytest.mark.parametrize("name", TRAINERS)
def test_the_snippet_runs(name):
    exec(snippet(name), {})


def pasted(name):
    """The method's sections under the imports that they use, and the libraries that those come from."""
    source = (ROOT / f"{name}.py").read_text("utf-8")
    sections = re.split(r"\n# -{20,} ", source)[1:]
    assert sections[0].startswith("The method")
    method = "\n".join(f"# {part}" for part in sections if part.startswith(("The method", "Drawing and reading")))
    used = {node.id for node in ast.walk(ast.parse(method)) if isinstance(node, ast.Name)}
    imports, libraries = [], set()
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            node.names = [alias for alias in node.names if (alias.asname or alias.name) in used]
            if node.names:
                imports.append(ast.unparse(node))
                libraries.add(getattr(node, "module", node.names[0].name).partition(".")[0])
    return "\n".join([*imports, method]), libraries - sys.stdlib_module_names


@pytest.mark.parametrize("name", TRAINERS)
def test_the_snippet_runs_on_the_method_pasted_alone(name, tmp_path):
    code, libraries = pasted(name)
    assert libraries <= TRAINERS[name]
    (tmp_path / f"{name}.py").write_text(code, "utf-8")
    shut_out = "import sys\nsys.modules['common'] = sys.modules['trainer_io'] = None\n"
    (tmp_path / "snippet.py").write_text(shut_out + snippet(name), "utf-8")
    finish(shell([sys.executable, "-E", "snippet.py"], cwd=tmp_path))


@pytest.mark.parametrize("name", TRAINERS)
def test_help_lists_every_flag_once_with_a_first_run_on_top(name, monkeypatch, capsys):
    trainer = __import__(name)
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        trainer.main()
    listed = re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE)
    assert listed[:4] == ["model_name_or_path", "train_data", "valid_data", "output_dir"]
    flags = [entry.name for entry in dataclasses.fields(trainer.Config) if entry.init]
    assert sorted(listed) == sorted(flags)


def test_the_three_edits_work_as_printed(assets, tmp_path):
    source = (ROOT / "gpt2_pretrain.py").read_text("utf-8")
    for diff in re.findall(r"```diff\n(.*?)```", (ROOT / "docs/editing.md").read_text("utf-8"), re.DOTALL):
        before, after = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != mark) for mark in "+-")
        assert source.count(before) == 1, before
        source = source.replace(before, after)
    (script := tmp_path / "edited.py").write_text(source, "utf-8")
    argv = Job("gpt2", assets).argv(tmp_path / "run", "--max_steps 1 --skip_above 0")
    Ranks(script, argv).succeeds()
    first, last = metrics(tmp_path / "run", "bits")
    assert first["bits"] == last["bits"] == pytest.approx(math.log2(first["perplexity"]))  # so no step was taken


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"

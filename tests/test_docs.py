"""The docs' snippets run as printed, and each method runs with nothing of this project around it."""

import ast
import re
import sys
import types

import pytest
from launcher import ROOT

TRAINERS = ["grad_cache", "gpt2_pretrain", "t5_span", "latent_gpt2"]


def snippet(name):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{name}.md").read_text("utf-8"), re.DOTALL)
    assert "assert " in code
    return code


@pytest.mark.parametrize("name", TRAINERS)
def test_the_snippet_runs(name):
    exec(snippet(name), {})


@pytest.mark.parametrize("name", TRAINERS)
def test_the_snippet_runs_on_the_method_pasted_alone(name, monkeypatch):
    source = (ROOT / f"{name}.py").read_text("utf-8")
    imports = [ast.unparse(node) for node in ast.parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)]
    sections = re.split(r"\n# -{20,} ", source)[1:]
    assert sections[0].startswith("The method")
    method = [f"# {section}" for section in sections if section.startswith("The method")]
    pasted = types.ModuleType(name)
    kept = [line for line in imports if not re.search("common|transformers", line)]
    exec("\n".join(kept + method), vars(pasted))
    monkeypatch.setitem(sys.modules, name, pasted)
    exec(snippet(name), {})


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"

"""The docs' snippets run as printed, and each method runs with nothing of this project around it."""

import ast
import dataclasses
import math
import re
import shlex
import sys

import pytest
from launcher import ROOT, Ranks, finish, metrics, shell
from tiny import Job, sentences

import common

# Each trainer, with the libraries that its method may need.
TRAINERS = {
    "grad_cache": {"torch", "numpy"},
    "gpt2_pretrain": {"torch"},
    "t5_span": {"numpy"},
    "latent_gpt2": {"torch", "numpy", "PIL", "transformers"},  # its backbone and that one's cache are transformers'
}


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def snippet(name):
    (code,) = blocks(f"docs/{name}.md", "python")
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
    for diff in blocks("docs/gpt2_pretrain.md", "diff") + blocks("docs/common.md", "diff"):
        before, after = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != mark) for mark in "+-")
        assert source.count(before) == 1, before
        source = source.replace(before, after)
    (script := tmp_path / "edited.py").write_text(source, "utf-8")
    argv = Job("gpt2", assets).argv(tmp_path / "run", "--max_steps 1 --skip_above 0")
    Ranks(script, argv).succeeds()
    first, last = metrics(tmp_path / "run", "bits")
    assert first["bits"] == last["bits"] == pytest.approx(math.log2(first["perplexity"]))  # so no step was taken


def test_the_readmes_commands_train_on_its_rows_and_its_python_loads_the_results(assets, tmp_path, monkeypatch, capsys):
    """Tiny models stand under the hub's names, and each run is cut to a step."""
    models = {"sentence-transformers/all-MiniLM-L6-v2": "bert", "google/flan-t5-small": "t5"}
    for name, stand_in in (models | {"distilbert/distilgpt2": "gpt2", "gpt2": "gpt2"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(assets / stand_in)
    for name, row in zip(("pairs.jsonl", "questions.jsonl"), blocks("README.md", "json"), strict=True):
        (tmp_path / name).write_text(row)
    (tmp_path / "book.txt").write_text("\n".join(sentences(200, 0)))
    lines = "".join(blocks("README.md", "bash")).replace("\\\n", "").splitlines()
    commands = [shlex.split(line) for line in lines if line.startswith(("python", "torchrun"))]
    assert len(commands) == 8
    for words in commands:
        ranks = int(words[2].removeprefix("--nproc_per_node=")) if words[0] == "torchrun" else 1
        script, *argv = words[words.index("--") + 1 if ranks > 1 else 1 :]
        argv += ["--max_steps", 1, "--cache_dir", "cache"] if "--train_data" in argv else []
        argv += ["--max_unk_share", 1] if script == "t5_span.py" else []  # the tiny tokenizer knows no capitals
        Ranks(script, argv, ranks, prelude=f"import os; os.chdir({str(tmp_path)!r})").succeeds()
    assert (tmp_path / "out/pixels/continuation.png").exists() and len(list(tmp_path.glob("out/*/final"))) == 5
    monkeypatch.chdir(tmp_path)
    for code in blocks("README.md", "python"):
        exec(code, {})
    assert "It was a dark night" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_command_of_a_trainer_has_valid_flags(page):
    for line in "".join(blocks(page, "bash")).replace("\\\n", "").splitlines():
        if command := re.match(rf"(?:python|torchrun .* --) ({'|'.join(TRAINERS)})\.py (.*)", line):
            assert common.parse_flags(__import__(command[1]).Config, "", shlex.split(command[2])).given


def test_no_other_page_has_python_that_is_not_run():
    assert {page.stem for page in PAGES if blocks(page, "python")} == {"README", *TRAINERS}


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            if anchor:
                headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]

"""The built-in sample, made from Python's standard library."""

import ast
import itertools
import json
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import Flags, require, say
from trainer_io.disk import atomic_folder, cache_entry


def stdlib_definitions() -> Iterator[Any]:
    """The syntax trees of the standard library's documented functions and classes."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3", "encodings", "pydoc_data"}
    for path in sorted(root.rglob("*.py")):
        if left_out.isdisjoint(path.relative_to(root).parts):
            for node in ast.parse(path.read_bytes()).body:
                for inner in [node, *node.body] if isinstance(node, ast.ClassDef) else [node]:
                    if isinstance(inner, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(inner):
                        yield inner


def prose() -> Iterator[dict[str, str]]:
    """Paragraphs of plain English from the language reference and from docstrings."""
    from pydoc_data.topics import topics

    for text in itertools.chain(topics.values(), map(ast.get_docstring, stdlib_definitions())):
        for paragraph in (" ".join(part.split()) for part in (text or "").split("\n\n")):
            paragraph = paragraph.translate(str.maketrans("‘’“”–—", "''\"\"--"))
            if len(paragraph) > 40 and re.fullmatch(r"[A-Z][a-zA-Z0-9 ,.;:'\"()-]*[.:]", paragraph):
                yield {"text": paragraph}


def data_paths(cfg: Flags, rows: Any) -> tuple[list[str], list[str]]:
    """The paths to train and evaluate on. With no --train_data they hold `rows`, with one in twenty held out."""
    if cfg.train_data:
        return cfg.train_data, cfg.valid_data
    require(not cfg.fields or cfg.valid_data or cfg.is_resuming, "--fields needs --train_data")
    say("notice: no --train_data; using the built-in sample, which is made from Python's standard library")
    with cache_entry(cfg.cache_dir, (rows.__name__, sys.version, cfg.encoding)) as folder:
        if not folder.exists():
            lines = list(dict.fromkeys(json.dumps(row) + "\n" for row in rows))
            with atomic_folder(folder) as scratch:
                (scratch / "valid.jsonl").write_text("".join(lines[::20]), cfg.encoding)
                del lines[::20]
                (scratch / "train.jsonl").write_text("".join(lines), cfg.encoding)
    return [str(folder / "train.jsonl")], cfg.valid_data or [str(folder / "valid.jsonl")]

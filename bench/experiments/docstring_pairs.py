"""A second corpus for retrievers.py: docstrings of Python's standard library as queries, and their functions' code.

python bench/experiments/docstring_pairs.py train.jsonl test.jsonl
"""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import grad_cache

ROWS, CHARACTERS = 1300, 150  # of each file; of a function's beginning, which keeps the runs short


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("train", "test"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    code_of = {row["query"]: row["positive"][:CHARACTERS] for row in grad_cache.sample_pairs()}
    lines = [json.dumps({"query": query, "positive": code}) + "\n" for query, code in code_of.items()]
    half = len(lines) // 2  # they come in the order of their modules, so the halves are about different ones
    for path, part in ((options.train, lines[:half]), (options.test, lines[half:])):
        path.write_text("".join(part[:: len(part) // ROWS][:ROWS]))


if __name__ == "__main__":
    main()

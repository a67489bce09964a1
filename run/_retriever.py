"""The command line and the start-up that search.py and mine.py share."""

import argparse
import os
from pathlib import Path

import torch
from _output import require_new
from _ranking import Encoder
from _tasks import Task, read_beir, read_pairs, survey

import common
import grad_cache
from common import require

TRAINER_FLAGS = (
    *("model_name_or_path", "pooling", "query_prefix", "document_prefix", "q_len", "d_len"),
    *("chunk_sizes", "precision", "train_data", "fields", "encoding"),
)


def read_flags(description: str | None, **defaults: object) -> tuple[argparse.Namespace, grad_cache.Config]:
    """The script's own flags, and the trainer's."""
    taken = (*TRAINER_FLAGS, "valid_data")
    epilog = "flags of grad_cache.py, by default as the model says:\n  --" + "\n  --".join(taken)
    style = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, epilog=epilog, formatter_class=style, allow_abbrev=False)
    parser.error = common.fail  # type: ignore[method-assign]
    add = parser.add_argument
    add("--beir", type=Path, help="a folder with corpus.jsonl, queries.jsonl and qrels/SPLIT.tsv")
    add("--split", default="test", help="of --beir; by default %(default)s")
    add("--mine", type=int, metavar="N", help="write training rows with N hard negatives each")
    add("--max_share", type=float, default=0.95, help="of a positive's score for a negative; 0: any")
    add("--output", type=Path, help="a new file, for the mined rows or else a TREC run")
    parser.set_defaults(**defaults)
    options, rest = parser.parse_known_args()
    cfg = common.parse_flags(grad_cache.Config, "", rest)

    require(set(cfg.given) <= set(taken), f"only training takes {sorted(set(cfg.given) - set(taken))}")
    require("model_name_or_path" in cfg.given, "name the retriever with --model_name_or_path")
    inputs = sum(map(bool, (options.beir, cfg.train_data, cfg.valid_data)))
    require(inputs == 1, "give one of --beir, --train_data and --valid_data")
    require(not (options.beir and cfg.fields), "--fields is for files of pairs; BEIR's fields are _id, title and text")
    require(0 <= options.max_share <= 1, "--max_share must be from 0 to 1")
    if options.mine is not None:
        require(0 < options.mine <= 1000, "--mine must be from 1 to 1,000")
        require(options.output, "mining needs --output, a new file for the rows")
    elif options.output:
        require(options.beir, "--output: a TREC run needs the ids of --beir")
    if options.output and int(os.environ.get("RANK", 0)) == 0:  # which is the one to write it
        require_new(options.output, is_json=bool(options.mine))
    return options, cfg


def start(options: argparse.Namespace, cfg: grad_cache.Config) -> tuple[Encoder, Task, int, dict[str, str]]:
    """Read the data, join the ranks and load the model. Also gives the corpus's size and its relevant documents."""
    config, tokenizer = grad_cache.adopt_model(cfg, full_length=True)
    task = read_beir(options.beir, options.split, cfg.encoding) if options.beir else read_pairs(cfg)
    size, relevant = survey(task)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it stalls to make a plan for each new shape
    return Encoder(cfg, config, tokenizer, common.join_ranks(cfg, tf32=False)), task, size, relevant

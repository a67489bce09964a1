"""--compile, with a backend that counts graphs and runs them as they are."""

import pytest
from launcher import checkpoint, metrics

COUNTING = """
import torch
def backend(graph, inputs, options):
    print("compiled a graph", flush=True)
    return graph.forward
compile = torch.compile
torch.compile = lambda function, **options: compile(function, backend=backend, fullgraph=True, **options)
"""


def test_compiling_changes_nothing_and_new_lengths_need_no_new_graph(job, tmp_path):
    del job.flags[6:8]  # evaluation has graphs of its own
    flags = "--max_steps 16" + " --dropout_mode agd --gradient_checkpointing" * (job.name == "gpt2")
    job.run(tmp_path / "plain", flags)
    out = job.run(tmp_path / "compiled", flags, "--compile", prelude=COUNTING).out
    # At most one for each of: with a gradient or without, padded or not, one row or more. The lengths number dozens.
    assert 0 < out.count("compiled a graph") <= 8
    losses = [[row["loss"] for row in metrics(tmp_path / name)] for name in ("plain", "compiled")]
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    assert list(checkpoint(tmp_path / "compiled")["model"]) == list(checkpoint(tmp_path / "plain")["model"])

"""--train_weights, and several paths of --valid_data, in all four trainers."""

import json

import pytest
import tiny
from launcher import assert_same_bits, gradient, metrics
from tiny import KILL, at_step

from trainer_io import splits

NOTE_DRAWS = """
import common
def noted(cfg, step, sizes, *arguments, draw=common.global_batch, **options):
    batch = draw(cfg, step, sizes, *arguments, **options)
    print("from the first", sum(index < sizes[0] for _, index in batch), flush=True)
    return batch
common.global_batch = noted
"""


def test_a_small_source_gets_its_weight_and_a_resume_is_exact(job, tmp_path):
    flags = f"--train_data {job.valid} {job.train} --train_weights 3 1 --global_batch_size 4 --save_steps 2 --resume"
    del job.flags[6:8]  # the smaller file is now trained on
    out = job.run(tmp_path / "whole", flags, prelude=NOTE_DRAWS).out
    counts = [int(line.split()[-1]) for line in out.splitlines() if line.startswith("from the first")][:4]
    assert sorted(counts) == ([0, 4, 4, 4] if job.name == "grad_cache" else [3] * 4)
    (line,) = [line for line in out.splitlines() if line.startswith(f"  {job.valid}: ")]
    assert line.endswith(f"75.0% of those drawn, {18 / int(line.split()[1]):.3g} epochs")
    job.start(tmp_path / "broken", flags, prelude=at_step(4, KILL)).is_killed()
    job.start(tmp_path / "broken", flags, "--train_weights", 1, 1).refuses("--train_weights has changed")
    job.run(tmp_path / "broken", flags)
    assert_same_bits(tmp_path / "whole", tmp_path / "broken")


def test_a_source_holds_the_examples_of_its_own_path(job, tmp_path):
    del job.flags[6:8]
    flags = "--max_steps 1" + tiny.adamw(job)
    job.run(tmp_path / "alone", flags)
    job.run(tmp_path / "mixed", flags, "--train_data", job.train, job.valid, "--train_weights", 1, 0)
    assert gradient(tmp_path / "mixed").equal(gradient(tmp_path / "alone"))


@pytest.mark.parametrize("job", ["gpt2"], indirect=True)
@pytest.mark.parametrize("weights", ["1", "1 -1", "1 nan", "nan 1", "inf 1", "0 0"])
def test_bad_weights_get_one_line(weights, job, tmp_path):
    job.start(tmp_path, f"--train_data {job.train} {job.train} --train_weights {weights}").refuses("--train_weights")


@pytest.mark.parametrize("job", ["gpt2"], indirect=True)
def test_a_source_that_gives_no_example_is_refused(job, tmp_path):
    for path, cause in ((job.valid, "is validation data"), (tiny.put(tmp_path / "a.txt", "a"), "too short")):
        job.start(tmp_path / "run", f"--train_data {path} {job.train} --train_weights 1 1").refuses(path, cause)


def test_each_validation_path_gets_the_scores_that_it_would_get_alone(job, tmp_path):
    other = tiny.put(tmp_path / f"other.set{job.train.suffix}", job.train.read_bytes())
    job.run(tmp_path / "both", "--max_steps 0 --valid_data", job.valid, other, ranks=2)
    (both,) = metrics(tmp_path / "both", "valid_loss")
    for path in (job.valid, other):
        job.run(tmp_path / path.stem, "--max_steps 0 --valid_data", path)
        (alone,) = metrics(tmp_path / path.stem, "valid_loss")
        for name in ("valid_loss", *["ndcg@10"] * (job.name == "grad_cache")):
            assert both[f"{name}/{path.stem}"] == pytest.approx(alone[name], rel=1e-5) != both[name]
    assert json.loads((tmp_path / "both/final/training.json").read_text())["step"] == 0


@pytest.mark.parametrize(
    ("paths", "endings"),
    [
        (["a.txt"], [""]),
        (["news.jsonl.gz", "code/", "wiki.test.txt"], ["", "/news", "/code", "/wiki.test"]),
        (["news/valid.txt", "code/valid.txt"], ["", "/news/valid", "/code/valid"]),
        (["news/data/valid.txt", "code/data/valid.txt"], ["", "/news/data/valid", "/code/data/valid"]),
        ([f"val_{n:06d}.bin" for n in range(99)], [""]),
        (["code.txt", *(f"web-{n:05d}-of-00020.parquet" for n in range(20))], ["", "/code", "/web"]),
        ([f"{letter}.txt" for letter in "abcdefghijklmnopq"], [""]),
    ],
)
def test_the_names_of_validation_sets(paths, endings):
    assert list(splits._named_sets(paths)) == endings

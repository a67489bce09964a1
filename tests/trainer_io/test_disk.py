"""An output folder in which a rename is a copy and a deletion of each file, and can be cut short anywhere."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from blob_storage import slow_rename
from launcher import Ranks, assert_same_bits
from tiny import Job

import common
from trainer_io import disk
from trainer_io.checkpoints import Checkpoints
from trainer_io.models import Source


class Killed(BaseException):
    pass


@pytest.mark.parametrize("name", ["best", "epochs/epoch_0001"])
def test_after_a_kill_at_any_point_a_folder_is_marked_or_whole_and_the_next_start_repairs_it(
    name, tmp_path, monkeypatch, world, refusal
):
    files = ("config.json", "model.safetensors", "1_Pooling/config.json")

    def save(folder, content):
        with disk.atomic_folder(folder) as scratch:
            (scratch / "1_Pooling").mkdir()
            for file in files:
                (scratch / file).write_text(content)

    def contents(folder):
        return {(folder / file).read_text() if (folder / file).exists() else None for file in files}

    torn = 0
    for instant in range(18):  # three renames of three files, each in two moves
        output, clock = tmp_path / str(instant), itertools.count()
        save(output / name, "old")
        (output / "metrics.jsonl").touch()

        def may_die(_, clock=clock, instant=instant):
            if next(clock) == instant:
                raise Killed

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(Path, "rename", slow_rename(may_die))
            save(output / name, "new")
        if contents(output / name) not in ({"old"}, {"new"}):
            torn += 1
            assert "cut short" in refusal(Source, common.Flags(f"{output / name}/"))
        Checkpoints(common.Flags(output_dir=str(output), resume=True), ())
        assert contents(output / name) in ({"old"}, {"new"})
        assert [path.name for path in (output / name).parent.glob(f"{Path(name).name}*")] == [Path(name).name]
    assert torn > 6


def test_a_run_that_is_killed_in_renames_ends_with_the_same_bits(assets, tmp_path):
    def kill_in(name, move):
        return f"""
import itertools, os, pathlib, signal, blob_storage
clock = itertools.count()
def may_die(source):
    if source.name == {name!r} and next(clock) == {move}:
        os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.rename = blob_storage.slow_rename(may_die)
"""

    job, flags, run = Job("pixels", assets), "--save_steps 2 --eval_steps 1 --resume", tmp_path / "run"
    job.run(tmp_path / "unbroken", flags)
    job.start(run, flags, prelude=kill_in(".step_000002.partial", 0)).is_killed()
    for name, move in (("best", 3), (".final.partial", 5)):
        job.start(run, flags, prelude=kill_in(name, move)).is_killed()
    Ranks(job.script, ["--backbone_path", run / "final", "--prompt", "a"]).refuses("incomplete", "--resume")
    job.run(run, flags)
    assert_same_bits(tmp_path / "unbroken", run)
    assert torch.load(run / "final/pixels.pt")["glyphs"] and not list(run.rglob("*.INCOMPLETE"))


def test_a_failed_write_gives_its_own_cause(tmp_path, refusal):
    def write():
        with disk.atomic_folder(tmp_path / "final"):
            json.dumps({"a": set()})

    line = refusal(write)
    assert "not JSON serializable" in line

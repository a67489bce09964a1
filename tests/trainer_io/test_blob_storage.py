"""An output folder in which a rename is a copy and a deletion of each file, and can be cut short anywhere."""

import itertools
import random
import shutil
from pathlib import Path

import pytest
import torch
from launcher import Ranks, assert_same_bits
from tiny import Job

import common


class Killed(BaseException):
    pass


def slow_rename(may_die):
    def rename(source, target):
        files = sorted(path for path in source.rglob("*") if path.is_file())
        random.Random(target.name).shuffle(files)
        for file in files:
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            may_die(source)
            shutil.copyfile(file, copy)
            may_die(source)
            file.unlink()
        shutil.rmtree(source)
        return target

    return rename


@pytest.mark.parametrize("name", ["best", "epochs/epoch_0001"])
def test_after_a_kill_at_any_point_a_folder_is_marked_or_whole_and_the_next_start_mends_it(
    name, tmp_path, monkeypatch, world, refusal
):
    files = ("config.json", "model.safetensors", "1_Pooling/config.json")

    def save(folder, content):
        with common.whole_folder(folder) as scratch:
            (scratch / "1_Pooling").mkdir()
            for file in files:
                (scratch / file).write_text(content)

    def contents(folder):
        return {(folder / file).read_text() if (folder / file).exists() else None for file in files}

    torn = 0
    for instant in range(18):  # three renames of three files, each in two moves
        output, clock = tmp_path / str(instant), itertools.count()
        save(output / name, "old")
        (output / "run.json").write_text("{}")

        def may_die(_, clock=clock, instant=instant):
            if next(clock) == instant:
                raise Killed

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(Path, "rename", slow_rename(may_die))
            save(output / name, "new")
        if contents(output / name) not in ({"old"}, {"new"}):
            torn += 1
            assert "cut short" in refusal(common.load_config, common.Flags(f"{output / name}/"))
        common.Checkpoints(common.Flags(output_dir=str(output), resume=True), world, (), None)
        assert contents(output / name) in ({"old"}, {"new"})
        assert [path.name for path in (output / name).parent.glob(f"{Path(name).name}*")] == [Path(name).name]
    assert torn > 6


def test_a_run_that_is_killed_in_renames_ends_with_the_same_bits(assets, tmp_path):
    def kill_in(name, move):
        return f"""
import itertools, os, pathlib, signal, test_blob_storage
clock = itertools.count()
def may_die(source):
    if source.name == {name!r} and next(clock) == {move}:
        os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.rename = test_blob_storage.slow_rename(may_die)
"""

    job, flags, run = Job("pixels", assets), "--save_steps 2 --eval_steps 1 --resume", tmp_path / "run"
    job.run(tmp_path / "unbroken", flags)
    job.start(run, flags, prelude=kill_in(".step_000002.partial", 0)).is_killed()
    assert common.Flags(output_dir=str(run), resume=True).begun_in == common.FORMAT  # its settings are recalled
    for name, move in (("best", 3), (".final.partial", 5)):
        job.start(run, flags, prelude=kill_in(name, move)).is_killed()
    Ranks(job.script, ["--backbone_path", run / "final", "--prompt", "a"]).refuses("incomplete", "--resume")
    job.run(run, flags)
    assert_same_bits(tmp_path / "unbroken", run)
    assert torch.load(run / "final/pixels.pt")["glyphs"] and not list(run.rglob("*.INCOMPLETE"))

import os
import subprocess

import pytest
import tiny
import torch
import torch.distributed as dist
from launcher import ROOT

import common

torch.set_num_threads(1)

RELEASES = {
    1: "76ea74183aaba405f0dce6f7577e51846eb2aa48",
    2: "76e5726a9c512d2e00a4cc2fd73dde9d24e4ca7b",
    3: "7f9bcb4e1d996c58c5eb7d5d198bab8487009957",
}  # by the format that each stored


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    tiny.build(folder)
    return folder


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    """By format, a folder with the files of each released commit."""
    folders = {}
    for number, commit in RELEASES.items():
        try:
            archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
        except (FileNotFoundError, subprocess.CalledProcessError):
            leave = pytest.fail if os.environ.get("REQUIRE_RELEASE") else pytest.skip
            leave(f"git cannot read the released commit {commit[:7]}; use a full clone, or `git fetch --unshallow`")
        folders[number] = tmp_path_factory.mktemp("release")
        subprocess.run(["tar", "-xf", "-"], cwd=folders[number], input=archive, check=True)
    return folders


@pytest.fixture(params=tiny.JOBS)
def job(request, assets):
    return tiny.Job(request.param, assets)


@pytest.fixture
def world():
    """A group of one, in this process."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield common.World(0, 1, torch.device("cpu"), torch.float32)
    dist.destroy_process_group()


@pytest.fixture
def refusal(capsys):
    """Calls a function that has to refuse, and returns its one line."""

    def call(function, *arguments, **keywords):
        with pytest.raises(SystemExit) as leaving:
            function(*arguments, **keywords)
        (line,) = capsys.readouterr().err.splitlines()
        assert leaving.value.code == 2
        return line

    return call

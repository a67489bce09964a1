import pytest
import tiny
import torch
import torch.distributed as dist

import common

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    tiny.build(folder)
    return folder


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

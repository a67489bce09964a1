import numpy as np
import pytest

from trainer_io.cache import Cache
from trainer_io.fields import Columns
from trainer_io.splits import Split


def cache(folder, lengths=(3, 5)):
    (folder / "a.txt").exists() or (folder / "a.txt").touch()
    arrays = (np.arange(length) for length in lengths)
    return Cache(
        str(folder / "cache"), Split("", [[folder / "a.txt"]]), "key", np.int32, [arrays], Columns([], "utf-8"), {}
    )


@pytest.mark.parametrize("name", ["values", "offsets"])
@pytest.mark.parametrize("damage", [lambda data: data[:-8], lambda data: data[:8] + b"\1" + data[9:]])
def test_a_damaged_cache_is_noticed(name, damage, tmp_path, refusal):
    cache(tmp_path)
    (path,) = tmp_path.glob(f"cache/*/{name}")
    path.write_bytes(damage(path.read_bytes()))
    assert "is damaged" in refusal(cache, tmp_path)


def test_a_finished_cache_is_used_without_writing(tmp_path):
    digest = cache(tmp_path).digest
    (lock,) = tmp_path.glob("cache/*.lock")
    lock.unlink()
    lock.mkdir()  # not even root can open this to write
    assert cache(tmp_path).digest == digest


def test_slow_preparation_shows_progress(tmp_path, capsys, monkeypatch):
    clock = iter(range(0, 10**6, 4))
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    cache(tmp_path, [1] * 20)
    assert "prepared | 20" in capsys.readouterr().out

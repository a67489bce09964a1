"""What a GPU would meet in a step, seen without one: the real `main` runs on meta tensors, under watch."""

import importlib
import itertools
import sys
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from tiny import Job
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import common

aten = torch.ops.aten


class Watch(TorchDispatchMode):
    """`events` gets a w where the host waits for the device, and an m for a matrix product. A mix of devices fails.

    The test adds a | as a step begins, and a b as a batch is drawn.
    """

    events = ""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_device = any(tensor.is_meta for tensor in tensors)
        if operation is aten._local_scalar_dense.default and on_device:
            self.events += "w"
            return 1.0 if args[0].is_floating_point() else 1
        if operation is aten.equal.default and on_device:
            self.events += "w"
            return True
        if operation is aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            self.events += "" if kwargs.get("non_blocking") and not on_device else "w"
            if on_device:
                return torch.ones(args[0].shape, dtype=args[0].dtype)
        elif on_device and "|" in self.events:
            assert all(tensor.is_meta or tensor.ndim == 0 for tensor in tensors), f"{operation} mixes devices"
        self.events += "m" if operation in (aten.mm.default, aten.addmm.default) else ""
        return operation(*args, **kwargs)


class Unreplicated(torch.nn.Module):
    no_sync = nullcontext

    def __init__(self, module, *_):
        super().__init__()
        self.module, self.forward = module, module.forward


@pytest.mark.parametrize(
    ("name", "flags", "waits"),
    [
        ("grad_cache", "--matryoshka_dims 8", 3),
        ("grad_cache", "--chunk_sizes -1 --pooling last", 3),
        ("gpt2", "--dropout_mode agd --gen_steps 1", 4),
        ("t5", "", 3),
        ("t5", "--optimizer adamw_rms", 4),
        ("pixels", "--head columns --optim adamw", 3),
        ("pixels", "--head mixture --binary", 3),
    ],
)
def test_the_host_waits_only_at_a_steps_end_with_the_next_batch_ready(
    name, flags, waits, assets, tmp_path, monkeypatch
):
    job, watch = Job(name, assets, valid=False), Watch()

    def noting(letter, function):
        def noted(*arguments, **keywords):
            watch.events += letter
            if watch.events.count("|") == 3:
                raise StopIteration
            return function(*arguments, **keywords)

        return noted

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    monkeypatch.setattr(common, "join_ranks", lambda *_, **__: common.World(0, 2, torch.device("meta"), torch.float32))
    monkeypatch.setattr(common, "seed_step", noting("|", common.seed_step))
    monkeypatch.setattr(common, "global_batch", noting("b", common.global_batch))
    monkeypatch.setattr(common.signal, "signal", lambda *_: None)
    monkeypatch.setattr(common.StopFlag, "on_any_rank", lambda *a, ask=common.StopFlag.on_any_rank: not ask(*a))
    monkeypatch.setattr(common, "replicate", Unreplicated)
    monkeypatch.setattr(dist, "broadcast_object_list", lambda _: None)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it knows no meta device
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda _: None)
    monkeypatch.setitem(common.TILE_LOGITS, "meta", 6000)
    monkeypatch.setitem(common.SLICE_LOGITS, "meta", 3000)
    monkeypatch.setattr(sys, "argv", [name, *map(str, job.argv(tmp_path, flags))])
    try:
        with watch, pytest.raises(StopIteration):
            importlib.import_module(job.script.removesuffix(".py")).main()
    finally:
        dist.destroy_process_group()
    second_step = watch.events.split("|")[2]
    assert [letter for letter, _ in itertools.groupby(second_step)] == ["m", "b", "w"]
    assert second_step.count("w") == waits

"""Make torch's meta device, whose tensors hold no data, allocate what a GPU would."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

# ---------------------------------------------------------------- Kernels that CUDA fuses


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """As in ATen's attention.cpp. Neither fused kernel keeps the scores, or a mask for their dropout."""
    if mask is None and query.dtype != torch.float32:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout, is_causal)[0]
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, query.new_full((), -torch.inf))
        length = mask.shape[-1]
        if length % 8:  # the kernel needs aligned rows
            mask = F.pad(mask, (0, -length % 8))[..., :length]
        mask = mask.expand(*query.shape[:3], length)
    return aten._scaled_dot_product_efficient_attention(query, key, value, mask, True, dropout, is_causal)[0]


def dropout(x: Tensor, rate: float, is_training: bool) -> Tensor:
    """The fused kernel keeps a mask of one byte a feature."""
    return aten.native_dropout(x, rate, True)[0] if is_training and rate else x


def rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """The fused kernel keeps only its input and a statistic of each row, as that of layer_norm does."""
    return aten.native_layer_norm(x, shape, weight, None, eps or 0.0)[0]


FUSED: dict[str, Callable[..., Tensor]] = {
    "scaled_dot_product_attention": attention,
    "dropout": dropout,
    "rms_norm": rms_norm,
}

# ---------------------------------------------------------------- Autocast


def autocast_list(name: str) -> list[str]:
    """The operations in one of CUDA's lists, read from the header that torch is built with."""
    header = Path(torch.__file__).with_name("include").joinpath("ATen", "autocast_mode.h").read_text()
    macro = header.split(f"#define AT_FORALL_{name}(_)")[1].split("\n\n")[0]
    return [operation.replace(", ", ".") for operation in re.findall(r" _\((.+)\)", macro)]


class Autocast(torch.autocast):
    """torch has no autocast for meta tensors. The CPU's holds its state, which activation checkpointing restores."""

    def __init__(self, device_type: str, *arguments: Any, **options: Any) -> None:
        super().__init__("cpu", *arguments, **options)


class Casts:
    """What autocast does around an operation. Its copies of the weights last until the outermost block ends."""

    def __init__(self) -> None:
        self.copies: dict[Tensor, Tensor] = {}

    def to_half(self, tensor: Tensor) -> Tensor:
        half = torch.get_autocast_dtype("cpu")
        if not (tensor.is_leaf and tensor.requires_grad):
            return tensor.to(half) if tensor.is_floating_point() else tensor
        if tensor not in self.copies:
            with torch.enable_grad():  # a later use may need the gradient
                self.copies[tensor] = tensor.to(half)
        return self.copies[tensor]

    @staticmethod
    def to_float(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.is_floating_point() else tensor

    @staticmethod
    def around(kernel: Callable[..., Any], cast: Callable[[Tensor], Tensor] | None) -> Callable[..., Any]:
        def run(*arguments: Any, **options: Any) -> Any:
            if cast is None or not torch.is_autocast_enabled("cpu"):
                return kernel(*arguments, **options)
            arguments = tree_map_only(Tensor, cast, arguments)
            with torch.autocast("cpu", enabled=False):
                return kernel(*arguments, **options)

        return run


@contextmanager
def cuda_kernels() -> Iterator[None]:
    """They go into torch's dispatcher, ahead of autograd, which is where autocast sits on a GPU."""
    casts = Casts()
    policies = dict.fromkeys(autocast_list("LOWER_PRECISION_FP"), casts.to_half)
    policies |= dict.fromkeys(autocast_list("FP32") + autocast_list("FP32_SET_OPT_DTYPE"), casts.to_float)
    keys = (
        torch.DispatchKeySet(torch.DispatchKey.AutogradMeta).add(torch.DispatchKey.Meta).add(torch.DispatchKey.Python)
    )
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch("torch.autocast", Autocast),
        patch("torch.clear_autocast_cache", casts.copies.clear),
    ):
        for name in policies | FUSED:
            stock = partial(torch.library.get_kernel(f"aten::{name}", "AutogradMeta").call_boxed, keys)
            library.impl(name, casts.around(FUSED.get(name, stock), policies.get(name)), "AutogradMeta")
        yield


# ---------------------------------------------------------------- The device


class Answers(TorchDispatchMode):
    """When the host reads a value from the device, it gets a 1."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype).item()
        if operation is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        if operation is aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            return args[0]
        return operation(*args, **kwargs)


class KnownShapes(TorchDispatchMode):
    """torch works out the shape of a meta result in Python, which is slow, and layers repeat the same questions."""

    def __init__(self) -> None:
        super().__init__()
        self.results: dict[str, Any] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        on_device = not types and {leaf.is_meta for leaf in leaves if torch.is_tensor(leaf)} == {True}
        reuses_storage = operation.is_view or operation._schema.is_mutable or "unsafe" in operation.name()
        if reuses_storage or not on_device or operation.namespace != "aten":
            return operation(*args, **kwargs)
        layouts = [(leaf.shape, leaf.stride(), leaf.dtype) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        key = str((operation, list(kwargs), layouts))
        if key not in self.results:
            self.results[key] = operation(*args, **kwargs)
        return tree_map_only(Tensor, lambda like: like.new_empty_strided(like.shape, like.stride()), self.results[key])


@contextmanager
def meta_gpu(ranks: int) -> Iterator[torch.device]:
    """The device of rank 0 of `ranks`. DDP and FSDP allocate as usual, and send nothing."""
    register, scaler = DistributedDataParallel.register_comm_hook, torch.amp.GradScaler(enabled=False)
    streams = SimpleNamespace(**vars(torch.cpu) | {"current_device": lambda: None})
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with (
            cuda_kernels(),
            KnownShapes(),
            Answers(),
            patch.object(DistributedDataParallel, "register_comm_hook", lambda ddp, *_: register(ddp, None, noop_hook)),
            patch("torch.amp.GradScaler", return_value=scaler),  # it holds only a few numbers
            patch("torch.meta", streams, create=True),  # FSDP asks a device's module for streams
            # These checks need data, or a real device.
            patch("torch.nn.parallel.distributed._verify_param_shape_across_processes"),
            patch.object(dist.Logger, "set_runtime_stats_and_log"),
            patch.object(FSDPParamGroup, "_validate_no_meta_params"),
            patch.object(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda _: None),
        ):
            yield torch.device("meta")
    finally:
        dist.destroy_process_group()

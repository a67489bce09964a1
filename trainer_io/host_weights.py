"""Start a model that is too large for memory: rank 0 builds it in mapped files, and sends each rank its shards."""

import ctypes
import os
import platform
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from common import or_fail


def kept_in_files(folder: str) -> Any:
    """While this context is open, each new weight moves into a mapped file, which goes when the weight does."""
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or transformers' threads would read ahead, into memory
    problem = f"--cache_dir {folder} must be writable, with room for the weights"
    with or_fail(OSError, problem):
        os.makedirs(os.path.expanduser(folder), exist_ok=True)

    def move(_: nn.Module, __: str, weight: Tensor) -> None:
        if weight.is_meta or not weight.numel() or weight.untyped_storage().filename:
            return
        with or_fail(OSError, problem), tempfile.NamedTemporaryFile(dir=os.path.expanduser(folder)) as file:
            file.write(weight.detach().contiguous().view(-1).view(torch.uint8).numpy().data)  # a full disk shows here
            file.flush()
            mapped = torch.from_file(file.name, shared=True, size=weight.numel(), dtype=weight.dtype)
        weight.data = mapped.view_as(weight)
        if platform.libc_ver()[0] == "glibc":  # it would keep the memory of most of the weights that were moved
            ctypes.CDLL(None).malloc_trim(0)

    return nn.modules.module.register_module_parameter_registration_hook(move)


@torch.no_grad()
def fill_shards(sharded: nn.Module, host: Any, device: torch.device) -> None:
    """Fill a model on the meta device from its twin `host`, which rank 0 alone has."""
    values = dict([*host.named_parameters(), *host.named_buffers()]) if host else {}
    sharded.to_empty(device=device)
    for name, tensor in [*sharded.named_parameters(), *sharded.named_buffers()]:
        whole = values[name].to(device) if host else torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        if isinstance(tensor, DTensor):
            whole = distribute_tensor(whole, tensor.device_mesh, tensor.placements)
        else:
            dist.broadcast(whole, src=0)
        tensor.copy_(whole)

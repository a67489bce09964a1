"""Count the bytes that meta tensors would hold, and say what they are at the peak."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@dataclass(eq=False)
class Block:
    """A storage, which any number of views may share."""

    origin: str  # the operation that made it, with the shape and type of its result
    kind: str = "activations"  # which takes in all that is temporary
    size: int = 0


class Ledger(TorchDispatchMode):
    """Notes every change in the size of a storage. What a storage is for often shows only later, so sums come last."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks: dict[int, Block] = {}  # those alive, by the id of their storage
        self.changes: list[tuple[Block, int]] = []
        self.start = 0  # no peak before this change counts

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """FSDP frees a gathered weight by resizing its storage, which is no operation, and so needs its own hook."""
        resize = torch.UntypedStorage.resize_

        def noted(storage: torch.UntypedStorage, size: int) -> Any:
            self.resize(id(storage), size)
            return resize(storage, size)

        with self, patch.object(torch.UntypedStorage, "resize_", noted):
            yield

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back here with this rank's shards
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is Tensor and tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self.blocks:
                    self.blocks[id(storage)] = Block(f"{operation.__name__} {list(tensor.shape)} {tensor.dtype}")
                    weakref.finalize(storage, self.free, id(storage))
                self.resize(id(storage), storage.nbytes())
        return result

    def resize(self, key: int, size: int) -> None:
        block = self.blocks[key]
        if size != block.size:
            self.changes.append((block, size - block.size))
            block.size = size

    def free(self, key: int) -> None:
        self.resize(key, 0)
        del self.blocks[key]

    def mark(self, kind: str, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
            if torch.is_tensor(local) and local.is_meta:
                self.blocks[id(local.untyped_storage())].kind = kind

    def watch(self, optimizers: list[Any]) -> None:
        """Call before the first step, and after each, to sort the blocks into kinds."""
        trained = [weight for one in optimizers for group in one.param_groups for weight in group["params"]]
        if not self.start:
            self.start = len(self.changes)
            for block in list(self.blocks.values()):
                block.kind = "weights"
            for weight in trained:
                weight.register_post_accumulate_grad_hook(lambda weight: self.mark("gradients", [weight.grad]))
        self.mark("gradients", (weight.grad for weight in trained))
        self.mark("optimiser state", tree_leaves([list(one.state.values()) for one in optimizers]))

    def at_peak(self) -> Counter[Block]:
        """The bytes of each block at the moment when their sum was greatest."""
        totals = np.cumsum([change for _, change in self.changes])
        peak = self.start + int(totals[self.start :].argmax())
        sizes = Counter[Block]()
        for block, change in self.changes[: peak + 1]:
            sizes[block] += change
        return +sizes

"""Sends a live site's state to one that is behind, as a checkpoint transport of torchft's.

torchft's own transport over a process group pays a round trip for each tensor, and holds them all
in memory. Here the receiver asks for all the tensors at once, and can take them into files.
"""

import pickle
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from scrimp._pages import release_mapped
from scrimp._torch_private import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from scrimp.distributed._local.store import Store
from scrimp.optim import _shards

# The outline's length and its bytes have the first two tags.
_FIRST_TENSOR_TAG = 2


@dataclass(frozen=True)
class _Layout:
    """Stands for a tensor in the state's outline. For a DTensor it describes the local shard."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    sharding: dict[str, Any] | None

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        own, sharding = _shards.local(tensor), None
        if _shards.is_dtensor(tensor):
            sharding = {"device_mesh": tensor.device_mesh, "placements": tensor.placements}
            sharding |= {"shape": tensor.shape, "stride": tensor.stride()}
        return cls(own.shape, torch.empty_like(own, device="meta").stride(), own.dtype, sharding)

    def flatten(self, tensor: Tensor) -> Tensor:
        own = _shards.local(tensor).detach().cpu()
        dense = own if own.stride() == self.strides else own.clone()
        return dense.as_strided((dense.numel(),), (1,))

    def unflatten(self, flat: Tensor) -> Tensor:
        own = flat.as_strided(self.shape, self.strides)
        if self.sharding is None:
            return own
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(own, **self.sharding)


class Transport:
    def __init__(self, group: Any) -> None:
        self._group = group
        self.store = Store(None, torch.device("cpu"))
        """Where the tensors arrive. It has to be on the CPU."""

    def send_checkpoint(
        self, dst_ranks: list[int], step: int, state_dict: Any, timeout: timedelta
    ) -> None:
        leaves, outline = tree_leaves(state_dict), tree_map_only(Tensor, _Layout.of, state_dict)
        pickled = torch.frombuffer(bytearray(pickle.dumps(outline)), dtype=torch.uint8)
        self._send(torch.tensor([len(pickled)], device="cpu"), dst_ranks, 0, timeout)
        self._send(pickled, dst_ranks, 1, timeout)
        for place, layout in _layouts(tree_leaves(outline)).items():
            flat = layout.flatten(leaves[place])
            self._send(flat, dst_ranks, _FIRST_TENSOR_TAG + place, timeout)
            release_mapped(flat)

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._receive(length, src_rank, 0).wait(timeout)
        pickled = bytearray(int(length))
        self._receive(torch.frombuffer(pickled, dtype=torch.uint8), src_rank, 1).wait(timeout)
        leaves, tree = tree_flatten(pickle.loads(pickled))
        layouts = _layouts(leaves)
        flats = self.store.zeros([(each.shape.numel(), each.dtype) for each in layouts.values()])
        pairs = list(zip(layouts, flats, strict=True))
        works = [self._receive(flat, src_rank, _FIRST_TENSOR_TAG + place) for place, flat in pairs]
        for (place, flat), work in zip(pairs, works, strict=True):
            work.wait(timeout)
            self.store.release()
            leaves[place] = layouts[place].unflatten(flat)
        return tree_unflatten(leaves, tree)

    def metadata(self) -> str:
        """What a receiver has to know beforehand, which is nothing."""
        return ""

    def disallow_checkpoint(self) -> None:
        """The state has been sent by the time that `send_checkpoint` returns."""

    def shutdown(self, wait: bool = True) -> None:
        """The process group is the manager's."""

    def _send(self, flat: Tensor, ranks: list[int], tag: int, timeout: timedelta) -> None:
        for work in [self._group.send([flat.view(torch.uint8)], rank, tag) for rank in ranks]:
            work.wait(timeout)

    def _receive(self, flat: Tensor, rank: int, tag: int) -> Any:
        return self._group.recv([flat.view(torch.uint8)], rank, tag)


def _layouts(leaves: list[Any]) -> dict[int, _Layout]:
    return {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, _Layout)}

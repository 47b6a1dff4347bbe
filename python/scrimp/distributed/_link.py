"""The collectives of one process group. All start on the caller's thread, in program order."""

import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from scrimp import _torch_private
from scrimp._torch_private import parallel as _private

# torch 2.13 renamed it, and warns about the name that 2.11 has.
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class Link:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise RuntimeError(
                "torch.distributed is not initialised; call torch.distributed.init_process_group() "
                "first, and start the script with torchrun (one rank is enough)"
            )
        if isinstance(group, dist.device_mesh.DeviceMesh):
            raise TypeError("process_group is a DeviceMesh; pass its get_group(), or use mesh=")
        self.group = group
        self.rank = dist.get_rank(group)
        if self.rank < 0:
            raise ValueError(f"rank {dist.get_rank()} is not in the process_group that it passed")
        self.world_size = dist.get_world_size(group)
        self.ranks = tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
        self.backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self.bytes_sent = 0
        self.seconds_waited = 0.0
        self.counts_waits = True

    def use_own_group(self, device: torch.device) -> None:
        """Moves to a new group, whose order no one else's collectives disturb."""
        group = self.group or dist.group.WORLD
        timeout = _torch_private.group_timeout(group, device)
        is_subgroup = self.ranks != tuple(range(dist.get_world_size()))
        if is_subgroup:
            # The ranks outside take no part, so the name has to come out alike without them.
            counts = self.gather_texts(str(_private.groups_joined()), device)
            for _ in range(max(map(int, counts)) - _private.groups_joined()):
                dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)
        order: dict[str, Any] = (
            {} if list(self.ranks) == sorted(self.ranks) else {"sort_ranks": False}
        )
        self.group = dist.new_group(
            list(self.ranks),
            timeout,
            dist.get_backend_config(group),
            use_local_synchronization=is_subgroup,
            **order,
        )

    def total(self, tensor: Tensor) -> Tensor:
        """Sums over the ranks, in place."""
        self.bytes_sent += 2 * (self.world_size - 1) * tensor.nbytes // self.world_size
        if tensor.numel() > 0:
            self.wait(dist.all_reduce(tensor, group=self.group, async_op=True))
        return tensor

    def start_all_to_all(self, received: Tensor, sent: Tensor) -> Any:
        """Sends row r of `sent` to rank r, and fills row r of `received` from it."""
        self.bytes_sent += (self.world_size - 1) * sent[0].nbytes
        return dist.all_to_all_single(received, sent, group=self.group, async_op=True)

    def start_all_gather(self, gathered: Tensor, own: Tensor) -> Any:
        """Fills row r of `gathered` with rank r's `own`."""
        self.bytes_sent += (self.world_size - 1) * own.nbytes
        return _all_gather(gathered.view(-1), own, group=self.group, async_op=True)

    def wait(self, work: Any) -> None:
        """Orders later work after a collective. NCCL makes the stream wait, and not the host."""
        start = time.perf_counter()
        work.wait()
        if self.counts_waits:
            self.seconds_waited += time.perf_counter() - start

    def broadcast(self, tensor: Tensor) -> None:
        """Copies the group's first rank's contiguous tensor to all. As bytes: any dtype will do."""
        if tensor.numel() > 0:
            dist.broadcast(tensor.view(-1).view(torch.uint8), group=self.group, group_src=0)

    def largest(self, values: bytes, device: torch.device) -> bytes:
        """Byte by byte, the largest over all ranks."""
        tensor = self._small_tensor(values, device)
        self.bytes_sent += 2 * (self.world_size - 1) * len(values) // self.world_size
        self.wait(dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group, async_op=True))
        return bytes(tensor.tolist())

    def add_numbers(self, values: Sequence[float], device: torch.device) -> list[float]:
        """Each value's sum over the ranks."""
        tensor = self._placed(torch.tensor(values, dtype=torch.float64, device="cpu"), device)
        return list(self.total(tensor).tolist())

    def gather_texts(self, text: str, device: torch.device) -> list[str]:
        """Each rank's text. torch's all_gather_object would need NumPy."""
        own = text.encode()
        # No less than the longest: each byte of it is the largest of its place.
        room = int.from_bytes(self.largest((len(own) + 1).to_bytes(4, "big"), device), "big")
        padded = self._small_tensor(own.ljust(room, b"\0"), device)
        texts = padded.new_empty(self.world_size, room)
        self.wait(self.start_all_gather(texts, padded))
        return [bytes(row).rstrip(b"\0").decode() for row in texts.tolist()]

    def _small_tensor(self, values: bytes, device: torch.device) -> Tensor:
        return self._placed(torch.frombuffer(bytearray(values), dtype=torch.uint8), device)

    def _placed(self, tensor: Tensor, device: torch.device) -> Tensor:
        if "cpu" in self.backends:
            return tensor
        return tensor.to(device if device.type == "cuda" else "cuda")

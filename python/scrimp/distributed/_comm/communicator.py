"""The collectives that scrimp uses, and the agreement that turns one rank's fault into everyone's.

A rank that raised by itself would leave the others waiting in their next collective. So whatever
can fail on one rank alone runs inside `agreeing`, which ends in one small all-reduce.
"""

import hashlib
import json
import math
import threading
import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_DIGEST_BYTES = 8
_COMPLEMENT = bytes(range(255, -1, -1))


class Communicator(ABC):
    """A fixed set of ranks, and this rank's count of its traffic with them.

    Every rank must start the same collectives in the same order. Two threads would take turns
    differently on each rank, so while it `is_lent`, only the work `in_background` may start any. A
    `start_` method returns work, which goes to `wait` before the tensors are used again. When the
    members change, make a new communicator.
    """

    def __init__(
        self, rank: int, ranks: Sequence[int], backends: Mapping[str, str], device: torch.device
    ) -> None:
        """`ranks` are global, `backends` is by device type, and `device` holds the model."""
        self.rank, self.size, self.ranks = rank, len(ranks), tuple(ranks)
        self.backends, self.device = backends, device
        self.bytes_sent, self.seconds_waited = 0, 0.0
        self.is_lent = False
        """Whether background work has been started, and not yet waited for."""
        self._background_thread: threading.Thread | None = None
        self.gathers_directly = False
        """Whether an all-gather goes straight to each rank. gloo's ring has a delay for each."""

    @abstractmethod
    def _all_reduce(self, tensor: Tensor, op: Any) -> Any: ...

    @abstractmethod
    def _all_to_all(self, received: Tensor, sent: Tensor, *lengths: list[int]) -> Any:
        """Flat tensors come with two lists: the lengths received from each rank, and those sent."""

    @abstractmethod
    def _all_gather(self, gathered: Tensor, own: Tensor) -> Any: ...

    @abstractmethod
    def _broadcast(self, tensor: Tensor) -> None: ...

    @abstractmethod
    def isolate(self, backend: str | None = None, members: Sequence[int] | None = None) -> None:
        """Moves to connections of its own, so that no one else's collectives can cross ours.

        With `members`, all ranks still call it, and each goes on with only the ranks that it names.
        """

    @property
    def waits_on_stream(self) -> bool:
        """Whether `wait`, for the model's tensors, holds up only a stream, as it does with NCCL."""
        return self.backends.get(self.device.type, "").startswith("nccl")

    @property
    def has_host_messages(self) -> bool:
        return "cpu" in self.backends

    @property
    def control_device(self) -> torch.device:
        """Where small messages lie. That is the CPU, if the ranks can communicate from there."""
        if self.has_host_messages:
            return torch.device("cpu")
        return self.device if self.device.type == "cuda" else torch.device("cuda")

    def broadcast(self, tensor: Tensor) -> None:
        """Copies the first rank's contiguous tensor, of any dtype, to all. It is not counted."""
        self._begin(0)
        self._broadcast(tensor)

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """Reduces in place, and returns the tensor."""
        if tensor.numel() > 0:
            self.wait(self.start_all_reduce(tensor, op))
        return tensor

    def start_all_reduce(self, tensor: Tensor, op: Any) -> Any:
        self._begin(2 * (self.size - 1) * tensor.nbytes // self.size)
        return self._all_reduce(tensor, op)

    def start_all_to_all(self, received: Tensor, sent: Tensor) -> Any:
        """Sends row r of `sent` to rank r, and fills row r of `received` from it."""
        self._begin((self.size - 1) * sent.nbytes // self.size)
        return self._all_to_all(received, sent)

    def start_all_gather(self, gathered: Tensor, own: Tensor) -> Any:
        """Fills row r of `gathered` with rank r's `own`."""
        self._begin((self.size - 1) * own.nbytes)
        if self.gathers_directly:
            return self._all_to_all(gathered, own.repeat(self.size, 1))
        return self._all_gather(gathered, own)

    def start_uneven_all_to_all(self, received: Tensor, sent: Tensor, lengths: list[int]) -> Any:
        """`start_all_to_all`, where `sent` is flat and has `lengths[r]` bytes for rank r."""
        self._begin(sent.nbytes - lengths[self.rank])
        return self._all_to_all(received.view(-1), sent, [lengths[self.rank]] * self.size, lengths)

    def start_uneven_all_gather(self, gathered: Tensor, own: Tensor, lengths: list[int]) -> Any:
        """`start_all_gather`, where `gathered` is flat and gets `lengths[r]` bytes from rank r."""
        self._begin((self.size - 1) * own.nbytes)
        # Gloo's all-gather needs equal lengths.
        return self._all_to_all(gathered, own.repeat(self.size), lengths, [len(own)] * self.size)

    def _begin(self, bytes_to_send: int) -> None:
        # It raises even if the work happens to have ended, so that no test passes by luck.
        if self.is_lent and not self._is_in_background:
            raise RuntimeError(
                "a collective was started before the exchange in the background had been waited "
                "for. This is a bug in scrimp; until it is fixed, call flush() first"
            )
        self.bytes_sent += bytes_to_send

    @property
    def _is_in_background(self) -> bool:
        return self._background_thread is threading.current_thread()

    def finishes_within(self, work: Any, seconds: float) -> bool:
        """Waits no longer than that, and leaves `work` running."""
        deadline = time.perf_counter() + seconds
        with self.waiting():
            while work is not None and not work.is_completed():
                if time.perf_counter() >= deadline:
                    return False
                time.sleep(1e-4)
        return True

    def wait(self, work: Any) -> None:
        """Orders later work after `work`."""
        if work is not None:
            with self.waiting():
                work.wait()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Adds the time in this block to `seconds_waited`."""
        start = time.perf_counter()
        yield
        if not self._is_in_background:
            self.seconds_waited += time.perf_counter() - start

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Waits inside this block hold up no training, so `seconds_waited` leaves them out."""
        self._background_thread = threading.current_thread()
        try:
            yield
        finally:
            self._background_thread = None

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, as JSON carries it. torch's all_gather_object would need NumPy."""
        text, device = json.dumps(value).encode(), self.control_device
        room = int(self.all_reduce(torch.tensor(len(text), device=device), dist.ReduceOp.MAX))
        texts = _as_tensor(text.ljust(room), device).repeat(self.size, 1)
        self.wait(self.start_all_gather(texts, texts[0].clone()))
        return [json.loads(bytes(row)) for row in texts.tolist()]

    @contextmanager
    def agreeing(self, *facts: str) -> Iterator[list[str]]:
        """Raises on every rank if the block raises on any, or if the ranks' facts differ.

        The block can add facts to the list that this yields.
        """
        with agreeing([self], facts) as stated:
            yield stated


class NullCommunicator(Communicator):
    """The first of `size` ranks, with nobody else there. One of these is a lone process."""

    def __init__(self, device: torch.device, size: int = 1) -> None:
        super().__init__(0, range(size), dict.fromkeys(("cpu", device.type), "none"), device)

    def _nothing(self, *_: Any, **__: Any) -> None:
        pass

    _all_reduce = _all_to_all = _all_gather = _broadcast = isolate = _nothing

    def gather(self, value: Any) -> list[Any]:
        return [value]


@contextmanager
def agreeing(
    comms: Sequence[Communicator], facts: Sequence[str], common_facts: Sequence[str] = ()
) -> Iterator[list[str]]:
    stated, error = list(facts), None
    try:
        yield stated
    except Exception as caught:
        error = caught
    agree(comms, stated, error, common_facts=common_facts)


def agree(
    comms: Sequence[Communicator],
    facts: Sequence[str],
    error: Exception | None = None,
    flags: bytes = b"",
    *,
    common_facts: Sequence[str] = (),
    readings: Tensor | None = None,
) -> tuple[bytes, bool, list[float]]:
    """Raises on every rank if any has an `error`, or if facts differ.

    `comms` are the dimensions of a mesh. `facts` and `flags` concern the first of them alone, and
    the rest covers all. `readings` are float64 values that may still be on the device. They come to
    the host with the answer, so that the host waits for the device just once.

    Returns:
        Each flag's largest value, whether every rank's readings are finite, and this rank's.
    """
    device, values = comms[0].control_device, []
    if readings is not None and comms[0].has_host_messages:
        values, readings = readings.tolist(), None
    alarms = bytes([error is not None, not all(map(math.isfinite, values))])
    common, own = alarms + _signature(common_facts), _signature(facts)
    message = _as_tensor(common + own + flags, device)
    if readings is not None:
        message[1] = ~readings.isfinite().all()
    comms[0].all_reduce(message, dist.ReduceOp.MAX)
    for comm in comms[1:]:
        digest, complement = message[len(common) : len(common + own)].chunk(2)
        message[0] |= (digest != ~complement).any()
        part = message[: len(common)]
        part.copy_(comm.all_reduce(part.to(comm.control_device, copy=True), dist.ReduceOp.MAX))
    size = len(message)
    if readings is not None:
        message = torch.cat([message, readings.view(torch.uint8)])
    answer = bytes(message.tolist())
    if answer[0] or not answer.startswith(common[2:] + own, 2):
        raise _explain(comms, facts, common_facts, error)
    values += array("d", answer[size:])
    return answer[len(common + own) : size], not answer[1], values


def _signature(facts: Sequence[str]) -> bytes:
    """A digest and its complement. The ranks' maximum of both equals ours only if all are equal."""
    digest = hashlib.blake2b("\n".join(facts).encode(), digest_size=_DIGEST_BYTES).digest()
    return digest + digest.translate(_COMPLEMENT)


def _explain(
    comms: Sequence[Communicator],
    facts: Sequence[str],
    common_facts: Sequence[str],
    error: Exception | None,
) -> Exception:
    """Passes the cause along each dimension in turn, until every rank has one to raise."""
    for comm in comms:
        stated = [*facts, *common_facts] if comm is comms[0] else list(common_facts)
        reports = comm.gather([stated, error and f"{type(error).__name__}: {error}"])
        error = error or next(_faults(reports), None)
    assert error is not None
    return error


def _faults(reports: list[Any]) -> Iterator[Exception]:
    for rank, (_, error) in enumerate(reports):
        if error:
            yield RuntimeError(f"rank {rank} could not go on. {error}")
    for rank, (facts, _) in enumerate(reports):
        for first, other in zip_longest(reports[0][0], facts, fillvalue="no more"):
            if first != other:
                yield ValueError(
                    f"the ranks differ: rank 0 has {first}, and rank {rank} has {other}. Every "
                    "rank must build the same model and optimizer, and load its own part of the "
                    "same checkpoint"
                )


def _as_tensor(data: bytes, device: torch.device) -> Tensor:
    # A blocking copy would also wait for all the work that the device has queued.
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device, non_blocking=True)

"""Sends tuples of tensors between two ranks, and passes one rank's failure on to the other.

A link is a gloo connection of its own, whatever the process group's back end. gloo sends nothing
until the receiver has asked for it, which would cost a round trip for each message. So a link keeps
a ring of receives waiting, and a message is cut into pieces that fit them.
"""

import contextlib
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from scrimp._torch_private.parallel import pair_connection
from scrimp.codecs import Codec, Exact
from scrimp.pipeline import _message
from scrimp.pipeline._message import Tensors, host_bytes

_PIECE_BYTES, _PIECES_AHEAD = 1 << 20, 16
_DATA, _RECEIPT = 0, 1  # gloo's tags.
_FAILURE = "failure: "
_MOST_RECEIPTS = 64

_links: weakref.WeakSet["Link"] = weakref.WeakSet()


class PipelineError(RuntimeError):
    """Another stage has failed or is lost. Build the stages and their schedule again."""


class _Sent(NamedTuple):
    works: list[Any]
    """They keep the message alive. The last one waits for the receipt."""
    receipt: Tensor


class Link:
    """The connection to rank `peer` of `group`, whose tensors arrive on `device`.

    The constructor waits until the peer has called it too, so all ranks have to make their links in
    one order. `send` never waits. Messages are told apart by their labels, and may be received in
    any order.
    """

    def __init__(self, peer: int, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group: Any = group or dist.group.WORLD
        self._device, self._name = device, f"rank {dist.get_process_group_ranks(self.group)[peer]}"
        self._gloo = pair_connection(self.group, peer, device)
        self._other = 1 - self._gloo.rank()
        self._ring: deque[tuple[Tensor, Any]] = deque()
        self._early: dict[str, deque[Tensor]] = {}
        self._sent: deque[_Sent] = deque()
        self._receipts: deque[Any] = deque()
        self._failure: str | None = None
        self.bytes_sent = self.plain_bytes = 0
        self.seconds_waited = 0.0
        for _ in range(_PIECES_AHEAD):
            buffer = host_bytes(_PIECE_BYTES)
            # If the peer has already gone, the first use of the link says so.
            with contextlib.suppress(RuntimeError):
                self._ask_for(buffer)
        self._ending = weakref.finalize(self, _wait_for_receipts, self._gloo, self._sent)
        _links.add(self)

    def send(
        self,
        label: str,
        tensors: Sequence[Tensor | None],
        codec: Codec,
        *,
        are_gradients: bool = False,
    ) -> None:
        """Copies the tensors, and sends them in the background."""
        message = _message.pack(label, tensors, codec, are_gradients)
        self.send_packed(message, sum(tensor.nbytes for tensor in tensors if tensor is not None))

    def send_packed(self, message: Tensor, plain_bytes: int) -> None:
        self._require_working()
        with self._noticing_loss():
            # gloo says that work is done only when it is waited for, but a receipt can be seen.
            while self._sent and self._sent[0].receipt.item():
                for work in self._sent.popleft().works:
                    work.wait()
            receipt = host_bytes(1).zero_()
            awaited = self._gloo.recv([receipt], self._other, _RECEIPT)
            pieces = message.split(_PIECE_BYTES)
            works = [self._gloo.send([piece], self._other, _DATA) for piece in pieces]
            self._sent.append(_Sent([*works, awaited], receipt))
        self.bytes_sent += len(message)
        self.plain_bytes += plain_bytes

    def receive(self, label: str, codec: Codec) -> Tensors:
        """Waits for the next message with this label."""
        self._require_working()
        while label not in self._early:
            self._take_next()
        message = self._early[label].popleft()
        if not self._early[label]:
            del self._early[label]
        return _message.unpack(message, codec, self._device)

    def fail(self, cause: str) -> None:
        """Tells the peer, if it is still there. After this the link only raises."""
        if self._failure is None:
            with contextlib.suppress(PipelineError):
                self.send(_FAILURE + cause, (), Exact())
            self._failure = cause
            self._ending.detach()

    def _take_next(self) -> None:
        start = time.perf_counter()
        with self._noticing_loss():
            message = self._next_message()
        self.seconds_waited += time.perf_counter() - start
        if (label := _message.label_of(message)).startswith(_FAILURE):
            raise PipelineError(label.removeprefix(_FAILURE))
        self._early.setdefault(label, deque()).append(message)
        # A peer that has sent its last message may have gone.
        with contextlib.suppress(RuntimeError):
            receipt = host_bytes(1).fill_(1)
            self._receipts.append(self._gloo.send([receipt], self._other, _RECEIPT))
            if len(self._receipts) > _MOST_RECEIPTS:
                self._receipts.popleft().wait()

    def _next_message(self) -> Tensor:
        message = host_bytes(_message.length_of(self._next_piece()))
        for number, part in enumerate(message.split(_PIECE_BYTES)):
            part.copy_((self._next_piece() if number else self._ring[0][0])[: len(part)])
            with contextlib.suppress(RuntimeError):
                self._ask_for(self._ring.popleft()[0])
        return message

    def _next_piece(self) -> Tensor:
        if not self._ring:
            raise RuntimeError("its connection is closed")
        self._ring[0][1].wait()
        return self._ring[0][0]

    def _ask_for(self, buffer: Tensor) -> None:
        self._ring.append((buffer, self._gloo.recv([buffer], self._other, _DATA)))

    def _require_working(self) -> None:
        if self._failure is not None:
            raise PipelineError(f"{self._failure}. Build the stages and their schedule again")

    @contextlib.contextmanager
    def _noticing_loss(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise PipelineError(
                f"the stage on {self._name} has ended, or has not answered within the process "
                f"group's timeout ({error})"
            ) from error


def cause_of(error: BaseException) -> str:
    """What the other ranks are told."""
    if isinstance(error, PipelineError):
        return str(error)
    # torch wraps a module's own error in one that only lists the inputs.
    errors = filter(None, (error, error.__cause__))
    reasons = "; ".join(f"{type(each).__name__}: {each}" for each in errors)
    return f"the stage on rank {dist.get_rank()} failed with {' '.join(reasons.split())}"


def fail_links(group: dist.ProcessGroup | None, error: BaseException) -> None:
    """Has the failure raised on each rank that this one has a link to, which passes it on."""
    for link in list(_links):
        if link.group is (group or dist.group.WORLD):
            link.fail(cause_of(error))


@contextlib.contextmanager
def failing_together(group: dist.ProcessGroup | None) -> Iterator[None]:
    """An error in this block reaches the other stages, which would otherwise wait for ever."""
    try:
        yield
    except BaseException as error:
        fail_links(group, error)
        raise


def _wait_for_receipts(gloo: Any, sent: deque[_Sent]) -> None:
    """Closing the connection would drop the last gradients of a run, while they still travel."""
    with contextlib.suppress(RuntimeError):
        for each in sent:
            each.works[-1].wait()

"""Ranks as threads of this process, for tests in which no real transport is under test."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

from scrimp.distributed._comm.communicator import Communicator

_TIMEOUT_SECONDS = 30


class _Meeting:
    """Where the threads of one communicator hand each other their tensors."""

    def __init__(self, size):
        self.barrier = threading.Barrier(size, timeout=_TIMEOUT_SECONDS)
        self.offers = [None] * size


class ThreadCommunicator(Communicator):
    """Pass it as `process_group`. Ranks that start different collectives fail the test."""

    def __init__(self, rank, meeting, backend):
        super().__init__(rank, range(len(meeting.offers)), {"cpu": backend}, torch.device("cpu"))
        self._meeting = meeting

    def _meet(self, kind, tensor):
        meeting = self._meeting
        meeting.offers[self.rank] = (kind, tensor.shape, tensor.dtype), tensor.clone()
        meeting.barrier.wait()
        calls, tensors = zip(*meeting.offers, strict=True)
        meeting.barrier.wait()
        assert len(set(calls)) == 1, calls
        return torch.stack(tensors)

    def _all_reduce(self, tensor, op):
        tensors = self._meet("all_reduce", tensor)
        tensor.copy_(tensors.amax(0) if op == dist.ReduceOp.MAX else tensors.sum(0))

    def _all_to_all(self, received, sent, *lengths):
        if not lengths:
            received.copy_(self._meet("all_to_all", sent)[:, self.rank])
            return
        all_lengths = self._meet("lengths", torch.tensor(lengths[1]))
        assert all_lengths[:, self.rank].tolist() == lengths[0]
        rows = sent.new_zeros(self.size, int(all_lengths.max()))
        for row, part in zip(rows, sent.split(lengths[1]), strict=True):
            row[: len(part)] = part
        rows = self._meet("uneven all_to_all", rows)[:, self.rank]
        received.copy_(torch.cat([row[:n] for row, n in zip(rows, lengths[0], strict=True)]))

    def _all_gather(self, gathered, own):
        gathered.copy_(self._meet("all_gather", own))

    def _broadcast(self, tensor):
        tensor.copy_(self._meet("broadcast", tensor)[0])

    def isolate(self, backend=None, members=None):
        """Nothing else uses the meeting."""
        assert members is None or len(members) == self.size


def on_threads(work, ranks, *arguments, backend="gloo"):
    """What `work(comm, *arguments)` returns on each rank. The threads share torch's generator."""
    meeting = _Meeting(ranks)

    def run(rank):
        try:
            return work(ThreadCommunicator(rank, meeting, backend), *arguments)
        except BaseException:
            meeting.barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        futures = [pool.submit(run, rank) for rank in range(ranks)]
    for future in futures:
        # The first rank to fail breaks the barrier for the others, and its error is the cause.
        if not isinstance(future.exception(), threading.BrokenBarrierError):
            future.result()
    return [future.result() for future in futures]

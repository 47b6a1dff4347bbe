"""A contender in an ordinary process of its own, which takes a step when it is told to.

Its time and its memory then come from the same steps, with the default allocator, and contenders
can still take turns.
"""

import hashlib
import itertools
import multiprocessing
import random
import time
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from bench.memory.budget_contenders import build
from bench.memory.models import Workload
from bench.memory.peak import Baseline
from scrimp.bench.timing import seconds

Make = Callable[[torch.device], Workload]


class Measured(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak: int
    """Above what the process held before the contender's first step."""


class Contender:
    """A context, in which the process lives. `name` and `budget` are those of `build`."""

    def __init__(self, make: Make, device: torch.device, name: str, budget: int = 0) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, make, device, name, budget))
        self._process.start()
        theirs.close()
        self._pipe.recv()

    def __enter__(self) -> "Contender":
        return self

    def __exit__(self, *exception: object) -> None:
        self._pipe.close()
        self._process.join()

    def step(self, number: int = 0) -> Measured:
        return Measured(*self._ask("step", number))

    def rebuild(self, name: str, budget: int) -> None:
        """Makes it another contender on the same model, whose peaks count from here."""
        self._ask("rebuild", name, budget)

    def tensor_peak(self) -> int:
        """The bytes that its largest step allocates. This spoils the peaks of later steps."""
        return int(self._ask("tensor_peak"))

    def gradient_digest(self) -> str:
        return str(self._ask("gradient_digest"))

    def _ask(self, *request: object) -> Any:
        self._pipe.send(request)
        return self._pipe.recv()


class _Server:
    def __init__(self, make: Make, device: torch.device, name: str, budget: int) -> None:
        torch.manual_seed(0)
        self._workload, self._device = make(device), device
        self._workload.step()  # From here on the gradients are allocated.
        self.rebuild(name, budget)

    def rebuild(self, name: str, budget: int) -> None:
        self._step = build(name, self._workload, budget)
        self._workload.model.zero_grad(set_to_none=False)
        self._baseline = Baseline(self._device)

    def step(self, number: int) -> Measured:
        torch.manual_seed(number)
        self._workload.choose_batch(number)
        self._baseline.forget_peak()
        start = time.process_time()
        taken = seconds(self._step, self._device)
        return Measured(taken, time.process_time() - start, self._baseline.rise())

    def tensor_peak(self) -> int:
        if self._device.type == "cuda":
            return self.step(0).peak
        with torch.profiler.profile(profile_memory=True) as profile:
            self.step(0)
        results: Any = profile.profiler
        events = [event for event in results.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return int(max(itertools.accumulate(event.nbytes() for event in events)))

    def gradient_digest(self) -> str:
        digest = hashlib.sha256()
        for param in self._workload.model.parameters():
            if param.grad is not None:
                digest.update(param.grad.cpu().contiguous().numpy().data)
        return digest.hexdigest()


def _serve(pipe: Connection, *arguments: Any) -> None:
    server, reply = _Server(*arguments), None
    while True:
        pipe.send(reply)
        try:
            method, *given = pipe.recv()
        except EOFError:
            return
        reply = getattr(server, method)(*given)


def in_turns(contenders: Sequence[Contender], batches: Iterable[int]) -> list[list[Measured]]:
    """Each one's steps. They take each batch in a new random order."""
    runs, order = {contender: list[Measured]() for contender in contenders}, random.Random(0)
    for number in batches:
        for contender in order.sample(contenders, len(contenders)):
            runs[contender].append(contender.step(number))
    return list(runs.values())


def tensor_peak(make: Make, device: torch.device, name: str) -> int:
    with Contender(make, device, name) as contender:
        return contender.tensor_peak()

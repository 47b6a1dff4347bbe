"""BERT-base with its activations swapped out, and the engine's own speed."""

import argparse
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bench.memory.peak import peak_rise, returning_memory
from bench.ranks import on_ranks
from scrimp.bench import swapping
from scrimp.bench.report import Row, positive
from scrimp.bench.timing import interleaved_medians
from scrimp.memory import offload_activations

_ENGINE_BYTES = 768 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--swap-rounds", type=positive, default=7)


def run(arguments: argparse.Namespace) -> list[Row]:
    device, directory, rounds = arguments.device, arguments.directory, arguments.swap_rounds
    with returning_memory():
        peaks, saved_bytes = on_ranks(_peaks, 1, device, directory)
    times = on_ranks(_times, 1, device, directory, saved_bytes, rounds)
    floor = max(times["plain"], times.pop("disk"))
    rows: list[Row] = [
        {
            "op": "BERT-base, 8x128",
            "contender": name,
            "ms": 1e3 * times[name],
            "peak, MiB": peak / 2**20,
            "% of plain": 100 * peak / peaks["plain"],
            "x floor": times[name] / (floor if name == "files" else times["plain"]),
        }
        for name, peak in peaks.items()
    ]
    for to in [directory, *["cpu"] * (device.type == "cuda")]:
        rows += swapping.measure(to, _ENGINE_BYTES, device, rounds)
    return rows


def _steps(device: torch.device, directory: str) -> dict[str, Callable[[], None]]:
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    model = BertModel(BertConfig()).to(device).train()
    tokens = torch.randint(1000, (8, 128), device=device)

    def step(context: Callable[[], Any]) -> None:
        with context():
            loss = model(tokens).last_hidden_state.square().mean()
        loss.backward()

    contexts: dict[str, Callable[[], Any]] = {
        "plain": contextlib.nullcontext,
        "save_on_cpu": partial(torch.autograd.graph.save_on_cpu, device.type == "cuda"),
        "files": partial(offload_activations, directory),
    }
    if device.type == "cuda":
        contexts["pinned"] = partial(offload_activations, "cpu")
    steps: dict[str, Callable[[], None]] = {n: partial(step, c) for n, c in contexts.items()}
    steps["plain"]()  # From here on the gradients are allocated.
    return steps


def _peaks(device: torch.device, directory: str) -> tuple[dict[str, int], int]:
    """Each contender's peak, and the bytes that Linux saw written in a step with files."""
    peaks, written = {}, {}
    for name, step in _steps(device, directory).items():
        before = _bytes_written()
        peaks[name] = peak_rise(step, device)
        written[name] = _bytes_written() - before
    return peaks, written["files"]


def _bytes_written() -> int:
    with open("/proc/self/io") as counts:
        return next(int(line.split()[1]) for line in counts if line.startswith("wchar"))


def _times(device: torch.device, directory: str, saved_bytes: int, rounds: int) -> dict[str, float]:
    with swapping.direct_io(directory, saved_bytes) as disk:
        runs = {"disk": lambda: (disk["out"](), disk["back"]()), **_steps(device, directory)}
        return interleaved_medians(runs, device, rounds)

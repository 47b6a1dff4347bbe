"""Times scrimp's kernels, optimizers and swap engine beside their peers, after checking them.

The floor is the time that a job's bytes take at the speed of an in-place add.
"""

import argparse
import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial

import torch

from scrimp._ops import extension
from scrimp.bench import _activation_cases, _kernel_cases, _optimizer_cases, _plot, swapping
from scrimp.bench.report import (
    Row,
    add_common_arguments,
    add_directory_argument,
    heading,
    positive,
    publish,
    writable_file,
)
from scrimp.bench.timing import interleaved_medians
from scrimp.bench.workload import DEFAULT_SIZE, Contender
from scrimp.codecs import QSGD, Rotated, TopK

_ANY_DTYPE: dict[str, Callable[[int, torch.device, torch.dtype], list[Contender]]] = {
    "encode": _kernel_cases.encode,
    "encode-rotated1": partial(_kernel_cases.encode_with, Rotated(1)),
    "encode-rotated4": partial(_kernel_cases.encode_with, Rotated(4)),
    "encode-qsgd4": partial(_kernel_cases.encode_with, QSGD(4)),
    "encode-topk": partial(_kernel_cases.encode_with, TopK(0.01)),
    "decode": _kernel_cases.decode,
    "decode-mean": _kernel_cases.decode_mean,
    "decode-add": _kernel_cases.decode_add,
    "norm": _kernel_cases.norm,
    **_optimizer_cases.CASES,
}
_FLOAT32_ONLY: dict[str, Callable[[int, torch.device], list[Contender]]] = {
    "owner-step": _kernel_cases.owner_step,
    "packet-norm": _kernel_cases.packet_norm,
    "unpack-state": _kernel_cases.unpack_state,
    **_activation_cases.CASES,
}
OPS = [*_ANY_DTYPE, *_FLOAT32_ONLY, "swap"]
_DTYPES = ("float32", "bfloat16", "float16")
# Weights, gradients and two optimizers' state, in fp32.
_BYTES_PER_ELEMENT = 28


def measure(op: str, size: int, arguments: argparse.Namespace) -> list[Row]:
    torch.manual_seed(0)
    device, dtype = arguments.device, getattr(torch, arguments.dtype)
    if op == "swap":
        places = [arguments.directory, *["cpu"] * (device.type == "cuda")]
        nbytes = size * dtype.itemsize
        rows = (
            row for to in places for row in swapping.measure(to, nbytes, device, arguments.rounds)
        )
        return [row for row in rows if row["contender"] == "scrimp" or not arguments.no_peers]
    built = (
        _ANY_DTYPE[op](size, device, dtype) if op in _ANY_DTYPE else _FLOAT32_ONLY[op](size, device)
    )
    contenders = built[: 1 if arguments.no_peers else None]
    a, b = torch.ones(2, min(size, 2 * DEFAULT_SIZE), device=device)
    runs = {contender.name: contender.run for contender in contenders}
    runs |= {"add": lambda: a.add_(b), "copy": lambda: a.copy_(b)}
    times = interleaved_medians(runs, device, arguments.rounds)
    bytes_moved = contenders[0].bytes_moved
    floor = bytes_moved / (3 * a.nbytes) * times["add"]
    copy_time = bytes_moved / (2 * a.nbytes) * times["copy"]
    ours = times[contenders[0].name]
    return [
        {
            "op": op,
            "size": size,
            "contender": c.name,
            "ms": times[c.name] * 1e3,
            "GB/s": bytes_moved / ours / 1e9 if i == 0 else None,
            "x floor": times[c.name] / floor,
            "% of copy": 100 * copy_time / ours if i == 0 else None,
            "our speed-up": times[c.name] / ours if i > 0 else None,
            "state B/param": c.state_bytes_per_element,
        }
        for i, c in enumerate(contenders)
    ]


def _memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def main() -> None:
    parser = argparse.ArgumentParser("python -m scrimp.bench", description=__doc__)
    parser.add_argument("--ops", nargs="+", choices=OPS, metavar="OP", help=", ".join(OPS))
    parser.add_argument(
        "--sizes", nargs="+", type=positive, default=[DEFAULT_SIZE], metavar="N", help="elements"
    )
    parser.add_argument("--dtype", choices=_DTYPES, default="float32")
    parser.add_argument("--rounds", type=positive, default=15)
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    parser.add_argument(
        "--instruction-set",
        choices=extension.instruction_sets(),
        default=extension.instruction_set(),
    )
    parser.add_argument("--no-peers", action="store_true", help="time only scrimp and the floor")
    parser.add_argument("--plot", type=writable_file, metavar="FILE", help="a .png, .svg or .pdf")
    add_directory_argument(parser)
    add_common_arguments(parser)
    arguments = parser.parse_args()
    possible = [op for op in OPS if arguments.dtype == "float32" or op not in _FLOAT32_ONLY]
    arguments.ops = arguments.ops or possible
    if impossible := [op for op in arguments.ops if op not in possible]:
        parser.error(f"{', '.join(impossible)}: timed in float32 only; drop the op or --dtype")
    if arguments.plot and arguments.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"cannot draw {arguments.plot}; end its name in .png, .svg or .pdf")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install 'scrimp[plot]'")
    needed, present = max(arguments.sizes) * _BYTES_PER_ELEMENT, _memory_bytes(arguments.device)
    if needed > present:
        parser.error(
            f"size {max(arguments.sizes):,} needs about {needed / 1e9:,.0f} GB, and "
            f"{arguments.device} has {present / 1e9:,.0f}; choose a smaller one"
        )
    torch.set_num_threads(arguments.threads)
    extension.use_instruction_set(arguments.instruction_set)
    rows: list[Row] = []
    for op in arguments.ops:
        print(f"timing {op}", file=sys.stderr)
        for size in arguments.sizes:
            rows += measure(op, size, arguments)
    publish(rows, arguments)
    if arguments.plot:
        _plot.draw(rows, f"{heading(arguments.device)}, {arguments.dtype}", arguments.plot)


if __name__ == "__main__":
    main()

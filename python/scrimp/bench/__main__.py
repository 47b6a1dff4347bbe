"""Times scrimp's kernels, optimizers and swap engine beside their peers, after checking them.

Each timed call finds the caches cold. The floor is the time that a job's bytes take at the speed
of a large in-place add, and "% of copy" compares their speed with that of a large copy. On a GPU
"ms" is the device's time, and "host ms" is the time that the host takes to queue the call.
"""

import argparse
import os
import sys
import traceback

import torch

from scrimp._ops import extension
from scrimp.bench import _cases, _plot, swapping
from scrimp.bench._cases import FIXED_SIZES, FLOAT32_ONLY
from scrimp.bench._figures import failure
from scrimp.bench._journal import Journal
from scrimp.bench._stopwatch import GpuStopwatch, Stopwatch
from scrimp.bench.report import (
    Row,
    add_common_arguments,
    add_directory_argument,
    picture_file,
    positive,
)
from scrimp.bench.workload import DEFAULT_SIZE

OPS = [*_cases.KERNEL_OPS, "swap"]
_DTYPES = ("float32", "bfloat16", "float16")
# Weights, gradients and two optimizers' state, in fp32.
_BYTES_PER_ELEMENT = 28
# Far beyond the caches. On a GPU it is also long enough to hide a kernel's start and end.
_COPY_SIZES = {"cpu": DEFAULT_SIZE, "cuda": 1 << 28}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m scrimp.bench", description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--ops", nargs="+", choices=OPS, metavar="OP", help=", ".join(OPS))
    choice.add_argument("--no-swap", action="store_true", help="every op but swap")
    parser.add_argument(
        "--sizes", nargs="+", type=positive, metavar="N", help=f"elements ({DEFAULT_SIZE:,})"
    )
    parser.add_argument("--dtype", nargs="+", choices=_DTYPES, default=["float32"])
    parser.add_argument("--rounds", type=positive, default=15)
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    parser.add_argument(
        "--instruction-set",
        choices=extension.instruction_sets(),
        help="for scrimp's CPU kernels; torch's follow the variable ATEN_CPU_CAPABILITY",
    )
    parser.add_argument("--no-peers", action="store_true", help="time only scrimp and the floor")
    parser.add_argument(
        "--no-compile",
        action="store_true",
        help="leave out the peers that use torch.compile, which take minutes to start",
    )
    parser.add_argument(
        "--copy-size",
        type=positive,
        metavar="N",
        help="fp32 elements of the large add and copy ({cpu:,}, or {cuda:,} on a GPU)".format(
            **_COPY_SIZES
        ),
    )
    parser.add_argument("--plot", type=picture_file, metavar="FILE", help="a .png, .svg or .pdf")
    add_directory_argument(parser)
    add_common_arguments(parser)
    return parser


def _memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _arguments() -> argparse.Namespace:
    """The options, checked, and with their defaults filled in."""
    parser = _parser()
    arguments = parser.parse_args()
    device = arguments.device
    possible = [op for op in OPS if "float32" in arguments.dtype or op not in FLOAT32_ONLY]
    if arguments.no_swap:
        possible.remove("swap")
    arguments.ops = arguments.ops or possible
    if impossible := [op for op in arguments.ops if op not in possible]:
        parser.error(f"{', '.join(impossible)}: timed in float32 only; drop the op or --dtype")
    if arguments.sizes and all(op in FIXED_SIZES for op in arguments.ops):
        parser.error(f"{', '.join(arguments.ops)}: timed at one size only; drop --sizes")
    if arguments.instruction_set and device.type == "cuda":
        parser.error(
            f"--instruction-set {arguments.instruction_set} chooses among the CPU's kernels; "
            "drop it or --device cuda"
        )
    if arguments.threads > (cores := os.cpu_count() or 1):
        parser.error(f"--threads {arguments.threads} is beyond the {cores} cores; choose fewer")
    arguments.sizes = arguments.sizes or [DEFAULT_SIZE]
    arguments.copy_size = arguments.copy_size or _COPY_SIZES[device.type]
    arguments.instruction_set = arguments.instruction_set or extension.instruction_set()
    size = max(FIXED_SIZES.get(op, max(arguments.sizes)) for op in arguments.ops)
    needed, present = size * _BYTES_PER_ELEMENT + 8 * arguments.copy_size, _memory_bytes(device)
    if needed > present:
        parser.error(
            f"size {size:,} with --copy-size {arguments.copy_size:,} needs about "
            f"{needed / 1e9:,.1f} GB, and {device} has {present / 1e9:,.1f}; choose a smaller one"
        )
    return arguments


def _rows(
    op: str, size: int, dtype_name: str, stopwatch: Stopwatch, arguments: argparse.Namespace
) -> list[Row]:
    device, dtype, rounds = arguments.device, getattr(torch, dtype_name), arguments.rounds
    if op == "swap":
        places = [arguments.directory, *["cpu"] * (device.type == "cuda")]
        nbytes, with_peer = size * dtype.itemsize, not arguments.no_peers
        return [
            row for to in places for row in swapping.measure(to, nbytes, device, rounds, with_peer)
        ]
    ours, *peers = _cases.contenders(op, size, device, dtype)
    peers = [p for p in peers if not (arguments.no_peers or (p.compiles and arguments.no_compile))]
    rows = _cases.measure([ours, *peers], stopwatch, rounds)
    return [{"op": op, "dtype": dtype_name, "size": size, **row} for row in rows]


def main() -> int:
    arguments = _arguments()
    torch.set_num_threads(arguments.threads)
    extension.use_instruction_set(arguments.instruction_set)
    journal = Journal(arguments)
    kind = GpuStopwatch if arguments.device.type == "cuda" else Stopwatch
    stopwatch = kind(arguments.device, arguments.copy_size)
    jobs = dict.fromkeys(
        (op, FIXED_SIZES.get(op, size), dtype)
        for op in arguments.ops
        for size in arguments.sizes
        for dtype in arguments.dtype
        if dtype == "float32" or op not in FLOAT32_ONLY
    )
    has_failed = False
    for op, size, dtype in jobs:
        try:
            rows = _rows(op, size, dtype, stopwatch, arguments)
        except (AssertionError, RuntimeError) as error:
            # One wrong kernel does not cost the figures of the others.
            traceback.print_exc()
            has_failed = True
            label: Row = {"op": op, "dtype": dtype, "size": size, "contender": "scrimp"}
            rows = [{**label, "ms": None, "note": failure(error)}]
        journal.add(rows)
    journal.save(is_complete=True)
    if arguments.plot and (timed := [row for row in journal.rows if row["ms"]]):
        _plot.draw(timed, journal.heading, arguments.plot)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())

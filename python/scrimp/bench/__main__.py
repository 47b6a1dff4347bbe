"""Times scrimp's kernels and optimizers beside their peers, after checking their results.

The floor is the time that a job's bytes take at the speed of an in-place add.
"""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial

import torch

from scrimp._ops import extension
from scrimp.bench import _activation_cases, _kernel_cases, _optimizer_cases
from scrimp.bench.report import Row, add_common_arguments, positive, publish
from scrimp.bench.timing import interleaved_medians
from scrimp.bench.workload import DEFAULT_SIZE, Contender
from scrimp.codecs import QSGD, Rotated, TopK

CASES: dict[str, Callable[[int, torch.device], list[Contender]]] = {
    "encode": _kernel_cases.encode,
    "encode-rotated1": partial(_kernel_cases.encode_with, Rotated(1)),
    "encode-rotated4": partial(_kernel_cases.encode_with, Rotated(4)),
    "encode-qsgd4": partial(_kernel_cases.encode_with, QSGD(4)),
    "encode-topk": partial(_kernel_cases.encode_with, TopK(0.01)),
    "decode": _kernel_cases.decode,
    "decode-mean": _kernel_cases.decode_mean,
    "decode-add": _kernel_cases.decode_add,
    "owner-step": _kernel_cases.owner_step,
    "norm": _kernel_cases.norm,
    "unpack-state": _kernel_cases.unpack_state,
    **_activation_cases.CASES,
    **_optimizer_cases.CASES,
}
# Weights, gradients and two optimizers' state, in fp32.
_BYTES_PER_ELEMENT = 28


def measure(op: str, size: int, arguments: argparse.Namespace) -> list[Row]:
    torch.manual_seed(0)
    device = arguments.device
    contenders = CASES[op](size, device)[: 1 if arguments.no_peers else None]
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
    parser.add_argument(
        "--ops", nargs="+", choices=CASES, default=list(CASES), metavar="OP", help=", ".join(CASES)
    )
    parser.add_argument("--sizes", nargs="+", type=positive, default=[DEFAULT_SIZE], metavar="N")
    parser.add_argument("--rounds", type=positive, default=15)
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    parser.add_argument(
        "--instruction-set",
        choices=extension.instruction_sets(),
        default=extension.instruction_set(),
    )
    parser.add_argument("--no-peers", action="store_true", help="time only scrimp and the floor")
    add_common_arguments(parser)
    arguments = parser.parse_args()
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


if __name__ == "__main__":
    main()

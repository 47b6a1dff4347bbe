"""Names the specialised CUDA kernels, and works out how many bytes each moves for an element."""

import re
from dataclasses import dataclass

from bench.machine_code import Instruction, Kernel, read_kernels, waits_for_memory

RANKS = 8
"""How many packets the owner's step and the norm of a mean are counted for."""

# By their numbers in csrc/core/formats.h and csrc/optim/jobs.h.
_FORMATS = {
    0: ("fp32", 4.0),
    1: ("bf16", 2.0),
    3: ("onebit", 40 / 256),
    5: ("8bit", 272 / 256),
    6: ("4bit", 144 / 256),
    7: ("none", 0.0),
    0x4001: ("balanced1", 36 / 256),
    **{0x1000 + bits: (f"rotated{bits}", (32 * bits + 4) / 256) for bits in (1, 2, 4)},
}
_RULES = ("sgd", "adagrad", "rmsprop", "adam", "lion", "ademamix")
_LANES_SHARE = 8


@dataclass(frozen=True)
class CommonCase:
    name: str
    kernel: Kernel
    bytes_moved: float
    instructions: float
    """For one element, as is `bytes_moved`."""
    loop: list[Instruction]
    """One pass through the main loop, for one packet."""

    @property
    def waits(self) -> int:
        return waits_for_memory(self.loop)

    @property
    def instructions_a_byte(self) -> float:
        return self.instructions / self.bytes_moved


def _bytes_moved(op: str, sizes: list[float], bits: int) -> float:
    last = sizes[-1]
    match op:
        case "Step":
            return 2 * (sizes[0] + sizes[1]) + 3 * last
        case "OwnerStep":
            return 2 * (sizes[0] + sizes[1]) + (RANKS + 1) * last + 8
        case "Encode":
            return sum(sizes) + 8
        case "EncodeDelta":
            return sum(sizes) + 12
        case "OuterStep":
            return sum(sizes) + last + 16
        case "DecodeAdd":
            return sum(sizes) + last
        case "MeanSquares":
            return RANKS * last
        case "PackMask" | "UnpackMask":
            return (last or 1) + 1 / 8
        case "Relu" | "ApplyMask":
            return 2 * last + 1 / 8
        case "Quantize" | "Dequantize":
            return last + bits / 8 + 8 / 256
    return sum(sizes)


def common_cases(library: str, architecture: str = "sm_90") -> list[CommonCase]:
    cases = []
    for kernel in read_kernels(library, architecture):
        if not (
            found := re.search(r"run_batch<scrimp::(\w+), scrimp::\w+Case<(.*)> ?>\(", kernel.name)
        ):
            continue
        op, arguments = found.groups()
        formats = [_FORMATS[int(n)] for n in re.findall(r"Format\)(\d+)", arguments)]
        rules = [_RULES[int(n)] for n in re.findall(r"RuleId\)(\d+)", arguments)]
        options = re.findall(r", (\d+|true|false)", arguments)
        bits = int(options[0]) if "uantize" in op else 0
        # Quantizing skips a block that holds an inf or NaN.
        has_short_cut = bits > 0
        trips = RANKS if op in ("OwnerStep", "MeanSquares") else 1
        cases.append(
            CommonCase(
                " ".join([op, *rules, *(name for name, _ in formats), *options]),
                kernel,
                _bytes_moved(op, [size for _, size in formats], bits),
                len(kernel.main_loop(trips, longest=has_short_cut)) / _LANES_SHARE,
                kernel.main_loop(longest=has_short_cut),
            )
        )
    return sorted(cases, key=lambda case: case.name)

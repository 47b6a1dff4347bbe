"""Reads a library's GPU machine code, and finds the usual way through each kernel's main loop."""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?([\w.]+) ?(.*?) ?;")
_ACCESS_BYTES = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


@dataclass(frozen=True)
class Instruction:
    is_conditional: bool
    opcode: str
    operands: str
    target: int | None
    """For a branch, the position of the instruction that it goes to."""

    def access_bytes(self, kind: str) -> int:
        """What one thread moves, if this is an access of that kind: "LDG" or "STG"."""
        name, *modifiers = self.opcode.split(".")
        if name != kind:
            return 0
        return next((_ACCESS_BYTES[m] for m in modifiers if m in _ACCESS_BYTES), 4)

    def registers(self) -> list[int]:
        return [int(number) for number in re.findall(r"\bR(\d+)", self.operands)]


@dataclass(frozen=True)
class Kernel:
    name: str
    """As C++ spells it."""
    registers: int
    stack_bytes: int
    code: tuple[Instruction, ...]

    def uses_local_memory(self) -> bool:
        return self.stack_bytes > 0 or any(i.opcode[:3] in ("LDL", "STL") for i in self.code)

    def main_loop(self, inner_trips: int = 1, *, longest: bool = False) -> list[Instruction]:
        """One pass through the loop over whole blocks, with any loop inside it repeated.

        Rare values lead to longer ways, or to ways that leave out a store. So the usual way is the
        shortest of those that store the most. Where rare values lead to a short cut, ask for the
        `longest`.
        """
        loops = list(self._loops())
        outer = [a for a in loops if not any(b[0] < a[0] and a[1] < b[1] for b in loops)]
        ways = [way for start, end in outer if (way := self._best_way(start, end, longest))]
        ways = [way for way in ways if any(self.code[at].access_bytes("LDG") for at in way)]
        best = min(ways, key=self._cost)
        inner = [loop for loop in loops if loop not in outer and set(loop) <= set(best)]
        repeated = [at for start, end in inner for at in best if start <= at <= end]
        return [self.code[at] for at in (*best, *repeated * (inner_trips - 1))]

    def _loops(self) -> Iterator[tuple[int, int]]:
        for at, instruction in enumerate(self.code):
            target = instruction.target
            if instruction.is_conditional and target is not None and target < at:
                yield target, at

    def _cost(self, way: tuple[int, ...]) -> tuple[int, int]:
        return -sum(self.code[at].access_bytes("STG") for at in way), len(way)

    def _best_way(self, start: int, end: int, longest: bool) -> tuple[int, ...]:
        cost = (lambda way: (0, -len(way))) if longest else self._cost
        ways: dict[int, tuple[int, ...]] = {end: (end,)}
        for at in reversed(range(start, end)):
            instruction = self.code[at]
            leaves = instruction.target is not None or instruction.opcode == "EXIT"
            following = [] if leaves and not instruction.is_conditional else [at + 1]
            if instruction.target is not None and instruction.target > at:
                following.append(instruction.target)
            # A call is the slow path of a division or a square root, and runs dozens more.
            if instruction.opcode.startswith("CALL") and not instruction.is_conditional:
                continue
            if options := [ways[to] for to in following if to in ways]:
                ways[at] = (at, *(min(options, key=cost) if options[1:] else options[0]))
        return ways.get(start, ())


def waits_for_memory(way: list[Instruction]) -> int:
    """How often a warp stops for loads. It is 1 if all are issued before the first use of any."""
    waits, pending = 0, set[int]()
    for instruction in way:
        registers = instruction.registers()
        if pending.intersection(registers):
            waits, pending = waits + 1, set()
        if size := instruction.access_bytes("LDG"):
            pending.update(range(registers[0], registers[0] + (size + 3) // 4))
    return waits + bool(pending)


def search_path() -> str:
    """Where cuobjdump may be: among NVIDIA's wheels, or on the PATH."""
    wheels = [found for folder in sys.path for found in Path(folder).glob("nvidia/*/bin")]
    return os.pathsep.join([*map(str, wheels), os.environ["PATH"]])


def has_cuobjdump() -> bool:
    return shutil.which("cuobjdump", path=search_path()) is not None


def _dump(option: str, architecture: str, library: str) -> dict[str, str]:
    command = ["cuobjdump", option, "-arch", architecture, library]
    text = subprocess.check_output(command, text=True, env={"PATH": search_path()})
    _, *parts = re.split(r"Function :? ?(\w+)", text)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _parse(listing: str) -> Iterator[Instruction]:
    for _, predicate, opcode, operands in _INSTRUCTION.findall(listing):
        is_branch = opcode.startswith("BRA")
        target = int(operands.split()[-1], 16) // 16 if is_branch else None
        yield Instruction(
            bool(predicate) or (is_branch and "," in operands), opcode, operands, target
        )


@functools.cache
def read_kernels(library: str, architecture: str) -> list[Kernel]:
    usage, listings = (_dump(option, architecture, library) for option in ("-res-usage", "-sass"))
    names = subprocess.check_output(["c++filt", *usage], text=True).splitlines()
    kernels = []
    for name, (symbol, text) in zip(names, usage.items(), strict=True):
        used = {key: int(value) for key, value in re.findall(r"\b([A-Z]+):(\d+)", text)}
        code = tuple(_parse(listings[symbol]))
        kernels.append(Kernel(name, used["REG"], used["STACK"] + used["LOCAL"], code))
    return kernels

"""The scales of each matrix's columns, which `Balanced` packets need and the ranks agree on.

A scale is kept as a level: a byte that counts quarter octaves, with 128 for the geometric mean of
its matrix's columns. In an agreement each rank measures its own tensor, and all take the largest
level that any rank found. Too large a scale adds noise to its own column, but too small a one adds
noise to its whole row. So a level rises quickly, falls slowly, and has a floor.
"""

from collections.abc import Callable, Collection, Mapping, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scrimp import _ops
from scrimp.distributed._comm.communicator import Communicator

# Level 0 is for a column that has only ever been zero. It counts as a typical one.
_UNKNOWN, _TYPICAL = 0, 128
_LEVELS_AN_OCTAVE = 4
_LOWEST, _HIGHEST = _TYPICAL - 4 * _LEVELS_AN_OCTAVE, _TYPICAL + 24 * _LEVELS_AN_OCTAVE
_USUAL_FALL = 2
# One odd batch must not leave a level far too high. It rises by no more than this at a time, and
# never stays more than this above what was found.
_LARGEST_GAP = 3 * _LEVELS_AN_OCTAVE
# Every matrix is measured once in this many steps, and also at these ages, counted in steps.
_INTERVAL = 32
_EARLY_AGES = (0, 1, 2, 3, 5, 7, 11, 15, 23)
# Python's own powers are worked out in double precision, so all machines round them alike.
_SCALES = [2 ** ((level - _TYPICAL) / _LEVELS_AN_OCTAVE) for level in range(2 * _TYPICAL)]


class Agreement(NamedTuple):
    """An all-reduce under way. `finish` waits for it, and replaces the scales."""

    work: Any
    finish: Callable[[], None]


class ColumnScales:
    """It owns the levels, which are the same on every rank, and the tables made from them.

    A matrix is known by a number of the caller's choosing.
    """

    def __init__(self) -> None:
        self.tables: dict[int, Tensor] = {}
        """As `_ops.Rows` takes them. An agreement replaces them, and raises `version`."""
        self.version = 0
        self._levels: dict[int, Tensor] = {}
        self._first_steps: dict[int, int] = {}
        self._latest_first_step = -1
        self._unused: set[int] = set()

    @property
    def description(self) -> str:
        """What decides when the ranks agree, in words for them to compare."""
        return f"column scales for {len(self._levels)} matrices"

    def due(self, numbers: Collection[int], step: int) -> list[int]:
        """Those of the matrices that have to be measured in this step."""
        first, used = self._first_steps, set(numbers) - self._unused
        if step % _INTERVAL == 0:
            return sorted(used)
        if step - self._latest_first_step > _EARLY_AGES[-1] and first.keys() >= used:
            return []
        return sorted(n for n in used if step - first.get(n, step) in _EARLY_AGES)

    def note_use(self, used: Set[int], step: int) -> None:
        """A matrix that no rank used in its first step starts afresh after the first that does.

        Packets may leave before the ranks know which are used, so it cannot start any sooner.
        """
        for number in self._unused & used:
            del self._levels[number], self._first_steps[number]
        self._unused -= used
        if step == self._latest_first_step:
            self._unused |= {n for n, first in self._first_steps.items() if first == step} - used

    def start_agreeing(
        self, comm: Communicator, widths: Mapping[int, int], tensors: Mapping[int, Any], step: int
    ) -> Agreement:
        """Measures the matrices in `widths`, and starts one all-reduce. `tensors` may lack some."""
        nothing = torch.empty(0, dtype=torch.float32, device=comm.device)
        inputs = [nothing if tensors.get(n) is None else tensors[n] for n in widths]
        # A first step that is taken again, after an overflow, starts afresh.
        known = {n for n in widths if self._first_steps.get(n, step) < step}
        scales = [self.tables[n] if n in known else nothing for n in widths]
        counts = list(widths.values())
        found = _levels_of(_ops.column_squares(inputs, counts, scales), counts)
        work = comm.start_all_reduce(found, torch.distributed.ReduceOp.MAX)

        def finish() -> None:
            comm.wait(work)
            old = [self._levels[n] if n in known else found.new_zeros(w) for n, w in widths.items()]
            self._set(widths, _moved(torch.cat(old), found))
            self._note_first_steps({n: step for n in widths if n not in known})

        return Agreement(work, finish)

    def saved(self) -> dict[str, list[Any]]:
        """For JSON: each matrix's first step, or -1 while it is unused, and its levels in hex."""
        return {
            str(n): [
                -1 if n in self._unused else self._first_steps[n],
                bytes(levels.tolist()).hex(),
            ]
            for n, levels in self._levels.items()
        }

    @classmethod
    def restored(
        cls, saved: Mapping[str, Any], widths: Mapping[int, int], device: torch.device
    ) -> "ColumnScales":
        """It raises ValueError unless the saved matrices are among `widths`."""
        scales, steps = cls(), {int(n): step for n, (step, _) in saved.items()}
        levels = {int(n): bytes.fromhex(text) for n, (_, text) in saved.items()}
        for number, found in levels.items():
            is_possible = all(x == _UNKNOWN or _LOWEST <= x <= _HIGHEST for x in set(found))
            if (
                len(found) != widths.get(number)
                or not is_possible
                or type(steps[number]) is not int
            ):
                raise ValueError(
                    f"the checkpoint has {len(found)} column scales from step {steps[number]!r} "
                    f"for a matrix of {widths.get(number)} columns; it is damaged, or was saved "
                    "for another model"
                )
        if levels:
            flat = torch.frombuffer(bytearray().join(levels.values()), dtype=torch.uint8)
            scales._set({n: widths[n] for n in levels}, flat.to(device))
            scales._note_first_steps(steps)
            scales._unused = {number for number, step in steps.items() if step < 0}
        return scales

    def _set(self, widths: Mapping[int, int], levels: Tensor) -> None:
        counts = list(widths.values())
        self._levels.update(zip(widths, levels.split(counts), strict=True))
        self.tables.update(zip(widths, _tables_of(levels, counts), strict=True))
        self.version += 1

    def _note_first_steps(self, steps: Mapping[int, int]) -> None:
        self._first_steps |= steps
        self._latest_first_step = max([self._latest_first_step, *steps.values()])


def _runs(lengths: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """For runs of these lengths, laid end to end: each element's run, and each run's start."""
    counts = _on(device, lengths, torch.int64)
    return torch.repeat_interleave(counts, output_size=sum(lengths)), counts.cumsum(0) - counts


def _on(device: torch.device, values: list[Any], dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def _levels_of(squares: Tensor, widths: list[int]) -> Tensor:
    """The sums are of integers, so ranks that hold the same tensor find the same levels."""
    matrix, starts = _runs(widths, squares.device)
    is_seen = (squares > 0) & squares.isfinite()
    # In sixteenths of a level. The exponent is kept apart, so that a loss scale changes no bit.
    fractions, exponents = torch.frexp(torch.where(is_seen, squares, 1))
    parts = 8 * _LEVELS_AN_OCTAVE
    logs = ((fractions.log2() * parts).long() + exponents * parts) * is_seen
    totals = torch.zeros_like(starts).index_add_(0, matrix, logs)
    seen = torch.zeros_like(starts).index_add_(0, matrix, is_seen.long())
    levels = (logs - (totals // seen.clamp(min=1))[matrix] + 8) // 16 + _TYPICAL
    return torch.where(is_seen, levels.clamp(_LOWEST, _HIGHEST), _UNKNOWN).to(torch.uint8)


def _moved(old: Tensor, found: Tensor) -> Tensor:
    before, seen = old.int(), found.int()
    risen = torch.minimum(seen, before + _LARGEST_GAP)
    fallen = torch.minimum(before - _USUAL_FALL, seen + _LARGEST_GAP)
    new = torch.where(old == _UNKNOWN, found, torch.maximum(risen, fallen).to(torch.uint8))
    return torch.where(found == _UNKNOWN, old, new)


def _tables_of(levels: Tensor, widths: list[int]) -> tuple[Tensor, ...]:
    device, lengths = levels.device, list(map(_ops.column_table_length, widths))
    half, half_starts = _runs([length for length in lengths for _ in range(2)], device)
    counts, matrix = _on(device, widths, torch.int64), half // 2
    column = (torch.arange(len(half), device=device) - half_starts[half]) % counts[matrix]
    found = levels[(counts.cumsum(0) - counts)[matrix] + column].long()
    found = torch.where(found == _UNKNOWN, _TYPICAL, found)
    # The second half of each table holds the inverses.
    found = torch.where(half % 2 == 1, 2 * _TYPICAL - found, found)
    return tuple(_on(device, _SCALES, torch.float32)[found].split([2 * n for n in lengths]))

"""Budgets as people write them."""

import math
import re
from dataclasses import dataclass
from numbers import Real

_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgt", 1):
    _UNITS |= {_letter: 1000**_power, f"{_letter}b": 1000**_power}
    _UNITS |= {f"{_letter}i": 1024**_power, f"{_letter}ib": 1024**_power}
_TEXT = re.compile(r"((?:\d{1,3}(?:,\d{3})+|[\d_]*\d)?\.?\d*(?:e[+-]?\d+)?)\s*([a-z]*|%)")
_FORMS = 'bytes, a size such as "2GiB" or "1.5 GB", a share such as "40%", or "auto"'


class BudgetError(RuntimeError):
    """No plan keeps the step within its budget.

    Attributes:
        budget: in bytes.
        lowest: the lowest peak that a plan reaches, in bytes.
    """

    def __init__(self, message: str, budget: int = 0, lowest: int = 0) -> None:
        super().__init__(message)
        self.budget, self.lowest = budget, lowest


@dataclass(frozen=True)
class Limit:
    """What one step may use: `nbytes`, or a `share` of its unplanned peak."""

    nbytes: int = 0
    share: float = 0.0

    def given(self, unplanned_peak: int) -> int:
        return int(self.share * unplanned_peak) if self.share else self.nbytes


def parse_budget(budget: object) -> Limit | None:
    """None stands for "auto"."""
    if isinstance(budget, bool) or not isinstance(budget, Real | str):
        raise TypeError(f"budget is {budget!r}; pass {_FORMS}")
    unit = ""
    if isinstance(budget, str):
        text = budget.strip().lower()
        if text == "auto":
            return None
        match = _TEXT.fullmatch(text)
        if not match or not re.match(r"\.?\d", text) or match[2] not in (*_UNITS, "%"):
            raise ValueError(f"cannot read the budget {budget!r}; pass {_FORMS}")
        number, unit = float(match[1].replace(",", "").replace("_", "")), match[2]
    else:
        number = float(budget)
    if not 0 < number < math.inf:
        raise ValueError(f"budget is {budget!r}, but must be positive and finite")
    if unit == "%":
        return Limit(share=number / 100)
    if number * _UNITS[unit] < 1:
        raise ValueError(f'budget {budget!r} is under one byte; for a share, pass "{number:.0%}"')
    return Limit(min(int(number * _UNITS[unit]), 1 << 62))


def size_text(nbytes: float, *, round_up: bool = False) -> str:
    for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")):
        if nbytes >= 1024**power:
            digits = 2 if nbytes < 10 * 1024**power else 1
            scaled = nbytes / 1024**power * 10**digits
            return f"{(math.ceil(scaled) if round_up else scaled) / 10**digits:.{digits}f} {unit}"
    return f"{nbytes:.0f} B"

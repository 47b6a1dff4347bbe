"""How the suites write a median with its range."""

import statistics
from collections.abc import Sequence


def _median_and_range(values: Sequence[float], form: str, unit: float = 1.0) -> tuple[float, str]:
    low, high = unit * min(values), unit * max(values)
    return unit * statistics.median(values), f"{low:{form}} to {high:{form}}"


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, with the least and the most, in one cell."""
    median, ends = _median_and_range(values, f".{digits}f")
    return f"{median:.{digits}f} ({ends})"


def spread_columns(name: str, values: Sequence[float], unit: float = 1.0) -> dict[str, str | float]:
    """The same in two columns, so that the median stays a number."""
    median, ends = _median_and_range(values, ".4g", unit)
    return {name: median, f"range of {name}": ends}

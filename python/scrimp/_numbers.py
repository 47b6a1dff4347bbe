"""Checks of numeric arguments. Each error names the argument by its keyword."""

import math


def whole_numbers(least: int, *, takes_bools: bool = True, **values: int) -> None:
    for name, value in values.items():
        is_whole = isinstance(value, int) and (takes_bools or not isinstance(value, bool))
        if not is_whole or value < least:
            raise ValueError(f"{name} is {value!r}, but must be a whole number from {least} up")


def positive(**values: float) -> None:
    for name, value in values.items():
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ValueError(f"{name} is {value!r}, but must be a number above 0")

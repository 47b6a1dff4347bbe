"""Tells the user of steps that were skipped for an inf or NaN gradient."""

import warnings

from scrimp.distributed._exchange.base import Vote


class Skips:
    """It owns the count of skips in a row. The first skip warns, and `most` in a row raise."""

    def __init__(self, most: int, rank: int) -> None:
        self.in_a_row, self._most, self._rank, self._has_warned = 0, most, rank, False

    def add(self, vote: Vote) -> None:
        self.in_a_row += 1
        where = "another rank" if vote.is_own_finite else f"rank {self._rank}"
        cause = f"a gradient on {where} is inf or NaN, or too large to square"
        if self.in_a_row >= self._most:
            raise FloatingPointError(
                f"skipped {self.in_a_row} steps in a row: {cause}. Lower the learning "
                "rate or check the data; max_consecutive_skips sets this limit"
            )
        if not self._has_warned:
            self._has_warned = True
            message = f"every rank skipped a step: {cause}. stats() counts further skips"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

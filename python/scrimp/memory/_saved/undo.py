"""Takes hooks and modes off again, wherever a KeyboardInterrupt arrives."""

from collections.abc import Callable
from functools import partial
from typing import Any


class Undo:
    """Like an `ExitStack`, which can lose an entry if it is interrupted as it adds or runs one.

    An action is added before the change that it undoes. So it has to be harmless if that change
    was never made, or has been undone already.
    """

    def __init__(self) -> None:
        self._actions: list[Callable[[], object]] = []

    def add(self, action: Callable[..., object], *arguments: Any) -> None:
        self._actions.append(partial(action, *arguments))

    def run(self) -> None:
        """From the latest to the earliest. An exception is raised once all have run."""
        try:
            while self._actions:
                self._actions[-1]()
                self._actions.pop()
        except BaseException as error:
            if isinstance(error, Exception):
                self._actions.pop()  # It would only fail again.
            self.run()
            raise

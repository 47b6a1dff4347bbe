"""Prints and saves rows as they come, so that a run that is killed keeps what it has."""

import argparse
from collections.abc import Sequence

import torch

from scrimp.bench.report import Row, cell, is_stream, machine, write_json

_TEXTS = {"op": 29, "dtype": 8, "contender": 21}
_FIGURES = ("ms", "host ms", "GB/s", "x floor", "% of copy", "our speed-up")
_FIGURE_WIDTH = 15
_LEGEND = (
    "Figures are medians over {} rounds, +- half the gap between their quartiles. "
    "Ratios are taken round by round."
)


class Journal:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.rows: list[Row] = []
        self._arguments = arguments
        self._machine = machine(arguments.device) | {
            "threads": torch.get_num_threads(),
            "torch's instruction set": torch.backends.cpu.get_cpu_capability().lower(),
        }
        self.heading = ", ".join(f"{key}: {value}" for key, value in self._machine.items())
        figures = [name for name in _FIGURES if name != "host ms" or "gpu" in self._machine]
        self._widths = _TEXTS | {"size": 11} | dict.fromkeys(figures, _FIGURE_WIDTH)
        self._widths["state B/param"] = 13
        if "swap" in arguments.ops:
            self._widths["space / bytes"] = 13
        self._widths["note"] = 4
        print(self.heading, _LEGEND.format(arguments.rounds), "", sep="\n")
        self._print({name: name for name in self._widths})
        self._print({name: "-" * width for name, width in self._widths.items()})

    def add(self, rows: Sequence[Row]) -> None:
        self.rows += rows
        self.save(is_complete=False)
        for row in rows:
            self._print({name: _with_spread(row, name) for name in self._widths})

    def save(self, *, is_complete: bool) -> None:
        if (path := self._arguments.json) and (is_complete or not is_stream(path)):
            write_json(self.rows, self._arguments, self._machine, is_complete=is_complete)

    def _print(self, cells: dict[str, str]) -> None:
        aligned = (
            (str.ljust if name in (*_TEXTS, "note") else str.rjust)(cells[name], width)
            for name, width in self._widths.items()
        )
        print("  ".join(aligned).rstrip(), flush=True)


def _with_spread(row: Row, name: str) -> str:
    spread = row.get(f"{name} spread")
    return cell(row.get(name)) + ("" if spread is None else f" +-{spread:.1%}")

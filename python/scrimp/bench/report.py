"""Results as a table, and as JSON with the hardware that gave them."""

import argparse
import json
import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch

from scrimp._ops import extension

Row = Mapping[str, str | float | None]


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, default="cpu", metavar="{cpu,cuda}")
    parser.add_argument(
        "--json", type=writable_file, metavar="FILE", help="also write results here"
    )


def add_directory_argument(parser: argparse.ArgumentParser) -> None:
    # /tmp is often in memory, and /var/tmp seldom.
    parser.add_argument(
        "--directory", type=_directory, default="/var/tmp", help="where to swap (%(default)s)"
    )


def _directory(text: str) -> str:
    if not (os.path.isdir(text) and os.access(text, os.W_OK)):
        raise argparse.ArgumentTypeError(f"cannot write in {text}; name a folder on a disk")
    return os.path.abspath(text)


def positive(text: str) -> int:
    """An argument type for whole numbers from 1 up, written as 1000 or 1e3."""
    value = float(text)
    if not (value >= 1 and value.is_integer()):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 up")
    return int(value)


def _device(name: str) -> torch.device:
    if name not in ("cpu", "cuda"):
        raise argparse.ArgumentTypeError(f"'{name}' is neither cpu nor cuda")
    if name == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError(f"torch {torch.__version__} sees no GPU here; use cpu")
    return torch.device(name)


def writable_file(text: str) -> Path:
    # Checked now, so that a long run is not lost at its end.
    path = Path(text)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {path}; name a file in an existing folder")
    return path


def picture_file(text: str) -> Path:
    """An argument type for a file that matplotlib will be able to write."""
    path = writable_file(text)
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise argparse.ArgumentTypeError("needs matplotlib: pip install 'scrimp[plot]'") from None
    if path.suffix[1:].lower() not in {"", *FigureCanvasBase.get_supported_filetypes()}:
        raise argparse.ArgumentTypeError(f"cannot draw {path}; end its name in .png, .svg or .pdf")
    return path


def machine(device: torch.device) -> dict[str, str | int]:
    info = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in info if line.startswith("model name")]
    description: dict[str, str | int] = {
        "cpu": names[0] if names else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "instruction set": extension.instruction_set(),
        "torch": str(torch.__version__),
        "scrimp": extension.version,
    }
    if device.type == "cuda":
        description["gpu"] = torch.cuda.get_device_name(device)
    return description


def heading(device: torch.device) -> str:
    return ", ".join(f"{key}: {value}" for key, value in machine(device).items())


def cell(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else str(value)


def table(rows: Sequence[Row]) -> str:
    """Aligned columns: text to the left, numbers to the right."""
    columns = []
    for name in dict.fromkeys(name for row in rows for name in row):
        cells = [name, *(cell(row.get(name)) for row in rows)]
        align = str.ljust if any(isinstance(row.get(name), str) for row in rows) else str.rjust
        width = max(map(len, cells))
        columns.append([align(text, width) for text in (name, "-" * width, *cells[1:])])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def publish(rows: Iterable[Row], arguments: argparse.Namespace) -> None:
    """Prints the table, and writes the JSON if the arguments ask for it.

    If the measuring fails or is interrupted, the rows that came before are still published.
    """
    found: list[Row] = []
    try:
        for row in rows:
            found.append(row)
    except BaseException:
        if found:
            _publish(found, arguments, is_complete=False)
        raise
    _publish(found, arguments, is_complete=True)


def _publish(rows: Sequence[Row], arguments: argparse.Namespace, *, is_complete: bool) -> None:
    print(heading(arguments.device), end="\n\n")
    print(table(rows))
    if arguments.json:
        write_json(rows, arguments, machine(arguments.device), is_complete=is_complete)


def write_json(
    rows: Sequence[Row],
    arguments: argparse.Namespace,
    hardware: Mapping[str, object],
    *,
    is_complete: bool,
) -> None:
    """Writes the rows to `arguments.json`, with the settings and the hardware that gave them."""
    settings = {key: value for key, value in vars(arguments).items() if key != "json"}
    document = {"machine": hardware, "settings": settings, "results": rows}
    text = json.dumps(document | {"complete": is_complete}, indent=1, default=str) + "\n"
    if is_stream(arguments.json):
        arguments.json.write_text(text)
        return
    # A rename cannot be cut off half way, as a write can.
    path = arguments.json.resolve()  # Otherwise the rename would replace a symbolic link.
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(text)
    draft.replace(path)


def is_stream(path: Path) -> bool:
    """Whether it is a pipe or a terminal, which can take only one document."""
    return path.exists() and not path.is_file()

"""Real data that needs no download."""

import gzip
import re
import sysconfig
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

VOCABULARY = 1024
CONTEXT = 32
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")

_PIXEL_MEAN, _PIXEL_DEVIATION = 0.286, 0.353
_MOST_TEXT_BYTES = 64 << 20
_PASSAGE = 8 * (CONTEXT + 1)
_HELD_OUT = 10


@dataclass
class Text:
    """Word tokens. Every tenth passage is held out."""

    train: Tensor
    validation: Tensor

    def batch(self, rows: int, generator: torch.Generator) -> Tensor:
        starts = torch.randint(len(self.train) - CONTEXT, (rows, 1), generator=generator)
        return self.train[starts + torch.arange(CONTEXT + 1)]


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        raw = file.read(_MOST_TEXT_BYTES + 1)
    if len(raw) > _MOST_TEXT_BYTES:
        raise ValueError(f"{path} is over {_MOST_TEXT_BYTES >> 20} MiB; name a smaller file")
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text (byte {error.start}); save it as that"
        ) from None
    return text


def standard_library() -> str:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "\n".join(file.read_text(encoding="utf-8") for file in files)


def unindented_library() -> str:
    """GPT-2 spends a token on each space of an indent, which would make the task mostly that."""
    return " ".join(standard_library().split())


def load_text(path: Path | None = None) -> Text:
    """The file, or else the source of Python's standard library."""
    text = standard_library() if path is None else _read_text(path)
    words = re.findall(r"\w+|[^\w\s]", text)
    if len(words) < _HELD_OUT * _PASSAGE:
        raise ValueError(
            f"{path} has {len(words)} words, and training needs {_HELD_OUT * _PASSAGE}; name a "
            "longer text"
        )
    # Token 0 stands for every rare word.
    numbers = {word: i for i, (word, _) in enumerate(Counter(words).most_common(VOCABULARY - 1), 1)}
    tokens = torch.tensor([numbers.get(word, 0) for word in words])
    passages = tokens[: len(tokens) // _PASSAGE * _PASSAGE].view(-1, _PASSAGE)
    is_held_out = torch.arange(len(passages)) % _HELD_OUT == _HELD_OUT - 1
    return Text(passages[~is_held_out].view(-1), passages[is_held_out].view(-1, CONTEXT + 1))


def require_fashion_mnist(folder: Path) -> None:
    if not any(folder.glob("*-ubyte.gz")):
        raise SystemExit(
            f"no Fashion-MNIST in {folder}; install Debian's dataset-fashion-mnist. The commands "
            "convergence and memory also take another folder, with --fashion-mnist"
        )


def load_fashion_mnist(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    """Xiao, Rasul and Vollgraf's images as flat standardised rows, and their labels."""
    require_fashion_mnist(folder)

    def read(name: str, header_bytes: int) -> Tensor:
        raw = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(raw[header_bytes:]), dtype=torch.uint8)

    pixels = read("images-idx3", 16).view(-1, 28 * 28) / 255
    return pixels.sub_(_PIXEL_MEAN).div_(_PIXEL_DEVIATION), read("labels-idx1", 8).long()

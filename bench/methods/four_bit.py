"""`Linear4bit` beside `torch.nn.Linear`: saved bytes, peak memory, time and accuracy."""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from bench.convergence.words import ROWS
from bench.data import CONTEXT, VOCABULARY
from bench.figures import spread
from bench.memory.peak import Baseline
from bench.methods.sparse import accuracy, language_model, words
from bench.models import perceptron
from scrimp.bench.report import Row
from scrimp.bench.timing import seconds
from scrimp.nn import Linear4bit

_CPU = torch.device("cpu")
_WIDTHS, _LR, _EPOCHS = (784, 256, 256, 10), 0.03, 8


def _in_four_bits(widths: tuple[int, ...]) -> nn.Sequential:
    """Every layer is in 4 bits, the first and the last too."""
    pairs = enumerate(pairwise(widths))
    return nn.Sequential(*(Linear4bit(a, b, relu=number > 0) for number, (a, b) in pairs))


_PERCEPTRONS: dict[str, Callable[[tuple[int, ...]], nn.Module]] = {
    "fp32": partial(perceptron, activation=nn.ReLU),
    "4-bit": _in_four_bits,
}


def saved_bytes(model: nn.Module, x: Tensor) -> int:
    """Of all that autograd saves in a forward, but the parameters."""
    sizes, params = {}, {param.data_ptr() for param in model.parameters()}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    return sum(size for address, size in sizes.items() if address not in params)


def costs(quick: bool) -> list[Row]:
    """A forward and a backward of a deep perceptron. Each timed one gives a peak too."""
    layers, width, batch = (2, 64, 8) if quick else (16, 256, 16_384)
    models = {name: build((width,) * (layers + 1)) for name, build in _PERCEPTRONS.items()}
    x, peaks = torch.randn(batch, width), {name: list[float]() for name in models}

    def step(name: str) -> float:
        models[name].zero_grad()
        baseline = Baseline(_CPU)
        taken = seconds(lambda: models[name](x).sum().backward(), _CPU)
        peaks[name].append(baseline.rise() / 1e6)
        return taken

    times = {name: list[float]() for name in models}
    for _ in range(6):
        for name in models:
            times[name].append(1e3 * step(name))
    return [
        {
            "task": f"{layers} layers, {width} wide, batch {batch}, {name}",
            "saved MB": saved_bytes(model, x) / 1e6,
            "peak MB": spread(peaks[name][1:], 0),
            "ms": spread(times[name][1:], 0),
        }
        for name, model in models.items()
    ]


def images(name: str, seeds: int, quick: bool) -> Row:
    scores = []
    for seed in range(seeds):
        torch.manual_seed(seed)
        model = _PERCEPTRONS[name](_WIDTHS)
        scores.append(accuracy(model, _LR, 1 if quick else _EPOCHS, quick))
    saved = saved_bytes(model, torch.randn(128, _WIDTHS[0]))
    return {"task": f"Fashion-MNIST, {name}", "saved MB": saved / 1e6, "accuracy": spread(scores)}


def text(name: str, seeds: int, quick: bool) -> Row:
    """Norms, attention, GELU and the loss save as much as ever."""
    layer = nn.Linear if name == "fp32" else Linear4bit
    model, *_ = language_model(layer, 0, quick=True)
    saved = saved_bytes(model, torch.randint(VOCABULARY, (ROWS, CONTEXT + 1)))
    return {**words(name, layer, seeds, quick), "saved MB": saved / 1e6}


def run(arguments: argparse.Namespace) -> list[Row]:
    torch.manual_seed(0)
    seeds, quick = arguments.seeds, arguments.quick
    trained = (task(name, seeds, quick) for task in (images, text) for name in _PERCEPTRONS)
    return [*costs(quick), *trained]

"""What `compress_activations` saves on Fashion-MNIST, and what it costs in accuracy and time."""

import argparse
import statistics
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import scrimp
from bench.data import FASHION_MNIST, load_fashion_mnist
from bench.figures import spread_columns
from bench.memory.peak import Baseline, status_bytes
from bench.models import convolutional, warm_up_and_decay
from bench.ranks import on_ranks
from scrimp.bench.report import Row, positive
from scrimp.bench.timing import interleaved_times, seconds_a_call
from scrimp.memory import compress_activations

_BATCH = 128
# Large enough that Linux's count, which goes by pages, sees the smallest packed tensor.
_MEASURED_BATCH = 4096
_Data = tuple[Tensor, Tensor]


def _normalized() -> nn.Sequential:
    def layer(inputs: int, outputs: int) -> tuple[nn.Module, ...]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)

    return nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *(*layer(1, 16), nn.MaxPool2d(2), *layer(16, 32), nn.MaxPool2d(2), *layer(32, 32)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
    )


_MODELS: dict[str, Callable[[], nn.Module]] = {"plain": convolutional, "batchnorm": _normalized}
_SETTINGS: dict[str, Callable[[], AbstractContextManager[None]]] = {
    "exact": nullcontext,
    **{f"bits={bits}": partial(compress_activations, bits) for bits in (2, 4, 8)},
    "error_bound=0.25": partial(compress_activations, error_bound=0.25),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lossy-models", nargs="+", choices=_MODELS, default=list(_MODELS))
    lossy = list(_SETTINGS)[1:]
    parser.add_argument("--lossy-settings", nargs="+", choices=lossy, default=lossy[:1])
    parser.add_argument(
        "--lossy-seeds",
        nargs="*",
        type=int,
        default=[0, 1, 2],
        help="with none, nothing is trained",
    )
    parser.add_argument("--lossy-steps", type=positive, default=940, help="940 is two epochs")
    parser.add_argument("--fashion-mnist", type=Path, default=FASHION_MNIST, metavar="FOLDER")


def run(arguments: argparse.Namespace) -> list[Row]:
    folder, device = arguments.fashion_mnist, arguments.device
    train, test = (_load(folder, part, device) for part in ("train", "t10k"))
    settings = ["exact", *arguments.lossy_settings]
    rows: list[Row] = []
    for name in arguments.lossy_models:
        memory = {each: on_ranks(_memory, 1, device, name, each, folder) for each in settings}
        model, batch = _MODELS[name]().to(device), (train[0][:_BATCH], train[1][:_BATCH])
        steps = {setting: partial(_step, model, batch, setting) for setting in settings}
        times = interleaved_times(steps, 30, partial(seconds_a_call, device=device))
        for setting in settings:
            scores = [
                _accuracy(_trained(name, setting, train, seed, arguments.lossy_steps), test)
                for seed in arguments.lossy_seeds
            ]
            print(f"{name}, {setting}: {scores}", file=sys.stderr)
            saved, resident, peak = memory[setting]
            rows.append(
                {
                    "model": name,
                    "activations": setting,
                    "saved, MB": saved / 1e6,
                    "times smaller": memory["exact"][0] / saved,
                    "resident, MB": resident / 1e6,
                    "peak, MB": peak / 1e6,
                    **spread_columns("ms a step", times[setting], 1e3),
                    "accuracy, %": statistics.mean(scores) if scores else None,
                    "deviation": statistics.stdev(scores) if len(scores) > 1 else None,
                }
            )
    return rows


def _load(folder: Path, part: str, device: torch.device) -> _Data:
    images, labels = load_fashion_mnist(folder, part)
    return images.to(device), labels.to(device)


def _loss(model: nn.Module, batch: _Data, setting: str) -> Tensor:
    with _SETTINGS[setting]():
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


def _step(model: nn.Module, batch: _Data, setting: str) -> None:
    _loss(model, batch, setting).backward()


def _memory(device: torch.device, name: str, setting: str, folder: Path) -> list[int]:
    """The bytes that a forward leaves in use and resident, and the peak of two steps."""

    def in_use() -> int:
        is_cuda = device.type == "cuda"
        return torch.cuda.memory_allocated(device) if is_cuda else status_bytes("VmRSS")

    images, labels = _load(folder, "t10k", device)
    model, batch = _MODELS[name]().to(device), (images[:_MEASURED_BATCH], labels[:_MEASURED_BATCH])
    _step(model, batch, setting)  # This loads code and allocates the gradients.
    baseline, before = Baseline(device), in_use()
    for _ in range(2):
        _step(model, batch, setting)
    peak, loss = baseline.rise(), _loss(model, batch, setting)
    resident = in_use() - before
    Baseline(device)  # This hands back what is resident but free.
    saved = in_use() - before
    del loss
    return [saved, resident, peak]


def _trained(name: str, setting: str, data: _Data, seed: int, steps: int) -> nn.Module:
    """A seed gives every setting the same first weights and the same batches."""
    torch.manual_seed(seed)
    model = _MODELS[name]().to(data[0].device)
    optimizer = scrimp.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    schedule = warm_up_and_decay(optimizer, steps)
    for _ in range(steps):
        chosen = torch.randint(len(data[0]), (_BATCH,))
        optimizer.zero_grad()
        _step(model, (data[0][chosen], data[1][chosen]), setting)
        optimizer.step()
        schedule.step()
    return model


@torch.no_grad()
def _accuracy(model: nn.Module, data: _Data) -> float:
    guesses = torch.cat([model.eval()(part).argmax(1) for part in data[0].split(500)])
    return round(100 * float((guesses == data[1]).double().mean()), 2)

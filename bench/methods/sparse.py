"""`SparseLinear` beside dense layers and `torch.sparse`: time, a huge layer, and accuracy."""

import argparse
import warnings
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.testing import assert_close

from bench.convergence.words import ADAMW, ROWS
from bench.data import FASHION_MNIST, load_fashion_mnist, load_text
from bench.figures import spread
from bench.memory.peak import Baseline
from bench.models import Transformer, warm_up_and_decay
from scrimp._ops import extension
from scrimp.bench._figures import ratios
from scrimp.bench.report import Row
from scrimp.bench.timing import interleaved_times, seconds
from scrimp.nn import AllReLU, SparseLinear

_CPU = torch.device("cpu")
# Each is a width, a batch and the densities.
_TIMED = ((2048, 128, (0.001, 0.005, 0.02, 0.1, 0.3, 0.6)), (2048, 8, (0.02,)), (2048, 1, (0.02,)))
_WIDTHS, _LINKS_A_NEURON, _BATCH, _EPOCHS = (784, 1000, 1000, 1000), 44, 128, 8
# Each network's learning rate. With All-ReLU, training diverges at 0.1.
NETWORKS = {
    "dense": 0.03,
    "sparse, fixed": 0.1,
    "sparse, rewired": 0.1,
    "sparse, rewired, pruned": 0.1,
    "sparse, rewired, All-ReLU": 0.03,
}
_STEPS, _REWIRE_EVERY = 400, 50
_images, _text = cache(partial(load_fashion_mnist, FASHION_MNIST)), cache(load_text)


def _contenders(layer: SparseLinear, batch: int) -> dict[str, Callable[[], object]]:
    """A forward and both gradients in each way, checked against the dense layer."""
    x = torch.randn(batch, layer.in_features, requires_grad=True)
    gradient, coo = torch.randn(batch, layer.out_features), layer.to_sparse()
    dense, csr = coo.to_dense().requires_grad_(), coo.to_sparse_csr()
    # MKL takes 32-bit indices as they are.
    transpose = coo.t().coalesce().to_sparse_csr()
    narrow, transpose = (
        torch.sparse_csr_tensor(m.crow_indices().int(), m.col_indices().int(), m.values(), m.shape)
        for m in (csr, transpose)
    )

    def through(weight: Tensor, forward: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        output = forward()
        return output, *torch.autograd.grad(output, (x, weight), gradient)

    @torch.no_grad()
    def by_hand() -> tuple[Tensor, ...]:
        """torch's best sparse ops, with the transpose made beforehand and at no charge."""
        left, right = gradient.T.contiguous(), x.T.contiguous()
        of_weight = torch.sparse.sampled_addmm(narrow, left, right.T, beta=0)
        return (narrow @ right).T, (transpose @ left).T, of_weight

    coo, csr = coo.requires_grad_(), csr.requires_grad_()
    runs: dict[str, Callable[[], tuple[Tensor, ...]]] = {
        "scrimp": partial(through, layer.weight, lambda: layer(x)),
        "dense": partial(through, dense, lambda: x @ dense.T),
        "COO": partial(through, coo, lambda: torch.sparse.mm(coo, x.T).T),
        "CSR": partial(through, csr, lambda: torch.sparse.mm(csr, x.T).T),
        "CSR by hand": by_hand,
    }
    *expected, of_dense = runs["dense"]()
    expected.append(of_dense[tuple(coo.detach().indices())])
    for name in runs.keys() - {"dense"}:
        *actual, last = runs[name]()
        last = last.coalesce() if last.is_sparse else last
        actual.append(last if name == "scrimp" else last.values())
        assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    return dict(runs)


def _under(instruction_set: str, run: Callable[[], object]) -> None:
    usual = extension.instruction_set()
    extension.use_instruction_set(instruction_set)
    run()
    extension.use_instruction_set(usual)


def speeds(quick: bool) -> list[Row]:
    """A row for each of our instruction sets, while torch keeps its best."""
    rows: list[Row] = []
    sets = extension.instruction_sets()[1:] or extension.instruction_sets()
    for width, batch, densities in ((64, 8, (0.1,)),) if quick else _TIMED:
        for density in densities:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sparse (CSR|invariant)")
                runs = _contenders(SparseLinear(width, width, density, bias=False), batch)
                layer = runs.pop("scrimp")
                ours = {name: partial(_under, name, layer) for name in sets}
                times = interleaved_times({**runs, **ours}, 7, partial(seconds, device=_CPU))
            for own in sets:
                task = f"{width} wide, batch {batch}, density {density}, {own}"
                gains = {f"x {name}": spread(ratios(times[name], times[own]), 1) for name in runs}
                rows.append({"task": task, "ms": spread([1e3 * t for t in times[own]]), **gains})
    return rows


def huge_layer(quick: bool) -> Row:
    """Fits one batch of random targets, and rewires half way."""
    width, baseline = 2000 if quick else 50_000, Baseline(_CPU)
    layer, (x, target) = SparseLinear(width, width, 0.001), torch.randn(2, _BATCH, width)
    optimizer, losses = torch.optim.Adam(layer.parameters(), 0.02), []

    def step() -> None:
        optimizer.zero_grad()
        loss = mse_loss(layer(x), target)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    times = [seconds(step, _CPU) for _ in range(10)]
    rewiring = seconds(partial(layer.rewire, optimizer), _CPU)
    times += [seconds(step, _CPU) for _ in range(10)]
    return {
        "task": f"{width} wide, batch {_BATCH}, density 0.001",
        "ms": spread([1e3 * each for each in times], 0),
        "rewire ms": 1e3 * rewiring,
        "peak MB": baseline.rise() / 1e6,
        "loss": f"{losses[0]:.2f} to {losses[-1]:.2f}",
    }


def accuracy(
    model: nn.Module,
    lr: float,
    epochs: int,
    quick: bool,
    after_epoch: Callable[[torch.optim.Optimizer, int], None] = lambda *_: None,
) -> float:
    """Trains on Fashion-MNIST by SGD with a falling rate, and gives the test set's percentage."""
    images, labels = _images("t10k" if quick else "train")
    count = _BATCH if quick else len(images) // _BATCH * _BATCH
    optimizer = torch.optim.SGD(model.parameters(), lr, 0.9, weight_decay=2e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * count // _BATCH)
    for epoch in range(epochs):
        for batch in torch.randperm(len(images))[:count].split(_BATCH):
            optimizer.zero_grad()
            cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
        after_epoch(optimizer, epoch)
    if not quick:
        images, labels = _images("t10k")
    with torch.no_grad():
        return 100 * float((model(images[:count]).argmax(1) == labels[:count]).float().mean())


def trained(name: str, seed: int, quick: bool) -> tuple[float, int]:
    """One of `NETWORKS`: its accuracy, and its parameters at the end."""
    torch.manual_seed(seed)
    epochs, model = 3 if quick else _EPOCHS, nn.Sequential()
    for number, (a, b) in enumerate(pairwise(_WIDTHS)):
        density = _LINKS_A_NEURON * (a + b) / (a * b)
        own = len(_WIDTHS) * seed + number
        model.append(SparseLinear(a, b, density, seed=own) if "sparse" in name else nn.Linear(a, b))
        model.append(AllReLU(number) if "All-ReLU" in name else nn.ReLU())
    model.append(nn.Linear(_WIDTHS[-1], 10))

    def after_epoch(optimizer: torch.optim.Optimizer, epoch: int) -> None:
        # The last two epochs leave the links alone, so that the newest can learn.
        for layer in model:
            if isinstance(layer, SparseLinear) and "rewired" in name and epoch < epochs - 2:
                if "pruned" in name:
                    layer.prune(optimizer, 0.08)
                layer.rewire(optimizer)

    score = accuracy(model, NETWORKS[name], epochs, quick, after_epoch)
    return score, sum(p.numel() for p in model.parameters())


def language_model(
    new_layer: Callable[[int, int], nn.Module], seed: int, quick: bool
) -> tuple[Transformer, float, float]:
    """The small transformer with these layers in its blocks, its validation loss and its accuracy.

    The settings are those of the convergence benchmark, whatever the layers.
    """
    torch.manual_seed(seed)
    model, steps = Transformer(), 2 if quick else _STEPS
    for name, old in list(model.blocks.named_modules()):
        if isinstance(old, nn.Linear):
            model.blocks.set_submodule(name, new_layer(old.in_features, old.out_features))
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)
    schedule, generator = warm_up_and_decay(optimizer, steps), torch.Generator().manual_seed(seed)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(_text().batch(ROWS, generator)).backward()
        optimizer.step()
        schedule.step()
        for layer in model.modules() if step % _REWIRE_EVERY == 0 and step < 0.8 * steps else ():
            if isinstance(layer, SparseLinear):
                layer.rewire(optimizer)
    tokens, guesses = _text().validation[: 8 if quick else 512], []
    with model.head.register_forward_hook(lambda _, __, logits: guesses.append(logits.argmax(2))):
        loss = model.mean_loss(tokens)
    return model, loss, 100 * float((torch.cat(guesses) == tokens[:, 1:]).float().mean())


def words(name: str, new_layer: Callable[[int, int], nn.Module], seeds: int, quick: bool) -> Row:
    runs = (language_model(new_layer, seed, quick) for seed in range(seeds))
    models, losses, scores = zip(*runs, strict=True)
    row = {"task": f"transformer, {name}", "loss": spread(losses, 3), "accuracy": spread(scores)}
    return {**row, "parameters": sum(p.numel() for p in models[0].blocks.parameters())}


def _at_a_tenth(inputs: int, outputs: int) -> SparseLinear:
    return SparseLinear(inputs, outputs, 0.1, seed=int(torch.randint(1 << 62, ())))


def run(arguments: argparse.Namespace) -> list[Row]:
    torch.manual_seed(0)
    rows = [huge_layer(arguments.quick), *speeds(arguments.quick)]
    for name in NETWORKS:
        runs = [trained(name, seed, arguments.quick) for seed in range(arguments.seeds)]
        scores, sizes = zip(*runs, strict=True)
        row = {"task": f"Fashion-MNIST, {name}", "accuracy": spread(scores)}
        rows.append({**row, "parameters": max(sizes)})
    for name, layer in (("dense", nn.Linear), ("sparse, rewired", _at_a_tenth)):
        rows.append(words(name, layer, arguments.seeds, arguments.quick))
    return rows

"""Runs torch's own samples of modules and ops under each of our savers, against a plain run.

The samples are tiny, so each saver is made to drop or move all that it can:

- `fit` gets the lowest budget that it can reach, in a forward that ends with a large block.
- `offload_activations` and `checkpoint` swap tensors of every size, and wait until they have left.
- `compress_activations` packs tensors of every size. Its rounding is replaced by an exact copy, so
  that any other difference shows.
"""

import argparse
import contextlib
import copy
import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, cast
from unittest import mock

import torch
from torch import Tensor, nn

from scrimp import memory
from scrimp._layout import element_span
from scrimp._swap.port import as_place
from scrimp._torch_private import tree_leaves, tree_map_only
from scrimp.autograd import checkpoint
from scrimp.bench.report import Row, positive
from scrimp.memory._saved import compress, offload, packing
from scrimp.memory._saved.prefetch_queue import queue_for
from scrimp.memory._swapper import DEFAULT_IN_FLIGHT

SAVERS = ("fit", "offload_activations", "compress_activations", "checkpoint")
EXACT = "exact"
_BALLAST_BYTES = 64 << 20
# A refusal names the lowest peak with this margin.
_MARGIN = 1.02


class Sample(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]


def entries() -> list[Any]:
    """Importing these takes several seconds, and changes some of torch's settings for good."""
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

    return [*module_db, *(op for op in op_db if op.supports_autograd)]


def samples_of(entry: Any, device: torch.device, most: int) -> Iterator[Sample]:
    """At most so many for each variant, in float32, and spread over all that torch lists."""
    torch.manual_seed(0)

    def some(given: Any) -> list[Any]:
        listed = list(given)
        return listed[:: len(listed) // most or 1][:most]

    if hasattr(entry, "module_cls"):
        for training in (True, False):
            options = {"device": device, "dtype": torch.float32, "requires_grad": True}
            for given in some(entry.module_inputs_func(entry, training=training, **options)):
                built, called = given.constructor_input, given.forward_input
                module = entry.module_cls(*built.args, **built.kwargs).to(device).train(training)
                if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
                    module(*called.args, **called.kwargs)
                yield Sample(entry.name, module, (called.args, called.kwargs))
    elif torch.float32 in entry.supported_backward_dtypes(device.type):
        variants = {entry.full_name: entry.get_op()}
        if entry.inplace_variant and entry.supports_inplace_autograd:
            variants[f"{entry.full_name} in place"] = entry.inplace_variant
        for given in some(entry.sample_inputs(device, torch.float32, requires_grad=True)):
            for name, function in variants.items():
                yield Sample(name, function, ((given.input, *given.args), given.kwargs))


class _Probe(nn.Module):
    """Puts a sample between two other ops, so that its inputs and its outputs are activations."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = copy.deepcopy(function) if isinstance(function, nn.Module) else function

    def forward(self, arguments: tuple[Any, dict[str, Any]]) -> Tensor:
        loss = self._loss(*tree_map_only(Tensor, _activation, arguments))
        torch.empty(_BALLAST_BYTES, dtype=torch.uint8, device=loss.device)
        return loss

    def _loss(self, args: Any, kwargs: dict[str, Any]) -> Tensor:
        results = _tensors(self.function(*args, **kwargs))
        dense = (result.to_dense() for result in results if result.requires_grad)
        return torch.stack([torch.real(each.sin().sum()).float() for each in dense]).sum()


def _activation(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.layout == torch.strided else tensor


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _step(probe: _Probe, sample: Sample, call: Callable[..., Tensor]) -> list[Any]:
    """All that a user could look at afterwards."""
    torch.manual_seed(1)
    loss = call(sample.arguments)
    leaves = [t for t in (*_tensors(sample.arguments), *probe.parameters()) if t.requires_grad]
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
    dense = [None if gradient is None else gradient.to_dense() for gradient in gradients]
    state = [tensor.clone() for tensor in probe.state_dict().values()]
    return [loss.detach(), dense, state, torch.get_rng_state()]


def exact_copy(tensor: Tensor, **_: object) -> Any:
    """In place of `quantize`."""
    span = element_span(tensor)
    stretch = tensor.as_strided((len(span),), (1,), span.start).clone()
    return SimpleNamespace(nbytes=0, unpack=lambda _: stretch.clone())


def _steps(saver: str | None, sample: Sample, directory: str) -> list[Any]:
    """Two of them, since a first step under `fit` has no schedule."""
    probe = _Probe(sample.function)
    context: Any = contextlib.nullcontext()
    queue = queue_for(as_place(directory), DEFAULT_IN_FLIGHT)
    if saver == "fit":
        trial = _Probe(sample.function)
        memory.fit(trial, 1)
        try:
            trial(sample.arguments)
        except memory.BudgetError as error:
            memory.fit(probe, int(error.lowest / _MARGIN) + 1)
        else:
            raise AssertionError("a budget of one byte was not refused")
    elif saver == "offload_activations":
        context = memory.offload_activations(directory)
    elif saver == "compress_activations":
        context = memory.compress_activations(bits=8)

    def call(arguments: Any) -> Tensor:
        with context:
            if saver == "checkpoint":
                # The backward would take inputs that the program still holds from the program.
                loss = checkpoint(
                    probe, tree_map_only(Tensor, _activation, arguments), to=directory
                )
            else:
                loss = probe(arguments)
        # What has not left yet would come straight back.
        queue.port.settle(0)
        return cast(Tensor, loss)

    return [_step(probe, sample, call) for _ in range(2)]


def _are_same(actual: Any, expected: Any) -> bool:
    try:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return True


def outcomes(sample: Sample, directory: str) -> dict[str, str]:
    """For each saver: EXACT, "wrong", or its error. Empty if plain runs fail or disagree."""
    with (
        warnings.catch_warnings(),
        mock.patch.object(offload, "SMALLEST_SWAPPED", 1),
        mock.patch.object(compress, "_FEWEST_PACKED", 1),
        mock.patch.object(packing, "quantize", exact_copy),
    ):
        warnings.simplefilter("ignore")
        try:
            expected, again = (_steps(None, sample, directory) for _ in range(2))
        except Exception:
            return {}
        results = {}
        for saver in SAVERS if _are_same(again, expected) else ():
            try:
                is_exact = _are_same(_steps(saver, sample, directory), expected)
                results[saver] = EXACT if is_exact else "wrong"
            except Exception as error:
                results[saver] = f"{type(error).__name__}: {str(error)[:90]}"
        return results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--exact-samples", type=positive, default=3, help="of each module and op")


def run(arguments: argparse.Namespace) -> list[Row]:
    counts: Counter[tuple[str, str]] = Counter()
    names: dict[tuple[str, str], set[str]] = defaultdict(set)
    each = (samples_of(entry, arguments.device, arguments.exact_samples) for entry in entries())
    warnings.filterwarnings("ignore", module="torch|bench")
    for sample in itertools.chain.from_iterable(each):
        results = outcomes(sample, arguments.directory) or {"plain": "fails, or is not repeatable"}
        for key in results.items():
            counts[key] += 1
            names[key].add(sample.name)
    return [
        {
            "contender": saver,
            "outcome": outcome,
            "samples": count,
            "modules and ops": len(names[saver, outcome]),
            "which": ""
            if outcome == EXACT or saver == "plain"
            else ", ".join(sorted(names[saver, outcome])),
        }
        for (saver, outcome), count in sorted(counts.items())
    ]

"""A linear layer that stores only its links, and the activation that suits it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.optim import Optimizer

from scrimp import _layer_ops
from scrimp.nn import _carrying, _links
from scrimp.nn._inputs import as_matrix, operands
from scrimp.nn._links import Pattern

_MOST = 2**31 - 1
_SEEDS = 2**63 - 1
_SAVED_TOGETHER = ("weight", "row_starts", "columns", "column_starts", "is_pruned")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, *links: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, *links)
        ctx.shape, ctx.dtype = x.shape, x.dtype
        output = x.new_empty(len(x), len(links[0]) - 1, dtype=dtype)
        panels, values = _layer_ops.to_panels(x.contiguous()), weight.float()
        bias = None if bias is None else bias.float()
        return _layer_ops.sparse_product(panels, links[0], links[1], values, bias, output)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, row_starts, columns, column_starts, rows, by_column = ctx.saved_tensors
        panels = _layer_ops.to_panels(gradient.contiguous())
        of_input = of_weight = of_bias = None
        if ctx.needs_input_grad[1]:
            inputs = _layer_ops.to_panels(x.contiguous())
            of_weight = _layer_ops.sampled_product(panels, inputs, row_starts, columns)
            del inputs
        if ctx.needs_input_grad[0]:
            transpose = column_starts, rows, weight.index_select(0, by_column).float()
            output = gradient.new_empty(ctx.shape, dtype=ctx.dtype)
            of_input = _layer_ops.sparse_product(panels, *transpose, None, output)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.sum(0, dtype=torch.float32)
        return of_input, of_weight, of_bias, None, *[None] * len(Pattern._fields)


class SparseLinear(nn.Module):
    """A linear layer with a random share of the links, which never forms its dense matrix.

    `weight` has one element for each link. Output `r` has the links from `row_starts[r]` up to
    `row_starts[r + 1]`, and `columns` names their inputs. Sums are in fp32, whatever the dtype.

    The links are buffers, which DistributedDataParallel sends before each forward by default. Ranks
    agree on them anyway, so give it `forward_sync_buffers=False` (`broadcast_buffers=False` in
    older releases of torch).

    Args:
        in_features: the length of an input. `out_features`, `bias`, `device` and `dtype` are
            `torch.nn.Linear`'s too.
        density: the share of the `in_features * out_features` possible links that exist.
        seed: fixes the first links and all that grow later. torch's generator draws only the
            weights, so ranks have the same links however they are seeded. Layers of one size and
            density start with the same links too, unless you give them different seeds.
    """

    row_starts: Tensor
    columns: Tensor
    column_starts: Tensor
    is_pruned: Tensor
    """For each output, whether `prune` has cut it."""
    seed: Tensor
    """The seed of the next `rewire`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        density: float,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__()
        if not (1 <= in_features <= _MOST and 1 <= out_features <= _MOST):
            raise ValueError(
                f"got {in_features} input and {out_features} output features; give 1 to {_MOST}"
            )
        if not 0 < density <= 1:
            raise ValueError(f"density is {density}, but must be above 0 and at most 1")
        count = round(density * in_features * out_features)
        if not 1 <= count <= _MOST:
            raise ValueError(f"density {density} gives {count} links; choose one for 1 to {_MOST}")
        if not (isinstance(seed, int) and 0 <= seed <= _SEEDS):
            raise ValueError(f"seed is {seed!r}, but must be a whole number from 0 to {_SEEDS}")
        self.in_features, self.out_features, self._first_seed = in_features, out_features, seed
        self.weight = nn.Parameter(torch.empty(count, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(out_features)) if bias else None
        self.register_buffer("seed", self.weight.new_zeros((), dtype=torch.int64))
        self.register_buffer("is_pruned", self.weight.new_zeros(out_features, dtype=torch.bool))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the links from the seed, and the weights as He et al. do for their fan-in."""
        generator, count = torch.Generator().manual_seed(self._first_seed), len(self.weight)
        places = _links.distinct_numbers(count, self.in_features * self.out_features, generator)
        self._set_links(places, generator)
        self.is_pruned.zero_()
        self.weight.normal_(std=math.sqrt(2 / max(count / self.out_features, 1)))
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, input: Tensor) -> Tensor:
        """Takes any leading dimensions, as `torch.nn.Linear` does."""
        x, dtype = as_matrix(input, self.weight, self.in_features)
        links = [getattr(self, name) for name in Pattern._fields]
        output: Tensor = _Product.apply(x, *operands(self.weight, self.bias), dtype, *links)  # type: ignore[no-untyped-call]
        return output.view(*input.shape[:-1], self.out_features)

    @torch.no_grad()
    def rewire(self, optimizer: Optimizer | None, fraction: float = 0.3) -> None:
        """Drops the `fraction` of links nearest zero, and grows as many at random, with weight 0.

        The others keep their gradient and their state in `optimizer`, and new ones start afresh.
        Nothing is communicated: ranks with equal weights and seeds make the same choices.

        Weights change their positions in `weight`, so a running average of them must start again.
        The residuals of `distributed.compress` do not move either, which adds noise once.
        `ShardedOptimizer`, `LocalSteps` and FSDP can train fixed links only, and are refused here.

        Args:
            optimizer: the one that trains the layer, or None if there is no state to keep.
            fraction: from 0 to 1.
        """
        _carrying.require_whole(self.weight)
        count = _share(fraction, len(self.weight))
        kept = self.weight.abs().argsort(stable=True)[count:].sort().values
        places, generator = self._places()[kept], torch.Generator().manual_seed(int(self.seed))
        rows = (~self.is_pruned).nonzero()[:, 0]
        grown = _links.free_places(places, count, rows, self.in_features, generator)
        places, order = torch.cat([places, grown]).sort()
        _carrying.carry(
            self.weight, optimizer, nn.functional.pad(kept, (0, count), value=-1)[order]
        )
        self._set_links(places, generator)

    @torch.no_grad()
    def importance(self) -> Tensor:
        """For each output, the sum of the magnitudes of its weights."""
        _carrying.require_whole(self.weight)
        # The kernel adds in a fixed order, so ranks agree. On a GPU `index_add_` would not.
        sizes = self.weight.abs().float()
        ones = _layer_ops.to_panels(sizes.new_ones(1, self.in_features))
        sums = sizes.new_empty(1, self.out_features)
        return _layer_ops.sparse_product(ones, self.row_starts, self.columns, sizes, None, sums)[0]

    @torch.no_grad()
    def prune(self, optimizer: Optimizer | None, fraction: float) -> None:
        """Cuts every link of the least important `fraction` of the outputs that are left.

        `weight` and its state in `optimizer` get shorter. A cut output gives only its bias, and
        never grows links again. A new layer of the first size can load the checkpoint.

        It takes the arguments of `rewire`. DistributedDataParallel has fixed its buckets, so delete
        that wrapper first, and wrap the model again afterwards.
        """
        left = (~self.is_pruned).nonzero()[:, 0]
        cut = left[self.importance()[left].argsort(stable=True)[: _share(fraction, len(left))]]
        is_pruned, places = self.is_pruned.index_fill(0, cut, True), self._places()
        kept = (~is_pruned[places // self.in_features]).nonzero()[:, 0]
        if len(kept) == 0:
            raise ValueError(f"a fraction of {fraction} would cut every link; choose a smaller one")
        _carrying.carry(self.weight, optimizer, kept)
        self.is_pruned = is_pruned
        self._set_links(places[kept])

    def to_sparse(self) -> Tensor:
        """A detached copy of the matrix, as a sparse COO tensor of `torch.nn.Linear`'s shape."""
        indices = torch.stack([self._places() // self.in_features, self.columns])
        values, shape = self.weight.detach().clone(), (self.out_features, self.in_features)
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=True, check_invariants=False
        )

    def extra_repr(self) -> str:
        """The sizes, for printing."""
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, links={len(self.weight)}, bias={self.bias is not None}"

    def _places(self) -> Tensor:
        return _links.places_of(self.row_starts, self.columns, self.in_features)

    def _set_links(self, places: Tensor, generator: torch.Generator | None = None) -> None:
        pattern = _links.pattern_of(places, self.out_features, self.in_features)
        # Like the weights, links change in place unless their number does. So whatever holds the
        # tensors, such as a state dict or a CUDA graph, never pairs old links with new weights.
        old = getattr(self, "rows", None)
        fits = old is not None and (old.shape, old.device) == (places.shape, self.weight.device)
        for name, array in pattern._asdict().items():
            if fits:
                getattr(self, name).copy_(array)
            else:
                # The transpose's links follow from the rest, so checkpoints leave them out.
                is_saved = name not in ("rows", "by_column")
                self.register_buffer(name, array.to(self.weight.device), persistent=is_saved)
        if generator is not None:
            self.seed.copy_(torch.randint(_SEEDS, (), generator=generator, device="cpu"))

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, *arguments: Any, **options: Any
    ) -> None:
        """Takes the checkpoint's number of links, which pruning may have made smaller."""
        names = [prefix + name for name in _SAVED_TOGETHER]
        saved = [state_dict[name] for name in names if name in state_dict]
        if saved and not (len(saved) == len(names) and self._can_load(*saved[:4])):
            raise ValueError(
                f"the checkpoint's {names} are not the links of {self.in_features} inputs and "
                f"{self.out_features} outputs; load them all, as a layer of that size saved them"
            )
        if saved and len(saved[0]) != len(self.weight):
            _carrying.require_unwrapped(self.weight)
            _carrying.resize(self.weight, len(saved[0]))
            self._set_links(_links.places_of(saved[1], saved[2], self.in_features))
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)
        if saved and not self.weight.is_meta:
            self._set_links(self._places())

    def _can_load(self, weight: Tensor, starts: Tensor, columns: Tensor, others: Tensor) -> bool:
        return (
            (starts.shape, others.shape) == (self.row_starts.shape, self.column_starts.shape)
            and columns.shape == weight.shape == (weight.numel(),)
            and starts.dtype == columns.dtype == torch.int32
            and _links.is_valid(starts, columns, self.in_features)
        )


def _share(fraction: float, count: int) -> int:
    if not 0 <= fraction <= 1:
        raise ValueError(f"fraction is {fraction}, but must be from 0 to 1")
    return round(fraction * count)


class AllReLU(nn.Module):
    """The alternated left ReLU of Curci, Mocanu and Pechenizkiy (2021), for sparse networks.

    Negative inputs have the slope `-alpha` after the first hidden layer, `alpha` after the second,
    and so on by turns.

    Args:
        layer: the number of the hidden layer that it follows, counted from 0.
        alpha: the size of the slope.
    """

    def __init__(self, layer: int, alpha: float = 0.6) -> None:
        super().__init__()
        if not (isinstance(layer, int) and layer >= 0 and 0 <= alpha < math.inf):
            raise ValueError(
                f"got layer={layer} and alpha={alpha}; number the layer from 0, and give a finite "
                "alpha of at least 0"
            )
        self.slope = alpha if layer % 2 else -alpha

    def forward(self, input: Tensor) -> Tensor:
        """Leaves positive elements as they are, and multiplies the rest by the slope."""
        return nn.functional.leaky_relu(input, self.slope)

    def extra_repr(self) -> str:
        """The slope, for printing."""
        return f"slope={self.slope}"

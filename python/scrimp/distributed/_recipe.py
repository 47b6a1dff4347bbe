"""Which codec each parameter uses, in each direction."""

from dataclasses import dataclass

from torch import Tensor

from scrimp.codecs import Codec, Exact, Rotated
from scrimp.codecs._codec import require_codec

# Longer vectors are flattened matrices, and must be compressed as those are.
_LONGEST_VECTOR = 1 << 14


@dataclass(frozen=True)
class Route:
    up: Codec
    down: Codec


@dataclass(frozen=True)
class Recipe:
    """Different codecs for different traffic. Accepted wherever a codec is.

    Args:
        up: for gradients, on their way to their owner.
        down: for what the owner sends back: the update, or under `compress` the mean gradient.
        vectors: both ways for biases and gains, which are few and matter much: parameters with
            fewer than two dimensions and at most 16,384 elements.
    """

    up: Codec
    down: Codec
    vectors: Codec | None = None

    def __post_init__(self) -> None:
        for codec in (self.up, self.down, self.vectors or self.up):
            require_codec(codec)


UNCOMPRESSED = Route(Exact(), Exact())
DEFAULT = Recipe(Rotated(1), Rotated(1), vectors=Rotated(4))


def as_recipe(codec: Codec | Recipe) -> Recipe:
    return codec if isinstance(codec, Recipe) else Recipe(codec, codec)


def route_for(param: Tensor, recipe: Recipe) -> Route:
    if recipe.vectors is not None and param.dim() < 2 and param.numel() <= _LONGEST_VECTOR:
        return Route(recipe.vectors, recipe.vectors)
    return Route(recipe.up, recipe.down)

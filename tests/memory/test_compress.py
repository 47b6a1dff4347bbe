"""What `compress_activations` rounds, what it leaves alone, and what it frees."""

import contextlib
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from scrimp.memory import compress_activations
from tests.memory.test_packing import LAYOUTS, allocations, assert_same_layout
from tests.support.tensors import DTYPES, assert_equal

pytestmark = pytest.mark.kernels


def activation(*shape, **options):
    return torch.randn(*shape, requires_grad=True, **options) * 1


def plain_and_compressed(function, *leaves, **options):
    """The gradients of both runs, whose forwards must agree exactly."""
    results = []
    for context in (contextlib.nullcontext(), compress_activations(**options or {"bits": 2})):
        torch.manual_seed(1)
        with context:
            y = function(*(leaf * 1 for leaf in leaves))
        results.append((y, torch.autograd.grad(y, leaves, torch.randn_like(y))))
    assert_equal(results[1][0], results[0][0])
    return results[0][1], results[1][1]


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(2), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Flatten(), nn.Linear(16 * 6 * 6, 10)),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bound", [0.3, 0.02])
def test_the_backward_sees_each_element_within_the_bound(device, dtype, bound):
    x = activation(5, 400, dtype=dtype, device=device)
    weight = torch.ones_like(x, requires_grad=True)
    with compress_activations(error_bound=bound):
        y = x * weight
    [seen] = torch.autograd.grad(y, weight, torch.ones_like(y))
    errors = (seen.double() - x.double()).abs()
    assert (errors <= bound).all() and errors.max() > bound / 4


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_block_takes_as_many_values_as_the_bits_allow(device, bits):
    x = activation(256, device=device)
    with compress_activations(bits):
        y = x.sin()
    seen = y.grad_fn._saved_self
    assert 2 ** (bits - 2) < len(seen.unique()) <= 2**bits
    assert ((seen - x).abs() <= (x.max() - x.min()) / (2**bits - 1)).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_shared", [False, True])
def test_views_keep_their_strides(layout, is_shared):
    whole = activation(6, 4, 9, 11)
    x = LAYOUTS[layout](whole)
    with compress_activations(error_bound=0.01):
        results = [whole.sin(), x.sin()] if is_shared else [x.sin()]
    seen = results[-1].grad_fn._saved_self
    assert_same_layout(seen, x)
    assert ((seen - x).abs() <= 0.01).all()


EXACT = {
    "relu": torch.relu,
    "relu of a slice, in place": lambda x: x[:, :, :5].relu_(),
    "dropout": lambda x: functional.dropout(x, 0.3),
    "max pooling": lambda x: functional.max_pool2d(x, 3, 2, 1),
    "where": lambda x: torch.where(x > 0, x, 0),
    "topk": lambda x: x.topk(5).values,
    "log_softmax": lambda x: x.log_softmax(-1),
    "cross_entropy": lambda x: functional.cross_entropy(x.flatten(1), torch.arange(8)),
    "mse_loss": lambda x: functional.mse_loss(x, torch.ones_like(x)),
    "logsumexp": lambda x: x.logsumexp(-1),
    "max": lambda x: x.max() + x.amax(1),
    "clamp and log": lambda x: x.clamp(min=1e-6).log(),
    "division": lambda x: 1 / x + x / x.flip(0) + x**-1,
    "roots": lambda x: x.abs().sqrt() + x.abs() ** 0.5,
    "normalize": functional.normalize,
    "a constant factor": lambda x: x * torch.randn(x.shape),
    "float64": lambda x: x.double().sin(),
}


@pytest.mark.parametrize("name", EXACT)
def test_these_gradients_are_exact(device, name):
    with device:
        x = torch.randn(8, 8, 12, 12, requires_grad=True)
        assert_equal(*plain_and_compressed(EXACT[name], x))


@pytest.mark.parametrize(
    ("norm", "names"),
    [
        (nn.BatchNorm1d(300), ("result1", "result2", "running_mean", "running_var", "weight")),
        (nn.LayerNorm(4), ("result1", "result2")),
        (nn.GroupNorm(150, 300), ("result1", "result2", "weight")),
    ],
)
def test_a_norm_keeps_its_statistics_and_rounds_its_input(norm, names):
    x = activation(4, 300, 4)
    plain = norm(x)
    with compress_activations(2):
        y = norm(x)
    assert_equal(*([getattr(t.grad_fn, f"_saved_{name}") for name in names] for t in (y, plain)))
    assert not torch.equal(y.grad_fn._saved_input, x)


def test_a_statistic_written_by_hand_stays_exact():
    x = activation(300, 8)
    with compress_activations(2):
        y = x * (mean := x.mean(1, keepdim=True))
    assert_equal(y.grad_fn._saved_other, mean)


@pytest.mark.parametrize("kind", ["trained", "frozen", "computed", "bare"])
@pytest.mark.parametrize("autocast", [False, True])
def test_weights_stay_exact(kind, autocast):
    # The input has as many elements as the weight, so size cannot tell them apart.
    layer, x = nn.Linear(32, 32), torch.randn(32, 32, requires_grad=True)
    layer.requires_grad_(kind != "frozen")
    if kind == "computed":
        nn.utils.parametrizations.weight_norm(layer)
    bare = torch.randn(32, 32, requires_grad=True)
    function = (lambda x: x @ bare) if kind == "bare" else layer
    assert_equal(*plain_and_compressed(torch.autocast("cpu", enabled=autocast)(function), x))


def test_a_tensor_that_one_op_may_round_is_still_exact_for_another():
    x = activation(1000)
    with compress_activations(2):
        rounded, finer, exact = x.sin(), functional.leaky_relu(x), x.abs()
    errors = [(y.grad_fn._saved_self - x).abs().max() for y in (rounded, finer, exact)]
    assert errors[0] > 0.5 and 0 < errors[1] < 0.04 and errors[2] == 0


def test_a_product_reads_the_relus_copy_with_half_the_squared_error():
    with compress_activations(2):
        x = activation(8, 1024).relu()
        y = x * torch.ones_like(x, requires_grad=True)
    for_relu, for_product = x.grad_fn._saved_result, y.grad_fn._saved_self
    assert_equal(for_relu.sign(), x.sign())
    assert 0 < (for_product - x).square().sum() < 0.6 * (for_relu - x).square().sum()


def test_a_storage_is_held_once_and_the_original_is_freed():
    leaf = torch.randn(64, 256, requires_grad=True)

    def forward():
        with compress_activations(2):
            x = leaf.relu()
            return sum(view.sin().sum() for view in (x, x.t(), x[3:], x[:, ::2]))

    _, _, held = allocations(forward)
    assert held == 64 * (8 + 64) + 4


def test_a_graph_that_is_dropped_frees_what_it_kept():
    with compress_activations(2):
        y = activation(300).log_softmax(0)
    storage = weakref.ref(y.untyped_storage())
    del y
    assert storage() is None


def test_a_convnet_holds_a_twelfth():
    model, x = convnet(), torch.randn(32, 3, 16, 16)
    _, _, plain = allocations(lambda: model(x).sum())
    with compress_activations(2):
        _, _, compressed = allocations(lambda: model(x).sum())
    assert plain > 12 * compressed


@pytest.mark.parametrize("kind", ["convnet", "transformer", "lstm"])
def test_whole_models_get_nearly_the_same_gradients(kind):
    model, x = {
        "convnet": lambda: (convnet(), torch.randn(8, 3, 16, 16)),
        "transformer": lambda: (nn.TransformerEncoderLayer(32, 2, 64), torch.randn(24, 4, 32)),
        "lstm": lambda: (nn.LSTM(32, 32), torch.randn(6, 16, 32)),
    }[kind]()
    gradients = []
    for context in (contextlib.nullcontext(), compress_activations(8)):
        torch.manual_seed(1)
        with context:
            y = model(x)[0] if kind == "lstm" else model(x)
        gradients.append(torch.autograd.grad(y, [*model.parameters()], torch.randn_like(y)))
    scale = max(g.abs().max() for g in gradients[0])
    torch.testing.assert_close(*gradients, rtol=0, atol=0.02 * float(scale))
    assert not all(map(torch.equal, *gradients))


@pytest.mark.parametrize("function", [torch.sin, torch.log])
def test_a_change_in_place_is_still_caught(function):
    x = activation(300)
    with compress_activations(2):
        y = function(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_changed_tensor_is_packed_again():
    x = activation(300)
    with compress_activations(error_bound=0.01):
        results = x.sin(), x.add_(5).sin()
    assert ((results[1].grad_fn._saved_self - x).abs() <= 0.01).all()


def test_a_backward_inside_the_context_rounds_nothing_that_it_recomputes():
    x, gradient = torch.randn(8, 300, requires_grad=True), torch.randn(8, 300)
    with compress_activations(2):
        checkpoint(torch.log_softmax, x, 1, use_reentrant=True).backward(gradient)
    assert_equal(x.grad, torch.autograd.grad(x.log_softmax(1), x, gradient)[0])


def test_the_context_can_be_used_again_and_leaves_nothing_behind():
    x, context = activation(300), compress_activations(2)
    for _ in range(2):
        with pytest.raises(KeyError), context:
            assert not torch.equal(x.sin().grad_fn._saved_self, x)
            raise KeyError
        assert_equal(x.sin().grad_fn._saved_self, x)


def test_a_compiled_model_is_refused():
    compiled = torch.compile(lambda x: x.sin().log_softmax(0), backend="aot_eager")
    for _ in range(2):
        with (
            pytest.raises(RuntimeError, match="call the model uncompiled"),
            compress_activations(2),
        ):
            compiled(activation(300))


def test_bad_options_are_refused_at_once():
    with pytest.raises(ValueError, match="pass exactly one"):
        compress_activations()

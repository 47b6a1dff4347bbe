"""Small models, each with something that a tape could get wrong."""

import ctypes

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.memory.fit.helpers import Case

CASES = {}


def listed(build):
    CASES[build.__name__] = build
    return build


class Repeated(nn.Module):
    """Linear layers, with `between(x, layer)` applying each."""

    def __init__(self, between, depth=12, width=64):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.between = between

    def forward(self, x):
        for layer in self.layers:
            x = self.between(x, layer)
        return x


class MeanSquare(nn.Module):
    def forward(self, x):
        return x.float().square().mean()


def on_rows(model, share=0.5, shape=(1024, 64)):
    x = torch.randn(shape)
    return Case(nn.Sequential(model, MeanSquare()), lambda model, _: model(x), share)


@listed
def chain(depth=24):
    return on_rows(Repeated(lambda x, layer: layer(x).tanh(), depth))


@listed
def dropout():
    return on_rows(Repeated(lambda x, layer: x + F.dropout(F.gelu(layer(x)), 0.2)), 0.3)


@listed
def noise():
    generator = torch.Generator()

    def between(x, layer):
        generator.manual_seed(int(torch.randint(1000, ())))
        scale = torch.rand(x.shape, generator=generator)
        return F.rrelu(layer(x) * scale + torch.randn_like(x), training=True).sin()

    return on_rows(Repeated(between, 8), 0.4)


@listed
def in_place_and_views():
    def between(x, layer):
        y = layer(x)
        y[:, :16].mul_(2).sigmoid_()
        z = y.t().contiguous().t().add_(x)
        first, second = z.chunk(2, dim=1)
        out = torch.zeros_like(x)
        out[:, ::2] = first.cos()
        out[:, 1::2] = second.sin() * first.sin()
        return out.relu_()

    return on_rows(Repeated(between, 10))


@listed
def complex_numbers():
    def between(x, layer):
        spectrum = torch.fft.rfft(layer(x))
        return torch.fft.irfft(spectrum * spectrum.conj().sin().sgn().detach()).tanh()

    def squared(x, layer):
        z = torch.view_as_complex(layer(x).view(-1, 32, 2))
        return torch.view_as_real(z * z.conj() + z.exp()).flatten(1).tanh()

    return on_rows(nn.Sequential(Repeated(between, 2), Repeated(squared, 8)), 0.75)


class _CubeInNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.zeros_like(x)
        np.power(x.detach().numpy(), 3, out=result.numpy())
        ctx.save_for_backward(x)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0].square() * gradient + 0 * ctx.saved_tensors[0]


def _halve_by_address(x):
    """As a kernel would that is called around the dispatcher."""
    np.ctypeslib.as_array((ctypes.c_float * x.numel()).from_address(x.data_ptr()))[:] *= 0.5


class HalveInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        _halve_by_address(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


class HalvedSine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        _halve_by_address(result := x.sin())
        ctx.save_for_backward(x)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos() / 2


class _Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        return torch.ops.aten.silu_backward(gradient, *ctx.saved_tensors)


def _times_a_half(x):
    _halve_by_address(half := torch.ones_like(x))
    return x * half


@listed
def hidden_kernels():
    kernels = _CubeInNumpy.apply, HalveInPlace.apply, HalvedSine.apply, _times_a_half
    stages = (
        Repeated(lambda x, layer, f=f: f(layer(x)).view_as(x).sin().cos().sin().cos(), 2)
        for f in kernels
    )
    return on_rows(nn.Sequential(*stages), 0.45)


@listed
def function_of_plain_ops():
    return on_rows(Repeated(lambda x, layer: _Swish.apply(layer(x)), 16), 0.35)


@listed
def own_checkpoints():
    def between(x, layer):
        inner = checkpoint(lambda x: F.dropout(layer(x).tanh()).sin(), x, use_reentrant=False)
        return inner.cos().sin().cos()

    return on_rows(Repeated(between, 12), 0.6)


@listed
def reentrant_checkpoints():
    def between(x, layer):
        inner = checkpoint(lambda x: F.dropout(x.tanh()).sin(), layer(x), use_reentrant=True)
        return inner.cos().sin()

    return on_rows(Repeated(between, 12))


@listed
def spectral_norm():
    model = Repeated(lambda x, layer: layer(x).sin().cos())
    for layer in model.layers:
        nn.utils.parametrizations.spectral_norm(layer)
    return on_rows(model)


@listed
def sparse_graph():
    adjacency = (torch.rand(1024, 1024) < 0.005).float().to_sparse()
    return on_rows(Repeated(lambda x, layer: torch.sparse.mm(adjacency, layer(x)).tanh(), 20), 0.6)


class UNet(nn.Module):
    def __init__(self, width=8, depth=3):
        super().__init__()

        def block(inputs, norm):
            return nn.Sequential(
                *(nn.Conv2d(inputs, width, 3, padding=1), norm, nn.ReLU(inplace=True)),
                *(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.SiLU()),
            )

        self.down = nn.ModuleList(block(width, nn.GroupNorm(2, width)) for _ in range(depth))
        norms = (nn.InstanceNorm2d(width, track_running_stats=True) for _ in range(depth))
        self.up = nn.ModuleList(block(2 * width, norm) for norm in norms)

    def forward(self, *, image):
        skips = []
        for block in self.down:
            skips.append(block(image))
            image = F.max_pool2d(skips[-1], 2)
        for block in self.up:
            image = block(torch.cat([F.interpolate(image, scale_factor=2), skips.pop()], 1))
        return {"mask": image, "sizes": [len(image)]}


@listed
def u_net():
    image = torch.randn(4, 8, 48, 48)
    return Case(UNet(), lambda model, _: model(image=image)["mask"].sum(), 0.7)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(32, 32, 2, dropout=0.1), nn.GRU(32, 32)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0]


@listed
def recurrent():
    return on_rows(Recurrent(), 0.8, (12, 128, 32))


@listed
def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 128, batch_first=True, norm_first=True)
    return on_rows(nn.TransformerEncoder(layer, 4, enable_nested_tensor=False), 0.35, (8, 64, 32))


@listed
def frozen_under_autocast():
    model = Repeated(lambda x, layer: F.layer_norm(x + layer(x).tanh(), (64,)), 16)
    model.layers[1::2].requires_grad_(False)
    x = torch.randn(512, 64)

    def loss(model, _):
        with torch.autocast("cpu"):
            return model(x).sum()

    return Case(model, loss)


_SIZES = {
    "vocab_size": 200,
    "hidden_size": 32,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}


def _language_case(model, share):
    tokens = torch.randint(200, (4, 64))
    return Case(model.train(), lambda model, _: model(input_ids=tokens, labels=tokens).loss, share)


@listed
def bert():
    from transformers import BertConfig, BertForMaskedLM

    return _language_case(BertForMaskedLM(BertConfig(**_SIZES)), 0.3)


@listed
def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=200, n_embd=32, n_layer=4, n_head=4)
    return _language_case(GPT2LMHeadModel(config), 0.3)


@listed
def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return _language_case(LlamaForCausalLM(LlamaConfig(**_SIZES, num_key_value_heads=2)), 0.4)


@listed
def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[32, 64], depths=[3, 3])
    images, labels = torch.randn(8, 3, 64, 64), torch.randint(2, (8,))
    model = ResNetForImageClassification(config).train()
    return Case(model, lambda model, _: model(images, labels=labels).loss)

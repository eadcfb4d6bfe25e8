"""Checks of the Triton kernels against float64, for a GPU and for Triton's interpreter alike."""

from dataclasses import replace
from itertools import product

import torch
import torch.nn.functional as F

from pipeline.model.llada.attention import SDPA, TRITON, find_boundaries
from pipeline.model.llada.kernels import linear, norm
from tests.support.checkpoints import engine_for, flat, noise_images


def random_tensors(device, *shapes):
    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(shape, generator=generator, device=device) for shape in shapes]


def portable(device):
    return replace(
        linear.PORTABLE, tma=device != "cpu" and torch.cuda.get_device_capability()[0] >= 9
    )


def check_linear(device, dtype, shapes):
    """`shapes` are (tokens, inputs, outputs). A CPU tries the tilings of every kind of GPU."""
    for (tokens, inputs, outputs), epilogue in product(shapes, linear.HOPPER):
        sizes = (tokens, inputs), (outputs, inputs), outputs, (tokens + 1, outputs)
        x, weight, bias, residual = random_tensors(device, *sizes)
        x, weight, bias = x.to(dtype), (weight / inputs**0.5).to(dtype), bias.to(dtype)
        plain = F.linear(x.double(), weight.double(), bias.double())
        wanted = {"none": plain, "gelu": F.gelu(plain), "add": plain + residual[:-1]}[epilogue]
        # The interpreter has no reducing store.
        hopper = replace(linear.HOPPER[epilogue], reduces=False) if device == "cpu" else None
        for tiling in hopper, portable(device):
            out = residual.to(torch.float32 if epilogue == "add" else dtype, copy=True)
            linear.multiply(x, weight, bias, out[:-1], epilogue, tiling)
            rounding = torch.finfo(out.dtype).eps
            torch.testing.assert_close(out[:-1].double(), wanted, atol=1e-4, rtol=rounding)
            assert torch.equal(out[-1], residual[-1].to(out.dtype))


def check_gelu(device):
    """A bias alone, stored as float32, shows the epilogue's own error."""
    values = torch.linspace(-12, 12, 2048, device=device)
    values[:3] = torch.tensor([torch.nan, torch.inf, 6e4])
    x, weight = (torch.zeros(rows, 64, dtype=torch.float16, device=device) for rows in (1, 2048))
    out = torch.empty(1, 2048, device=device)
    linear.multiply(x, weight, values, out, "gelu", portable(device))
    assert not out[0, :2].isfinite().any()
    torch.testing.assert_close(out[0, 2:].double(), F.gelu(values[2:].double()), atol=1e-6, rtol=0)


def check_norm(device, width):
    layer = torch.nn.LayerNorm(width, 0.01, device=device).requires_grad_(False)
    x, layer.weight[:], layer.bias[:] = random_tensors(device, (5, width), width, width)
    x += 100
    torch.testing.assert_close(
        norm.layer_norm(x, layer, torch.float32), layer(x), atol=2e-4, rtol=0
    )


def check_attention(device, dim):
    lengths = [130, 1, 128, 37]
    bounds = find_boundaries(lengths, torch.device(device))
    (qkv,) = random_tensors(device, (sum(lengths), 3, 2, dim))
    qkv = qkv.half()
    wanted = SDPA.run(qkv.double(), bounds)
    torch.testing.assert_close(TRITON.run(qkv, bounds).double(), wanted, atol=2e-3, rtol=0)
    qkv[130] = torch.nan
    assert TRITON.run(qkv, bounds).isnan().any((1, 2)).nonzero().tolist() == [[130]]


def check_fused_encoder(device, model):
    fused = engine_for(model, device, precision="fp16", fused=True)
    assert fused.details["fused"]
    images = noise_images([(12, 20), (1, 1), (9, 7)])
    wanted = flat(engine_for(model).encode_pixels(images).ids)
    assert (flat(fused.encode_pixels(images).ids) == wanted).mean() >= 0.99
    (pixels,), encoder = random_tensors(device, (70, 768)), fused.encoder
    x = torch.zeros(70, encoder.config.hidden_size, device=device)
    encoder.fused.add_patches(x, pixels)
    exact = F.linear(pixels.double(), encoder.patch_weight.double(), encoder.patch_bias.double())
    torch.testing.assert_close(x.double(), exact, atol=5e-5, rtol=0)

"""Running products that may leave the float range along the way."""

from typing import Any

import torch
from torch import Tensor

from nanlab.safe._inputs import as_floats, widen
from nanlab.safe._scans import previous, running_sum, times_power_of_two


def cumprod(x: Tensor, dim: int) -> Tensor:
    """The running product along `dim`. An overflow that the loss does not use leaves the gradient right.

    Products that stray far from 1 move to float64, and then to a mantissa and a separate exponent,
    so one that comes back into range, or meets a zero, has its true value and gradient. An inf
    or NaN factor that the loss does use makes the other used factors' gradients inf or NaN.

    >>> x = torch.tensor([3.4e38, 2.0], requires_grad=True)
    >>> safe.cumprod(x, 0)[0].backward()
    >>> x.grad.tolist()
    [1.0, 0.0]
    """
    (x,) = as_floats(x)
    products = widen(x).cumprod(dim)
    if x.ndim == 0 or x.numel() == 0 or _well_in_range(products):
        return products.to(x.dtype)
    wide = x.double()
    # torch copes with zeros, as long as the factors around them stay in range.
    if _well_in_range(wide.detach().masked_fill(x == 0, 1).cumprod(dim)):
        return wide.cumprod(dim).to(x.dtype)
    return _Cumprod.apply(wide.movedim(dim, -1)).movedim(-1, dim).to(x.dtype)


def _well_in_range(products: Tensor) -> bool:
    """Whether torch's backward, which multiplies each product by its gradient, has room to spare."""
    if torch.compiler.is_compiling():
        return False
    sizes, limit = products.detach().abs(), torch.finfo(products.dtype).max ** (1 / 3)
    try:
        return 1 / limit < sizes.amin().item() and sizes.amax().item() < limit
    except RuntimeError:  # vmap does not let Python look at values
        return False


class _Cumprod(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        balanced, exponent = _balance(x)
        return times_power_of_two(balanced.cumprod(-1), exponent)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        # Factors after the last output that the loss uses cannot matter, whatever they hold.
        needed = grad.bool().flip(-1).cumsum(-1).flip(-1) > 0
        result = _gradient(x.detach().where(needed, 1), grad.detach())
        if torch.is_grad_enabled():
            # For second derivatives, add a zero that has the slopes of the same formula in plain float64.
            x = x.where(needed | x.detach().masked_fill(x == 0, 1).cumprod(-1).isfinite(), 1)
            plain = previous(x.cumprod(-1), 1) * _horner(grad, x)
            result = result + (plain - plain.detach()).where(plain.isfinite(), 0)
        return result


def _balance(x: Tensor) -> tuple[Tensor, Tensor]:
    """Move powers of two out of the factors, exactly: cumprod(x) = cumprod(balanced) * 2**exponent."""
    # A zero counts as smaller than all the other factors together could make up for.
    sizes = x.abs().log2().where(x.isfinite(), 0).masked_fill(x == 0, -2200.0 * x.shape[-1])
    exponent = sizes.cumsum(-1).round()
    return times_power_of_two(x, previous(exponent) - exponent), exponent


def _horner(grad: Tensor, x: Tensor) -> Tensor:
    """grad[i] + x[i + 1] * (grad[i + 1] + x[i + 2] * (...)) at each i."""
    return running_sum(grad.flip(-1), previous(x.flip(-1))).flip(-1)


def _gradient(x: Tensor, grad: Tensor) -> Tensor:
    """The product before each factor times Horner's sum after it: no division, so zeros need no care."""
    balanced, exponent = _balance(x)
    # Measure each sum in units of its largest term. An unused output has size log2(0), and never sets the unit.
    sizes = (exponent + grad.abs().log2().where(grad.isfinite(), 0)).round()
    unit = sizes.flip(-1).cummax(-1).values.flip(-1).clamp_min(-(2.0**1000))
    after = _horner(times_power_of_two(grad, exponent - unit), balanced * (unit - previous(unit)).clamp_max(0).exp2())
    return times_power_of_two(previous(balanced.cumprod(-1), 1) * after, previous(exponent) - exponent + unit)

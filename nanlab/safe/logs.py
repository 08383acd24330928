"""Logs of probabilities that may be exactly zero."""

from math import inf
from typing import Any

import torch
from torch import Tensor

from nanlab.safe._inputs import as_floats, widen


def log(x: Tensor) -> Tensor:
    """log(x), which is -inf at 0. There a zero incoming gradient stays zero, and any other is infinite.

    The gradient is exact where the loss ignores the -inf outputs. A loss that exponentiates one
    again, such as logsumexp(safe.log(w)), gets a finite, wrong gradient at the zero.

    >>> p = torch.tensor([0.25, 0.0], requires_grad=True)
    >>> safe.log(p)[0].backward()
    >>> p.grad.tolist()
    [4.0, 0.0]
    """
    return _Log.apply(*as_floats(x))


def _divide_used(grad: Tensor, x: Tensor) -> Tensor:
    # An element that the loss ignores arrives with gradient 0. Make its 0 / 0 a 0 / inf, which is 0.
    return grad / torch.where(grad.bool() | x.bool(), x, inf)


class _Log(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.log()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return _divide_used(grad, x)


def log_normalize(weights: Tensor, dim: int | tuple[int, ...] = -1) -> Tensor:
    """log(weights / weights.sum(dim)). A zero weight gives -inf, and still gets its gradient through the sum.

    A row of zeros is -inf throughout. As with `log`, the gradient is exact where the loss ignores
    the -inf outputs, and finite but wrong at a zero if the loss exponentiates one again.

    >>> w = torch.tensor([1.0, 0.0, 3.0], requires_grad=True)
    >>> safe.log_normalize(w)[0].backward()
    >>> w.grad.tolist()
    [0.75, -0.25, -0.25]
    """
    (weights,) = as_floats(weights)
    if weights.numel() == 0:
        return weights - weights.sum(dim, keepdim=True)
    return _LogNormalize.apply(widen(weights), dim).to(weights.dtype)


def _total(weights: Tensor, dim: int | tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The sum as total * unit, since it can overflow where no weight does."""
    peak = weights.detach().amax(dim, keepdim=True)
    unit = torch.where((peak > 1) & (peak < inf), peak, 1)
    total = (weights / unit).sum(dim, keepdim=True)
    # A row of zeros has nothing to share out; 0 / inf makes each share 0.
    return total.masked_fill((total == 0) & (peak == 0), inf), unit


class _LogNormalize(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(weights: Tensor, dim: int | tuple[int, ...]) -> Tensor:
        total, unit = _total(weights, dim)
        share = (weights / unit).div_(total)
        # A difference of logs loses digits, so keep it for the shares that are too small for a float.
        underflows = share < torch.finfo(share.dtype).tiny
        return torch.where(underflows, weights.log().sub_(total.log() + unit.log()), share.log_())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int | tuple[int, ...]], output: Tensor) -> None:
        weights, ctx.dim = inputs
        ctx.save_for_backward(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (weights,) = ctx.saved_tensors
        total, unit = _total(weights, ctx.dim)
        # log(w) - log(sum w): the second path reaches every weight, the zeros too.
        return _divide_used(grad, weights) - grad.sum(ctx.dim, keepdim=True) / total / unit, None

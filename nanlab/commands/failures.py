"""The failure that each lesson is about, in plain torch. A torch that mends one puts its lesson out of date."""

from collections.abc import Callable
from math import inf, nan

import torch
from torch import Tensor


def _row_of_minus_inf(x: Tensor) -> Tensor:
    return x.logsumexp(1).logsumexp(0)


def _log_of_an_unused_zero(weights: Tensor) -> Tensor:
    possible = weights * weights.new_tensor([1, 0, 1])
    return -torch.log(possible / possible.sum())[0]


def _division_in_the_other_branch(s: Tensor) -> Tensor:
    t = s.new_tensor([0.5, 0.5, 0, 0])
    return torch.where(t > 1e-6, s / t, s).sum()


def _mask_after_the_square(prediction: Tensor) -> Tensor:
    target = prediction.new_tensor([nan, 1])
    return ((target - prediction) ** 2)[~target.isnan()].mean()


def _overflow_in_an_unused_product(factors: Tensor) -> Tensor:
    return factors.cumprod(0)[0]


FAILURES: dict[str, tuple[Callable[[Tensor], Tensor], list]] = {
    "01_logsumexp": (_row_of_minus_inf, [[1, -inf], [-inf, -inf]]),
    "02_log_of_zero": (_log_of_an_unused_zero, [1, 2, 3]),
    "03_where": (_division_in_the_other_branch, [1, 1, 1, 1]),
    "04_masked_pow": (_mask_after_the_square, [0, 0]),
    "05_cumprod": (_overflow_in_an_unused_product, [3.4e38, 2]),
}


def reproduces(lesson: str, device: torch.device | str) -> bool:
    """Return whether the lesson's example still has a finite loss and a NaN gradient on `device`."""
    function, values = FAILURES[lesson]
    x = torch.tensor(values, dtype=torch.float32, device=device, requires_grad=True)
    loss = function(x)
    (gradient,) = torch.autograd.grad(loss, x)
    return bool(loss.isfinite() and gradient.isnan().any())

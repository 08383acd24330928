"""True values and derivatives of a formula, from mpmath: no autograd, no overflow, and 40 digits."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mpmath
import torch
from torch import Tensor

mp = mpmath.MPContext()  # our own, so that the learner's precision and ours leave each other alone
mp.dps = 40

# The imaginary part of f(x + ih) is h f'(x). Unlike a finite difference this subtracts nothing, so h can be
# far below any float. Formulas must therefore be analytic in each branch, and compare only `.real` parts.
STEP = mp.mpf(10) ** -400

Formula = Callable[..., Any]  # nested lists of mpmath numbers, integers or booleans in; a number or nested list out


def mean_of(terms: list[Any]) -> Any:
    """Return the mean of a formula's terms, or 0 if there are none."""
    return sum(terms) / len(terms) if terms else 0


def true_value(formula: Formula, inputs: Sequence[Tensor]) -> Tensor:
    """Return the formula's value in float64."""
    return _as_tensor(_map(float, formula(*map(_as_lists, inputs))))


def true_jacobian(formula: Formula, inputs: Sequence[Tensor], position: int) -> Tensor:
    """Return d output / d inputs[position], shaped (*input.shape, output.numel()). An infinite entry gets 0."""
    arguments = list(map(_as_lists, inputs))
    centre = arguments[position]
    derivatives = []
    for nudged in _nudges(centre):
        arguments[position] = nudged
        derivatives.append(_map(lambda y: float(mp.im(y) / STEP), formula(*arguments)))
    return _as_tensor(derivatives).reshape(*inputs[position].shape, -1)


def _nudges(numbers: Any) -> Iterator[Any]:
    if not isinstance(numbers, list):
        yield mp.mpc(numbers, STEP) if mp.isfinite(numbers) else numbers
        return
    for index, item in enumerate(numbers):
        for nudged in _nudges(item):
            yield [*numbers[:index], nudged, *numbers[index + 1 :]]


def _map(function: Callable[[Any], Any], numbers: Any) -> Any:
    return [_map(function, item) for item in numbers] if isinstance(numbers, list) else function(numbers)


def _as_lists(tensor: Tensor) -> Any:
    return _map(mp.mpf, tensor.tolist()) if tensor.is_floating_point() else tensor.tolist()


def _as_tensor(numbers: Any) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")

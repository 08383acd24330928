"""Running sums and products along the last dimension."""

import torch
import torch.nn.functional as F
from torch import Tensor


def previous(x: Tensor, first: float = 0.0, by: int = 1) -> Tensor:
    """x[i - by] at each i, and `first` where there is none."""
    return F.pad(x, (by, -by), value=first)


def running_sum(terms: Tensor, carry: Tensor) -> Tensor:
    """total[i] = terms[i] + carry[i] * total[i - 1], in log2(n) passes that each double the reach."""
    reach = 1
    while reach < terms.shape[-1]:
        terms = torch.addcmul(terms, carry, previous(terms, by=reach))
        carry = carry * previous(carry, by=reach)
        reach *= 2
    return terms


def times_power_of_two(x: Tensor, exponent: Tensor) -> Tensor:
    """x * 2**exponent in float64, also where 2**exponent alone would overflow."""
    # Past 3000 every nonzero float64 has overflowed already, and a zero must not meet an inf.
    exponent = exponent.clamp(-3000, 3000)
    third = (exponent / 3).trunc()
    power = third.exp2()
    return x * power * power * (exponent - 2 * third).exp2()

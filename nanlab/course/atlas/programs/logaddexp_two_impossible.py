import math

import torch
from torch import Tensor

from nanlab import safe


def broken(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    merged = torch.logaddexp(a, b)
    return torch.logaddexp(merged, c)


def fixed(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    merged = safe.logaddexp(a, b)
    return safe.logaddexp(merged, c)


def inputs() -> dict[str, Tensor]:
    return {
        "a": torch.tensor(-math.inf, requires_grad=True),
        "b": torch.tensor(-math.inf, requires_grad=True),
        "c": torch.tensor(0.5, requires_grad=True),
    }

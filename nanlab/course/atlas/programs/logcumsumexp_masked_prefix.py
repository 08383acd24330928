import math

import torch
from torch import Tensor

from nanlab import safe


def broken(x: Tensor) -> Tensor:
    running = torch.logcumsumexp(x, dim=0)
    return running[-1]


def fixed(x: Tensor) -> Tensor:
    running = safe.logcumsumexp(x, dim=0)
    return running[-1]


def inputs() -> dict[str, Tensor]:
    return {"x": torch.tensor([-math.inf, 0.0, 0.0], requires_grad=True)}

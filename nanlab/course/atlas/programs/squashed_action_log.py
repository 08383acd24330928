import math

import torch
import torch.nn.functional as F
from torch import Tensor


def broken(raw: Tensor) -> Tensor:
    action = 3 * raw.tanh()
    log_slope = torch.log(1 - action.square())
    return log_slope.sum()


def fixed(raw: Tensor) -> Tensor:
    # log(3 * (1 - tanh(raw) ** 2)), in a form that survives tanh rounding to 1
    log_slope = math.log(12) - 2 * (raw + F.softplus(-2 * raw))
    return log_slope.sum()


def inputs() -> dict[str, Tensor]:
    return {"raw": torch.tensor([0.1, 1.0], requires_grad=True)}

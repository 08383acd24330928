import math

import torch
from torch import Tensor
from torch.distributions import Normal


def broken(log_scale: Tensor, value: Tensor) -> Tensor:
    density = Normal(0.0, log_scale.exp())
    return -density.log_prob(value)


def fixed(log_scale: Tensor, value: Tensor) -> Tensor:
    z = value * torch.exp(-log_scale)
    return z.square() / 2 + log_scale + math.log(2 * math.pi) / 2


def inputs() -> dict[str, Tensor]:
    return {
        "log_scale": torch.tensor(-25.0, requires_grad=True),
        "value": torch.tensor(1.0),
    }

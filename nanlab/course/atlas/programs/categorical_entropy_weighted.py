import math

import torch
from torch import Tensor
from torch.distributions import Categorical


def broken(logits: Tensor) -> Tensor:
    policy = Categorical(logits=logits)
    return 2 * policy.entropy()


def fixed(logits: Tensor) -> Tensor:
    policy = Categorical(logits=logits.clamp(min=-1e9))
    return 2 * policy.entropy()


def inputs() -> dict[str, Tensor]:
    return {"logits": torch.tensor([0.0, 1.0, -math.inf], requires_grad=True)}

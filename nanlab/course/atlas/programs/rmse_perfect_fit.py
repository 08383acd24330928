import math

import torch
import torch.nn.functional as F
from torch import Tensor


def broken(prediction: Tensor, target: Tensor) -> Tensor:
    mse = F.mse_loss(prediction, target)
    return mse.sqrt()


def fixed(prediction: Tensor, target: Tensor) -> Tensor:
    distance = torch.linalg.vector_norm(prediction - target)
    return distance / math.sqrt(target.numel())


def inputs() -> dict[str, Tensor]:
    return {
        "prediction": torch.tensor([1.5, -2.0], requires_grad=True),
        "target": torch.tensor([1.5, -2.0]),
    }

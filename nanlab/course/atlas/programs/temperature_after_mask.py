import math

import torch
from torch import Tensor


def broken(temperature: Tensor, scores: Tensor, padding: Tensor) -> Tensor:
    masked = scores.masked_fill(padding, -math.inf)
    logits = masked / temperature
    return -logits.log_softmax(dim=0)[0]


def fixed(temperature: Tensor, scores: Tensor, padding: Tensor) -> Tensor:
    scaled = scores / temperature
    logits = scaled.masked_fill(padding, -math.inf)
    return -logits.log_softmax(dim=0)[0]


def inputs() -> dict[str, Tensor]:
    return {
        "temperature": torch.tensor(1.0, requires_grad=True),
        "scores": torch.tensor([1.0, 0.0, 4.0]),
        "padding": torch.tensor([False, False, True]),
    }

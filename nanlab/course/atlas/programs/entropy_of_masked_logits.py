import math

import torch
from torch import Tensor


def broken(logits: Tensor) -> Tensor:
    log_p = logits.log_softmax(dim=0)
    terms = log_p.exp() * log_p
    return -terms.sum()


def fixed(logits: Tensor) -> Tensor:
    log_p = logits.log_softmax(dim=0)
    terms = log_p.exp() * log_p.masked_fill(log_p.isneginf(), 0)
    return -terms.sum()


def inputs() -> dict[str, Tensor]:
    return {"logits": torch.tensor([0.0, 1.0, -math.inf], requires_grad=True)}

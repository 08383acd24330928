import torch
import torch.nn.functional as F
from torch import Tensor


def broken(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels)


def fixed(logits: Tensor, labels: Tensor) -> Tensor:
    total = F.cross_entropy(logits, labels, reduction="sum")
    return total / (labels != -100).sum().clamp(min=1)


def inputs() -> dict[str, Tensor]:
    return {
        "logits": torch.tensor([[0.0, 1.0], [2.0, 0.5]], requires_grad=True),
        "labels": torch.tensor([-100, -100]),
    }

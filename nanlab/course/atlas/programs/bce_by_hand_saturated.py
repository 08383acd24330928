import torch
import torch.nn.functional as F
from torch import Tensor


def broken(logit: Tensor, label: Tensor) -> Tensor:
    p = logit.sigmoid()
    positive = label * p.log()
    negative = (1 - label) * (1 - p).log()
    return -(positive + negative).sum()


def fixed(logit: Tensor, label: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logit, label, reduction="sum")


def inputs() -> dict[str, Tensor]:
    return {
        "logit": torch.tensor([0.0, 20.0], requires_grad=True),
        "label": torch.tensor([1.0, 1.0]),
    }

import torch
from torch import Tensor


def broken(losses: Tensor, mask: Tensor) -> Tensor:
    total = (losses * mask).sum()
    return total / mask.sum()


def fixed(losses: Tensor, mask: Tensor) -> Tensor:
    total = (losses * mask).sum()
    return total / mask.sum().clamp(min=1)


def inputs() -> dict[str, Tensor]:
    return {
        "losses": torch.tensor([0.7, 1.2], requires_grad=True),
        "mask": torch.tensor([0.0, 0.0]),
    }

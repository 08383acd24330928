import torch
from torch import Tensor


def broken(y: Tensor, x: Tensor) -> Tensor:
    angle = torch.atan2(y, x)
    return angle.sum()


def fixed(y: Tensor, x: Tensor) -> Tensor:
    near = torch.hypot(y, x) < 1e-6
    angle = torch.atan2(y.masked_fill(near, 0), x.masked_fill(near, 1))
    return angle.sum()


def inputs() -> dict[str, Tensor]:
    return {
        "y": torch.tensor([1.0, 1e-21], requires_grad=True),
        "x": torch.tensor([1.0, 0.0], requires_grad=True),
    }

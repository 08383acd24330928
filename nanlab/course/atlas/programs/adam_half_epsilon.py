import torch
from torch import Tensor


def broken(x: Tensor, last_gradient: Tensor) -> Tensor:
    weight = torch.ones(2, dtype=torch.float16)
    weight.grad = last_gradient.half()
    torch.optim.Adam([weight]).step()
    return (weight * x).sum()


def fixed(x: Tensor, last_gradient: Tensor) -> Tensor:
    weight = torch.ones(2, dtype=torch.float32)
    weight.grad = last_gradient
    torch.optim.Adam([weight]).step()
    return (weight * x).sum()


def inputs() -> dict[str, Tensor]:
    return {
        "x": torch.tensor([1.0, 2.0], requires_grad=True),
        "last_gradient": torch.tensor([0.5, 0.0]),
    }

import torch
from torch import Tensor


def broken(x: Tensor) -> Tensor:
    length = x.square().sum(dim=1, keepdim=True).sqrt()
    unit = x / (length + 1e-3)
    return unit.sum()


def fixed(x: Tensor) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    unit = x / (length + 1e-3)
    return unit.sum()


def inputs() -> dict[str, Tensor]:
    return {"x": torch.tensor([[3.0, 4.0], [0.0, 0.0]], requires_grad=True)}

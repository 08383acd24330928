import torch
from torch import Tensor


def broken(matrix: Tensor, weight: Tensor) -> Tensor:
    u, _, vh = torch.linalg.svd(matrix)
    rotation = u @ vh
    return (rotation * weight).sum()


def fixed(matrix: Tensor, weight: Tensor) -> Tensor:
    rotation = matrix
    for _ in range(20):
        rotation = (rotation + rotation.inverse().T) / 2
    return (rotation * weight).sum()


def inputs() -> dict[str, Tensor]:
    return {
        "matrix": torch.tensor([[2.0, 0.0], [0.0, 2.0]], requires_grad=True),
        "weight": torch.tensor([[1.0, 2.0], [6.0, 4.0]]),
    }

import torch
from torch import Tensor


def broken(position: Tensor) -> Tensor:
    energy = torch.linalg.vector_norm(position).square()
    (slope,) = torch.autograd.grad(energy, position, create_graph=True)
    return slope.sum()


def fixed(position: Tensor) -> Tensor:
    energy = position.square().sum()
    (slope,) = torch.autograd.grad(energy, position, create_graph=True)
    return slope.sum()


def inputs() -> dict[str, Tensor]:
    return {"position": torch.tensor([0.0, 0.0], requires_grad=True)}

import torch
from torch import Tensor


def broken(weight: Tensor, sample: Tensor) -> Tensor:
    score = weight.dot(sample).relu()
    (slope,) = torch.autograd.grad(score, sample, create_graph=True)
    length = slope.dot(slope).sqrt()
    return (length - 1).square()


def fixed(weight: Tensor, sample: Tensor) -> Tensor:
    score = weight.dot(sample).relu()
    (slope,) = torch.autograd.grad(score, sample, create_graph=True)
    length = torch.linalg.vector_norm(slope)
    return (length - 1).square()


def inputs() -> dict[str, Tensor]:
    return {
        "weight": torch.tensor([1.0, 2.0], requires_grad=True),
        "sample": torch.tensor([-1.0, -1.0], requires_grad=True),
    }

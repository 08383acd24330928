import torch
import torch.nn.functional as F
from torch import Tensor


def broken(x: Tensor) -> Tensor:
    grown = x.exp()
    return (1 + grown).log().sum()


def fixed(x: Tensor) -> Tensor:
    return F.softplus(x).sum()


def inputs() -> dict[str, Tensor]:
    return {"x": torch.tensor([0.0, 95.0], requires_grad=True)}

import torch
from torch import Tensor


def broken(items: Tensor) -> Tensor:
    gram = items @ items.T
    return -gram.logdet()


def fixed(items: Tensor) -> Tensor:
    gram = items @ items.T + 1e-2 * torch.eye(len(items))
    return -gram.logdet()


def inputs() -> dict[str, Tensor]:
    return {"items": torch.tensor([[1.0, 0.0], [1.0, 0.0]], requires_grad=True)}

import torch
from torch import Tensor


def broken(x: Tensor) -> Tensor:
    spread = x.std()
    return (x / (spread + 1e-3)).sum()


def fixed(x: Tensor) -> Tensor:
    if len(x) == 1:
        return x.sum()
    spread = x.std()
    return (x / (spread + 1e-3)).sum()


def inputs() -> dict[str, Tensor]:
    return {"x": torch.tensor([2.0], requires_grad=True)}

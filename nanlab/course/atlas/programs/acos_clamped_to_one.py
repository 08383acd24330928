import torch
from torch import Tensor


def broken(cosine: Tensor) -> Tensor:
    angle = torch.minimum(cosine, torch.tensor(1.0)).acos()
    return angle.sum()


def fixed(cosine: Tensor) -> Tensor:
    angle = cosine.clamp(-1 + 2**-20, 1 - 2**-20).acos()
    return angle.sum()


def inputs() -> dict[str, Tensor]:
    return {"cosine": torch.tensor([0.6, 1.0], requires_grad=True)}

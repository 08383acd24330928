import torch
from torch import Tensor


def broken(totals: Tensor, counts: Tensor) -> Tensor:
    means = totals / counts
    means[counts == 0] = 0
    return means.sum()


def fixed(totals: Tensor, counts: Tensor) -> Tensor:
    means = totals / counts.masked_fill(counts == 0, 1)
    means[counts == 0] = 0
    return means.sum()


def inputs() -> dict[str, Tensor]:
    return {
        "totals": torch.tensor([6.0, 2.0], requires_grad=True),
        "counts": torch.tensor([4.0, 0.0]),
    }

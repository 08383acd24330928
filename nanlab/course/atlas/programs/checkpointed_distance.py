import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


def broken(a: Tensor, b: Tensor) -> Tensor:
    def length(gap: Tensor) -> Tensor:
        return gap.dot(gap).sqrt()

    return checkpoint(length, a - b, use_reentrant=True)


def fixed(a: Tensor, b: Tensor) -> Tensor:
    return checkpoint(torch.linalg.vector_norm, a - b, use_reentrant=True)


def inputs() -> dict[str, Tensor]:
    return {
        "a": torch.tensor([1.0, 2.0], requires_grad=True),
        "b": torch.tensor([1.0, 2.0]),
    }

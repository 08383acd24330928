import torch
from torch import Tensor


def broken(covariance: Tensor) -> Tensor:
    factor, _ = torch.linalg.cholesky_ex(covariance)
    return factor.sum()


def fixed(covariance: Tensor) -> Tensor:
    jitter = 1e-2 * torch.eye(len(covariance))
    factor = torch.linalg.cholesky(covariance + jitter)
    return factor.sum()


def inputs() -> dict[str, Tensor]:
    return {"covariance": torch.tensor([[4.0, 2.0], [2.0, 1.0]], requires_grad=True)}

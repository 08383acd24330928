import torch
import torch.nn.functional as F
from torch import Tensor


def broken(logit: Tensor) -> Tensor:
    miss = 1 - logit.sigmoid()
    weight = miss.pow(0.5)
    return -(weight * F.logsigmoid(logit)).sum()


def fixed(logit: Tensor) -> Tensor:
    log_miss = F.logsigmoid(-logit)
    weight = torch.exp(0.5 * log_miss)
    return -(weight * F.logsigmoid(logit)).sum()


def inputs() -> dict[str, Tensor]:
    return {"logit": torch.tensor([0.0, 25.0], requires_grad=True)}

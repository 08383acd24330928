import torch
import torch.nn.functional as F
from torch import Tensor


def broken(logits: Tensor, labels: Tensor) -> Tensor:
    log_p = logits.log_softmax(dim=1)
    frames, letters = torch.tensor(len(logits)), torch.tensor(len(labels))
    return F.ctc_loss(log_p, labels, frames, letters)


def fixed(logits: Tensor, labels: Tensor) -> Tensor:
    log_p = logits.log_softmax(dim=1)
    frames, letters = torch.tensor(len(logits)), torch.tensor(len(labels))
    return F.ctc_loss(log_p, labels, frames, letters, zero_infinity=True)


def inputs() -> dict[str, Tensor]:
    return {
        "logits": torch.tensor([[0.0, 1.0], [0.5, -1.0]], requires_grad=True),
        "labels": torch.tensor([1, 1]),
    }

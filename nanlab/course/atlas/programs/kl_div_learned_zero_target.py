import math

import torch
import torch.nn.functional as F
from torch import Tensor


def broken(teacher: Tensor, student_log_p: Tensor) -> Tensor:
    target = teacher.softmax(dim=0)
    return F.kl_div(student_log_p, target, reduction="sum")


def fixed(teacher: Tensor, student_log_p: Tensor) -> Tensor:
    target = teacher.log_softmax(dim=0)
    return F.kl_div(student_log_p, target, reduction="sum", log_target=True)


def inputs() -> dict[str, Tensor]:
    return {
        "teacher": torch.tensor([0.0, 1.0, -150.0], requires_grad=True),
        "student_log_p": torch.full((3,), -math.log(3)),
    }

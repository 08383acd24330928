"""The CTC loss of speech recognition, written with nothing but log-sum-exp."""

from collections.abc import Callable
from math import inf

import torch
import torch.nn.functional as F
from torch import Tensor


def ctc_loss(log_probs: Tensor, target: Tensor, logsumexp: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Return -log P(target), summed over alignments with `logsumexp(x, dim)`.

    `log_probs` has shape (frames, classes), and class 0 is the blank. `target` is one sequence of labels.
    This is `F.ctc_loss` with `reduction="sum"`; a target too long for the frames gives inf.
    """
    if log_probs.ndim != 2 or len(log_probs) == 0 or target.ndim != 1:
        raise ValueError(
            "ctc_loss needs log_probs of shape (frames, classes), with at least one frame, and a target of shape "
            f"(labels,), but got {tuple(log_probs.shape)} and {tuple(target.shape)}."
        )
    classes = log_probs.shape[1]
    if target.is_floating_point() or ((target < 1) | (target >= classes)).any():
        raise ValueError(f"Labels are integers from 1 to {classes - 1}, as 0 is the blank, but got {target.tolist()}.")

    # The states are the labels, with a blank before, between and after them.
    labels = target.new_zeros(2 * len(target) + 1, dtype=torch.long)
    labels[1::2] = target
    # A path may jump over a blank only between two different labels.
    no_jump = labels == labels.roll(2)
    log_emission = log_probs[:, labels]

    log_alpha = log_emission[0].masked_fill(torch.arange(len(labels), device=labels.device) > 1, -inf)
    for log_frame in log_emission[1:]:
        padded = F.pad(log_alpha, (2, 0), value=-inf)
        stay, advance, jump = log_alpha, padded[1:-1], padded[:-2].masked_fill(no_jump, -inf)
        log_alpha = logsumexp(torch.stack([stay, advance, jump]), 0) + log_frame
    return -logsumexp(log_alpha[-2:], 0)

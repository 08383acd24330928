"""Answers that the tests of `check` and of the exercises share."""

import torch


def scrubbed(function):
    """The function, with nan_to_num on the gradient of its first argument."""

    def answer(first, *rest):
        first.register_hook(torch.nan_to_num)
        return function(first, *rest)

    return answer


class LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.logsumexp(1)

    @staticmethod
    def backward(ctx, incoming):
        return incoming[:, None] * ctx.saved_tensors[0].softmax(1).nan_to_num(0)

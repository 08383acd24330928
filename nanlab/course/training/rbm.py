"""A discriminative restricted Boltzmann machine, in which input bit i being 0 rules class i out."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from nanlab.course.training.run import Randomness, Run, call, train

CLASSES, HIDDEN, EXAMPLES = 4, 3, 6000
PROBE = (1.0, 0.0, 1.0, 1.0)  # the input whose class probabilities are reported


def fit_rbm(log_normalize: Callable[[Tensor], Tensor]) -> Run:
    """Learn from labels that another RBM drew. `log_normalize(weights)` is log(w / sum w) along each row."""
    random = Randomness(2)
    teacher = _parameters(random, size=1.0)
    inputs = (random.uniform(EXAMPLES, CLASSES) < 0.8).to(torch.get_default_dtype())
    inputs = inputs[inputs.any(dim=1)]
    cumulative = _class_weights(inputs, *teacher).cumsum(dim=1)
    labels = (cumulative <= random.uniform(len(inputs), 1) * cumulative[:, -1:]).sum(dim=1)

    student = [parameter.requires_grad_() for parameter in _parameters(random, size=0.1)]

    def loss() -> Tensor:
        weights = _class_weights(inputs, *student)
        return F.nll_loss(call(log_normalize, weights, shape=weights.shape), labels)

    def probabilities(parameters: list[Tensor]) -> dict[str, float]:
        weights = _class_weights(torch.tensor([PROBE]), *parameters)[0]
        bits = "".join(f"{bit:.0f}" for bit in PROBE)
        return {f"P(class {i} | {bits})": p for i, p in enumerate((weights / weights.sum()).tolist())}

    history = train(loss, student, steps=150, learning_rate=0.08)
    return Run(
        title="Discriminative RBM",
        loss_name="negative log-likelihood",
        history=history,
        known=probabilities(teacher),
        recovered=probabilities(student),
        known_from="true",
        decimals=2,
    )


def _parameters(random: Randomness, size: float) -> list[Tensor]:
    shapes = [(CLASSES, HIDDEN), (CLASSES, HIDDEN), (HIDDEN,), (CLASSES,)]
    return [size * random.normal(*shape) for shape in shapes]


def _class_weights(x: Tensor, from_input: Tensor, from_class: Tensor, hidden_bias: Tensor, bias: Tensor) -> Tensor:
    # Summing over a binary hidden unit leaves a factor of 1 + exp(activation).
    activation = (x @ from_input + hidden_bias)[:, None, :] + from_class
    return x * torch.exp(bias + F.softplus(activation).sum(dim=-1))

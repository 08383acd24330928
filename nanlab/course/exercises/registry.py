"""Exercises by name. Anything with a `judge` method can be one."""

from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, Protocol

import torch

from nanlab.course.exercises.verdict import NOT_ATTEMPTED, Verdict


class Exercise(Protocol):
    def judge(self, answer: Any) -> Verdict:
        """Judge an answer. Whatever is wrong with it, even an exception, belongs in the verdict."""


EXERCISES: dict[str, Exercise] = {}


def register(exercises: Mapping[str, Exercise]) -> None:
    """Make these exercises known to `check`."""
    if taken := sorted(exercises.keys() & EXERCISES.keys()):
        raise ValueError(f"There is already an exercise named {taken[0]!r}.")
    EXERCISES.update(exercises)


def check(name: str, answer: Any) -> Verdict:
    """Judge an answer to the exercise `name`. The result shows itself in a notebook, and has `.passed`.

    >>> check("row_logsumexp", lambda x: torch.logsumexp(x, dim=1)).passed
    False
    >>> check("row_logsumexp", ...)
    row_logsumexp: not attempted yet.
    """
    if not isinstance(name, str):
        raise TypeError(f'The name comes first, as in check("row_logsumexp", f), but got a {type(name).__name__}.')
    if name not in EXERCISES:
        close = get_close_matches(name, EXERCISES, n=1)
        advice = f"Did you mean {close[0]!r}?" if close else f"The exercises are {', '.join(EXERCISES)}."
        raise ValueError(f"There is no exercise named {name!r}. {advice}")
    if answer is None or answer is Ellipsis:
        return replace(NOT_ATTEMPTED, name=name)
    # An earlier cell may have left anomaly detection on, or gradients off; neither is the answer's fault.
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_detect_anomaly(False):
        return replace(EXERCISES[name].judge(answer), name=name)

"""Each kind of advice is given where it applies, and following it gives the gradient worked out by hand."""

import math

import pytest
import torch
import torch.nn.functional as F

import nanlab
from nanlab import safe
from nanlab.tracing.advice import ADVICE
from tests.tracing.programs import invented, reported
from tests.tracing.programs.common import INF, NAN, leaf

pytestmark = pytest.mark.filterwarnings("ignore")

T = torch.tensor
PRESENT, LAST, DEAD = T([1.0, 0, 1]), T([False, True]), T([[0.0, 0.0], [-INF, -INF]])
TARGET = T([NAN, 1])
S = 1 / (1 + math.exp(-1))  # sigmoid(1)


def entropy_term(x, fill):
    log_p = x.log_softmax(0)
    return (log_p.exp() * (log_p.masked_fill(log_p == -INF, 0) if fill else log_p)).sum()


def squared_score(x, autocast):
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        return (x[None] @ x[:, None]).sum()


def after_adam(x, dtype):
    weight = torch.ones(2, dtype=dtype)
    weight.grad = T([0.5, 0], dtype=dtype)
    torch.optim.Adam([weight]).step()
    return (weight * x).sum()


def ctc(x, **options):
    return F.ctc_loss(x.view(2, 1, 2).log_softmax(-1), T([[1, 1]]), (2,), (2,), **options)


def masked_mean(x, floor=None):
    mask = torch.zeros(2)
    return (x * mask).sum() / (mask.sum() if floor is None else mask.sum().clamp(min=floor))


# kind: (input, broken, with the advice followed, true gradient)
CASES = {
    "log-sum": (
        [[1, -INF], [-INF, -INF]],
        lambda x: x.logsumexp(1)[0],
        lambda x: safe.logsumexp(x, 1)[0],
        [[1, 0], [0, 0]],
    ),
    "log-normalized": (
        [1, 2, 3],
        lambda w: -(w * PRESENT / (w * PRESENT).sum()).log()[0],
        lambda w: -safe.log_normalize(w * PRESENT)[0],
        [-0.75, 0, 0.25],
    ),
    "log-unused": ([2, 0], lambda p: p.log()[0], lambda p: safe.log(p)[0], [0.5, 0]),
    "log-softmax": ([0, -200], lambda x: x.softmax(0).log()[1], lambda x: x.log_softmax(0)[1], [-1, 1]),
    "log-sigmoid": ([30], lambda x: (1 - x.sigmoid()).log().sum(), lambda x: F.logsigmoid(-x).sum(), [-1]),
    "zero-times-log": (
        [0, 1, -INF],
        lambda x: entropy_term(x, False),
        lambda x: entropy_term(x, True),
        [-S * (1 - S), S * (1 - S), 0],
    ),
    "branch": (
        [4, -1],
        lambda x: torch.where(x > 0, x.sqrt(), x).sum(),
        lambda x: safe.where(x > 0, torch.sqrt, lambda x: x, x).sum(),
        [0.25, 1],
    ),
    "missing": ([0, 0], lambda o: ((TARGET - o) ** 2)[1], lambda o: safe.masked_mse(o, TARGET), [0, -2]),
    "cumprod": ([3.4e38, 2], lambda a: a.cumprod(0)[0], lambda a: safe.cumprod(a, 0)[0], [1, 0]),
    "float32": ([300, 1], lambda x: squared_score(x, True), lambda x: squared_score(x, False), [600, 2]),
    "optimizer": ([1, 1], lambda x: after_adam(x, torch.float16), lambda x: after_adam(x, torch.float32), [0.999, 1]),
    "log-exp": ([0, 95], lambda x: (1 + x.exp()).log().sum(), lambda x: F.softplus(x).sum(), [0.5, 1]),
    "exp-ratio": ([0, -100], lambda x: (1 / (1 + (-x).exp())).sum(), lambda x: x.sigmoid().sum(), [0.25, 0]),
    "exp-clamped": (
        [0, 100],
        lambda x: x.exp().clamp(max=2).sum(),
        lambda x: x.clamp(max=20).exp().clamp(max=2).sum(),
        [1, 0],
    ),
    "dead-row": (
        [[0, 0], [1, 2]],
        lambda x: (x + DEAD).softmax(1)[0, 0],
        lambda x: ((x + DEAD).masked_fill(LAST[:, None], 0).softmax(1) * ~LAST[:, None])[0, 0],
        [[0.25, -0.25], [0, 0]],
    ),
    "mask-last": (
        [2],
        lambda t: (T([3.0, 5]).masked_fill(LAST, -INF) / t).logsumexp(0),
        lambda t: (T([3.0, 5]) / t).masked_fill(LAST, -INF).logsumexp(0),
        [-0.75],
    ),
    "norm": (
        [[3, 4], [0, 0]],
        lambda x: x.square().sum(1).sqrt().sum(),
        lambda x: torch.linalg.vector_norm(x, dim=1).sum(),
        [[0.6, 0.8], [0, 0]],
    ),
    "root": ([4, 0], lambda x: x.sqrt().sum(), lambda x: x.clamp(min=1e-12).sqrt().sum(), [0.25, 0]),
    "arc": ([0.6, 1], lambda x: x.acos().sum(), lambda x: x.clamp(-1 + 1e-6, 1 - 1e-6).acos().sum(), [-1.25, 0]),
    "domain": ([4, -1e-7], lambda x: x.sqrt().sum(), lambda x: x.clamp(min=1e-12).sqrt().sum(), [0.25, 0]),
    "root-unused": ([4, 0], lambda x: x.sqrt()[0], lambda x: x[0].sqrt(), [0.25, 0]),
    "empty-mean": ([1, 2], masked_mean, lambda x: masked_mean(x, 1), [0, 0]),
    "all-ignored": (
        [[0, 1]],
        lambda x: F.cross_entropy(x, T([-100])),
        lambda x: F.cross_entropy(x, T([-100]), reduction="sum") / (T([-100]) >= 0).sum().clamp(min=1),
        [[0, 0]],
    ),
    "one-sample": ([2], lambda x: (x + x.var()).sum(), lambda x: (x + x.var(correction=0)).sum(), [1]),
    "ctc": ([0, 1, 2, 3], ctc, lambda x: ctc(x, zero_infinity=True), [0, 0, 0, 0]),
    "singular": (
        [[1, 0], [0, 0]],
        torch.logdet,
        lambda m: (m + 0.01 * torch.eye(2)).logdet(),
        [[1 / 1.01, 0], [0, 100]],
    ),
}


@pytest.mark.parametrize("kind", ADVICE)
def test_following_the_advice_gives_the_right_gradient(kind):
    values, broken, fixed, right = CASES[kind]
    x = leaf(values, torch.float32)
    (finding,) = nanlab.trace(broken, x).findings
    assert finding.advice == ADVICE[kind].format(op=finding.site.op)
    assert nanlab.trace(fixed, x).ok
    torch.testing.assert_close(torch.autograd.grad(fixed(x), x)[0], T(right, dtype=torch.float32))


@pytest.mark.parametrize(
    "case",
    [
        reported.squashed_action_log,  # far outside the domain: a clamp would hide a wrong formula
        reported.svd_repeated_values,
        reported.norm_second_derivative,  # vector_norm is the culprit here, not the cure
        invented.weight_is_already_nan,  # not missing data
        invented.running_variance_is_nan,
        invented.recurrence_explodes,
        invented.complex_log_of_an_empty_bin,
        invented.learned_exponent_of_a_negative_base,
    ],
)
def test_no_advice_where_the_usual_would_be_wrong(case):
    fn, inputs = case()
    assert nanlab.trace(fn, *inputs).findings[0].advice is None


def test_shares_that_all_underflow_get_softmax_and_not_a_clamp():
    x = leaf([-200, -201], torch.float32)
    assert nanlab.trace(lambda x: (x.exp() / x.exp().sum())[0], x).findings[0].advice == ADVICE["exp-ratio"]
    torch.testing.assert_close(torch.autograd.grad(x.softmax(0)[0], x)[0], T([1, -1]) * S * (1 - S))


@pytest.mark.parametrize("fn", [lambda v: (v.norm().sin() * v / v.norm()).sum(), lambda v: (v / v.sum())[0]])
def test_no_clamp_is_advised_for_a_divisor_that_is_being_learned(fn):
    assert nanlab.trace(fn, leaf([0, 0], torch.float32)).findings[0].advice is None

import math
import random

import mpmath
import pytest
import torch

from nanlab import safe
from tests.safe.common import leaves

NAN, INF = math.nan, math.inf


def textbook(loc, scale, low, high, x):
    """The usual formulas, which are fine with 150 digits and no limit on the exponent."""
    a, b, t = ((end - loc) / scale for end in (low, high, x))

    def mass(a, b):
        return mpmath.ncdf(-a) - mpmath.ncdf(-b) if a > 0 else mpmath.ncdf(b) - mpmath.ncdf(a)

    def edge(power):
        return sum(sign * u**power * mpmath.npdf(u) for sign, u in [(1, a), (-1, b)] if mpmath.isfinite(u)) / total

    total = mass(a, b)
    return {
        "mean": loc + scale * edge(0),
        "variance": scale**2 * (1 + edge(1) - edge(0) ** 2),
        "entropy": mpmath.log(mpmath.sqrt(2 * mpmath.pi * mpmath.e) * scale * total) + edge(1) / 2,
        "log_prob": mpmath.log(mpmath.npdf(t) / (scale * total)),
        "cdf": mass(a, t) / total,
    }


def with_slopes(point):
    point, step = [mpmath.mpf(x) for x in point], mpmath.mpf(10) ** -50
    values = textbook(*point)
    moved = [textbook(*(x + step * (j == i) for j, x in enumerate(point))) for i in range(5)]
    return {name: [value, *((other[name] - value) / step for other in moved)] for name, value in values.items()}


@mpmath.workdps(150)
def errors(point, p, dtype, device="cpu"):
    """For each method, the worst error of its value and five slopes, relative to their size plus their natural unit."""
    *parameters, x, p = leaves([*point, p], dtype, device)
    numbers = [parameter.item() for parameter in parameters]
    normal = safe.TruncatedNormal(*parameters)
    truth = with_slopes([*numbers, x.item()])
    spread = mpmath.sqrt(truth["variance"][0])

    root = mpmath.mpf(safe.TruncatedNormal(*leaves(numbers)).icdf(p.item()).item())
    for _ in range(6):
        at_root = textbook(*map(mpmath.mpf, numbers), root)
        root -= (at_root["cdf"] - p.item()) / mpmath.exp(at_root["log_prob"])
    share, *slopes, density = with_slopes([*numbers, root])["cdf"]
    assert abs(share / p.item() - 1) < 1e-20
    truth["icdf"] = [root, *(-slope / density for slope in slopes), 1 / density]

    results = {
        "mean": (normal.mean, spread),
        "variance": (normal.variance, spread**2),
        "entropy": (normal.entropy(), 1),
        "log_prob": (normal.log_prob(x), 1),
        "cdf": (normal.cdf(x), min(truth["cdf"][0], 1) + 1e-30),
        "icdf": (normal.icdf(p), spread),
    }
    worst = {}
    for name, (result, unit) in results.items():
        assert result.dtype == dtype
        grads = torch.autograd.grad(
            result, [*parameters, p if name == "icdf" else x], materialize_grads=True, retain_graph=True
        )
        units = [unit, *[unit / numbers[1]] * 2, *[unit / spread] * 2, unit if name == "icdf" else unit / spread]
        assert all(value.isfinite() for value in (result, *grads)), (name, point)
        triples = zip([result, *grads], truth[name], units, strict=True)
        worst[name] = max(float(abs(got.item() - want) / (abs(want) + unit)) for got, want, unit in triples)
    return worst


def draw(kind, rng):
    u = rng.uniform
    start, width = {
        "body": lambda: (u(-4, 1), u(0.3, 6)),
        "wide": lambda: (-(10 ** u(0, 3)), 10 ** u(3, 4)),
        "tail": lambda: (10 ** u(0.5, 3), 10 ** u(-1, 2)),
        "narrow": lambda: (u(-8, 8), 10 ** u(-5, -1)),
        "narrow and far": lambda: (10 ** u(1, 3), 10 ** u(-5, -2)),
        "one bound": lambda: (rng.choice([u(-6, 6), 10 ** u(1, 3)]), INF),
    }[kind]()
    inside = max(start, min(-2, start + width / 2)) + u(0.02, 0.98) * min(width / 2, 4 / max(start, 1))
    side, scale = rng.choice([-1, 1]), 10 ** u(-1, 1)
    # Keep the interval near 0, where float32 can still tell its ends apart.
    origin = max(start, min(0, start + width)) if "narrow" in kind else u(-2, 2)
    loc, first, second, x = (side * scale * (t - origin) for t in (0, start, start + width, inside))
    return (loc, scale, *sorted([first, second]), x), rng.choice([u(0, 1), 10 ** u(-6, -1), 1 - 10 ** u(-6, -1)])


@pytest.mark.parametrize("kind", ["body", "wide", "tail", "narrow", "narrow and far", "one bound"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-7), (torch.float64, 1e-9)])
def test_sweep_against_mpmath(kind, dtype, tolerance, sweep_size):
    rng = random.Random(f"{kind} {dtype}")
    rows = [errors(*draw(kind, rng), dtype) for _ in range(sweep_size)]
    worst = {name: max(row[name] for row in rows) for name in rows[0]}
    print(f"TruncatedNormal, {kind}, {dtype}:", *(f"{name} {error:.0e}" for name, error in worst.items()))
    assert max(worst.values()) < tolerance


@pytest.mark.parametrize(
    ("point", "p"),
    [
        ((0, 1, -INF, INF, 0), 0.5),
        ((0, 1, -INF, INF, -30), 1e-200),
        ((0, 1, 0, INF, 0), 0.5),  # loc and the value on a bound
        ((0, 1, -1, 0, 0), 0.3),
        ((0, 1, -1e-12, 1e-12, 0), 0.3),
        ((0, 1, 0, 2, 1e-30), 1e-40),
        ((-1e5, 1, 0, 1, 1e-5), 0.9),
        ((-1e9, 1, 0, INF, 1e-9), 0.2),
        ((0, 1e-30, 1e-28, 1, 1.0001e-28), 0.9),
        ((0, 1e15, -1, 1, 0.5), 0.9),
    ],
    ids=str,
)
def test_edges(point, p, device):
    assert max(errors(point, p, torch.float64, device).values()) < 1e-9


@pytest.mark.parametrize("bounds", [(-1.0, 2.0), (5.0, INF), (-INF, INF), (1.0, 1.05), (0.3, 2.0)], ids=str)
def test_second_derivatives(bounds):
    def everything(*parameters):
        normal = safe.TruncatedNormal(*parameters[:4])
        x = normal.icdf(parameters[4])
        return torch.stack([normal.mean, normal.variance, normal.entropy(), x, normal.log_prob(x), normal.cdf(x)])

    assert torch.autograd.gradgradcheck(everything, leaves((0.3, 1.2, *bounds, 0.4)), fast_mode=True)


@pytest.mark.parametrize("bounds", [(-1, 2), (1000, INF), (-INF, -40), (3, 3.00001), (-INF, INF)], ids=str)
def test_samples_have_the_mean_variance_and_gradient_of_the_distribution(bounds, device):
    torch.manual_seed(0)
    parameters = leaves((0, 1, *bounds), device=device)
    normal = safe.TruncatedNormal(*parameters)
    samples = normal.rsample((20_000,))
    assert normal.support.check(samples).all()
    assert abs(samples.mean() - normal.mean) < 4 * normal.stddev / 20_000**0.5
    assert abs(samples.var() / normal.variance - 1) < 0.08
    got, want = (torch.autograd.grad(mean, parameters) for mean in (samples.mean(), normal.mean))
    torch.testing.assert_close(got[0], want[0], rtol=0.05, atol=0)
    torch.testing.assert_close(got, want, rtol=0.05, atol=0.03)


@pytest.mark.parametrize("bounds", [(-1, 2), (0, INF), (-INF, INF), (-100, 1), (50, 51)], ids=str)
def test_icdf_of_0_and_1_are_the_bounds(bounds):
    parameters = leaves((0, 1, *bounds))
    ends = safe.TruncatedNormal(*parameters).icdf(torch.tensor([0.0, 1.0]))
    assert ends.tolist() == list(bounds)
    for end, want in zip(ends, [[0, 0, 1, 0], [0, 0, 0, 1]], strict=True):
        assert torch.stack(torch.autograd.grad(end, parameters, retain_graph=True)).tolist() == pytest.approx(want)


def test_outside_the_support():
    parameters = leaves((0, 1, -1, INF))
    with pytest.raises(ValueError, match="support"):
        safe.TruncatedNormal(*parameters).log_prob(torch.tensor(-2.0))
    normal = safe.TruncatedNormal(*parameters, validate_args=False)
    x = torch.tensor([-INF, -2, INF])
    for method, want in [(normal.log_prob, [-INF] * 3), (normal.cdf, [0, 0, 1])]:
        assert method(x).tolist() == want
        assert torch.stack(torch.autograd.grad(method(x).sum(), parameters)).tolist() == [0] * 4
        assert method(NAN).isnan()
    assert normal.icdf(torch.tensor([-0.1, 1.1, NAN])).isnan().all()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ((0, 1, 2, 1), r"low=2\.0, high=1\.0"),
        ((0, 1, 1, 1), "low < high"),
        ((0, -1, 0, 1), "scale"),
        ((INF, 1, 0, 1), "loc=inf"),
        ((0, 1, NAN, 1), "low=nan"),
    ],
)
def test_bad_parameters(parameters, message):
    with pytest.raises(ValueError, match=message):
        safe.TruncatedNormal(*parameters)


def test_bad_probability():
    with pytest.raises(ValueError, match=r"\[0, 1\], got 1\.5"):
        safe.TruncatedNormal(0, 1, 0, 1).icdf(1.5)


def test_shapes_and_expand(device):
    normal = safe.TruncatedNormal(
        torch.tensor([-3.0, 0.5, 3.0], device=device), 1, 0, torch.tensor([[1.0], [2.0]], device=device)
    )
    assert normal.batch_shape == normal.mean.shape == normal.entropy().shape == (2, 3)
    assert normal.mode.tolist() == [[0, 0.5, 1], [0, 0.5, 2]]
    samples = normal.sample((2, 6))
    assert samples.shape == normal.log_prob(samples).shape == (2, 6, 2, 3)
    torch.testing.assert_close(normal.icdf(normal.cdf(samples)), samples)
    bigger = normal.expand((4, 2, 3))
    torch.testing.assert_close(bigger.variance, normal.variance.expand(4, 2, 3))
    assert torch.distributions.Independent(bigger, 1).log_prob(bigger.rsample()).shape == (4, 2)
    with pytest.raises(ValueError, match="support"):
        bigger.log_prob(-1.0)

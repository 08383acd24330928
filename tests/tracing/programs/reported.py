"""Small reproductions of failures that PyTorch users reported in public; each links to its report.

Each case returns (fn, inputs). The marked line is where the forward NaN is born or first read or,
with no forward NaN, the line whose backward first goes non-finite. The marks are model-labelled.
"""

import torch
import torch.nn.functional as F
from torch import distributions
from torch.utils.checkpoint import checkpoint

from tests.tracing.programs.common import INF, NAN, leaf, randn, small_attention

# ---- roots, powers and angles


def sqrt_eps_outside():
    """Unit-length features with the epsilon added after the root; one row is all zero.

    After https://github.com/richzhang/PerceptualSimilarity/issues/69
    """

    def fn(x):
        squares = x.square()
        energy = squares.sum(1, keepdim=True)
        length = energy.sqrt()  # <- culprit
        guarded = length + 1e-3
        unit = x / guarded
        return unit.sum()

    return fn, (leaf([[3.0, 4.0], [0.0, 0.0]]),)


def rmse_perfect_fit():
    """Root mean squared error when the prediction equals the target.

    After https://discuss.pytorch.org/t/function-mselossbackward-returned-nan-values-in-its-0th-output/94875
    """

    def fn(pred, target):
        mse = F.mse_loss(pred, target)
        return mse.sqrt()  # <- culprit

    return fn, (leaf([1.5, -2.0]), torch.tensor([1.5, -2.0]))


def acos_clamped_to_one():
    """Clamping to [-1, 1] keeps acos defined, yet its slope at the bound is infinite.

    After https://github.com/pytorch/pytorch/issues/8069
    """

    def fn(cosine):
        bounded = cosine.clamp(-1.0, 1.0)
        angle = bounded.acos()  # <- culprit
        return angle.sum()

    return fn, (leaf([0.6, 1.0]),)


def atan2_almost_origin():
    """atan2 is guarded at exactly (0, 0), but 1 / (x*x + y*y) overflows just beside it.

    After https://github.com/facebookresearch/fairchem/pull/1574
    """

    def fn(y, x):
        azimuth = torch.atan2(y, x)  # <- culprit
        return azimuth.sum()

    return fn, (leaf([1.0, 1e-21]), leaf([1.0, 0.0]))


def focal_gamma_below_one():
    """Focal weight with exponent 0.5 on an example that is already classified perfectly.

    After https://github.com/kornia/kornia/issues/918
    """

    def fn(logit):
        prob = logit.sigmoid()
        miss = 1.0 - prob
        weight = miss.pow(0.5)  # <- culprit
        log_prob = F.logsigmoid(logit)
        terms = weight * log_prob
        total = terms.sum()
        return total.neg()

    return fn, (leaf([0.0, 25.0]),)


def pow_negative_base():
    """Gamma correction of a pixel that has drifted just below zero.

    After https://github.com/pytorch/pytorch/issues/75405
    """

    def fn(pixels):
        corrected = pixels.pow(1.5)  # <- culprit
        return corrected.sum()

    return fn, (leaf([0.25, -0.01]),)


def std_of_one_sample():
    """Standardising a last batch that holds one sample: the unbiased estimate divides by zero.

    After https://github.com/pytorch/pytorch/issues/29372
    """

    def fn(x):
        spread = x.std()  # <- culprit
        guarded = spread + 1e-3
        scaled = x / guarded
        return scaled.sum()

    return fn, (leaf([2.0]),)


# ---- logarithms, exponentials and probabilities


def entropy_of_masked_logits():
    """Hand-written entropy multiplies a zero probability by a log-probability of -inf.

    After https://github.com/huggingface/trl/issues/7221
    """

    def fn(logits):
        log_p = logits.log_softmax(0)
        p = log_p.exp()
        terms = p * log_p  # <- culprit
        total = terms.sum()
        return total.neg()

    return fn, (leaf([0.0, 1.0, -INF]),)


def kl_div_learned_zero_target():
    """kl_div with a trainable target whose softmax underflows to an exact zero.

    After https://github.com/pytorch/pytorch/issues/89558
    """

    def fn(teacher, student_log_p):
        target = teacher.softmax(0)
        return F.kl_div(student_log_p, target, reduction="sum")  # <- culprit

    return fn, (leaf([0.0, 1.0, -150.0]), torch.full((3,), 1 / 3).log())


def categorical_entropy_weighted():
    """Categorical swaps -inf for the lowest float; a loss weight above one overflows it again.

    After https://github.com/pytorch/pytorch/issues/40553
    """

    def fn(logits):
        policy = distributions.Categorical(logits=logits)
        entropy = policy.entropy()  # <- culprit
        return entropy * 2.0

    return fn, (leaf([0.0, 1.0, -INF]),)


def bce_by_hand_saturated():
    """Hand-written binary cross-entropy on a confident, correct prediction.

    After https://github.com/pytorch/pytorch/issues/24933
    """

    def fn(logit, label):
        p = logit.sigmoid()
        q = 1.0 - p
        log_p = p.log()
        log_q = q.log()
        other = 1.0 - label
        positive = label * log_p
        negative = other * log_q  # <- culprit
        both = positive + negative
        total = both.sum()
        return total.neg()

    return fn, (leaf([0.0, 20.0]), torch.tensor([1.0, 1.0]))


def softplus_by_hand():
    """log(1 + exp(x)) overflows for a large x, where the true slope is simply one.

    After https://github.com/pytorch/pytorch/issues/17455
    """

    def fn(x):
        grown = x.exp()  # <- culprit
        shifted = grown + 1.0
        soft = shifted.log()
        return soft.sum()

    return fn, (leaf([0.0, 95.0]),)


def squashed_action_log():
    """The tanh correction is taken after rescaling the action: NaN loss, finite but wrong gradient.

    After https://github.com/cpnota/autonomous-learning-library/issues/139
    """

    def fn(raw):
        squashed = raw.tanh()
        action = squashed * 3.0
        squares = action.square()
        slope = 1.0 - squares
        correction = slope.log()  # <- culprit
        return correction.sum()

    return fn, (leaf([0.1, 1.0]),)


def logaddexp_two_impossible():
    """Two impossible paths are merged first, and a possible one is added afterwards.

    After https://github.com/pytorch/pytorch/issues/49724
    """

    def fn(a, b, c):
        dead = torch.logaddexp(a, b)  # <- culprit
        return torch.logaddexp(dead, c)

    return fn, (leaf(-INF), leaf(-INF), leaf(0.5))


def logcumsumexp_masked_prefix():
    """A running log-sum that starts at -inf, of which only the finite total is used.

    After https://github.com/pytorch/pytorch/issues/52213
    """

    def fn(x):
        running = x.logcumsumexp(0)  # <- culprit
        return running[-1]

    return fn, (leaf([-INF, 0.0, 0.0]),)


def ctc_input_too_short():
    """A doubled label needs three frames, and only two are given.

    After https://github.com/pytorch/pytorch/issues/14401
    """

    def fn(logits, labels):
        log_p = logits.log_softmax(-1)
        return F.ctc_loss(log_p, labels, (2,), (2,))  # <- culprit

    return fn, (leaf(randn(2, 1, 3)), torch.tensor([[1, 1]]))


def normal_collapsed_scale():
    """A collapsed Gaussian: loss and true gradient fit in float32, one step in between does not.

    After https://github.com/leggedrobotics/rsl_rl/pull/190
    """

    def fn(log_scale, value):
        scale = log_scale.exp()
        density = distributions.Normal(0.0, scale)
        log_p = density.log_prob(value)  # <- culprit
        return log_p.neg()

    return fn, (leaf(-25.0), torch.tensor(1.0))


# ---- masks and missing data


def softmax_fully_masked_row():
    """A padding query may attend to nothing; its row is dropped from the loss afterwards.

    After https://github.com/pytorch/pytorch/issues/31829
    """

    def fn(scores, bias, values):
        masked = scores + bias
        weights = masked.softmax(-1)  # <- culprit
        mixed = weights @ values
        return mixed[0]

    bias = torch.tensor([[0.0, 0.0], [-INF, -INF]])
    return fn, (leaf([[0.0, 0.0], [1.0, 2.0]]), bias, leaf([1.0, 3.0]))


def mha_fully_padded_sequence():
    """MultiheadAttention with its default need_weights=True and one all-padding sequence.

    After https://github.com/pytorch/pytorch/issues/41508
    """
    attention = small_attention()

    def fn(x, padding):
        out, _ = attention(x, x, x, key_padding_mask=padding)  # <- culprit
        real = out[0]
        return real.sum()

    return fn, (leaf(randn(2, 2, 4)), torch.tensor([[False, False], [True, True]]))


def temperature_after_mask():
    """Logits are set to -inf and then divided by a learned temperature.

    After https://github.com/NVIDIA-NeMo/Automodel/pull/3850
    """

    def fn(temperature, scores, padded, label):
        masked = scores.masked_fill(padded, -INF)
        scaled = masked / temperature  # <- culprit
        return F.cross_entropy(scaled, label)

    padded = torch.tensor([False, False, True])
    return fn, (leaf(1.0), torch.tensor([1.0, 0.0, 4.0]), padded, torch.tensor(0))


def divide_then_overwrite():
    """A quotient with a zero divisor is overwritten in place before the loss.

    After https://github.com/pytorch/pytorch/issues/4132
    """

    def fn(totals, counts):
        means = totals / counts  # <- culprit
        empty = counts == 0
        means[empty] = 0.0
        return means.sum()

    return fn, (leaf([6.0, 2.0]), torch.tensor([4.0, 0.0]))


def mean_over_empty_mask():
    """A masked mean for a batch in which no position counts.

    After https://github.com/Zhen-Dong/Magic-Me/issues/14
    """

    def fn(token_loss, mask):
        kept = token_loss * mask
        total = kept.sum()
        count = mask.sum()
        return total / count  # <- culprit

    return fn, (leaf([0.7, 1.2]), torch.zeros(2))


def cross_entropy_all_ignored():
    """Every label is ignore_index: the mean is NaN while the gradient is zero.

    After https://github.com/pytorch/pytorch/issues/70348
    """

    def fn(logits, labels):
        return F.cross_entropy(logits, labels)  # <- culprit

    return fn, (leaf([[0.0, 1.0], [2.0, 0.5]]), torch.tensor([-100, -100]))


def nanmean_shared_gain():
    """nanmean skips a missing reading, but the shared gain still multiplied it.

    After https://github.com/pytorch/pytorch/issues/67180
    """

    def fn(gain, readings):
        scaled = gain * readings  # <- culprit
        return scaled.nanmean()

    return fn, (leaf(0.5), torch.tensor([4.0, NAN, 8.0]))


def linear_with_missing_row():
    """A row with a missing feature passes through a linear layer and is dropped afterwards.

    After https://github.com/pytorch/pytorch/issues/23156
    """

    def fn(weight, rows):
        out = F.linear(rows, weight)  # <- culprit
        complete = out[0]
        return complete.sum()

    return fn, (leaf([[0.5, -1.0]]), torch.tensor([[1.0, 2.0], [NAN, 3.0]]))


# ---- linear algebra


def svd_repeated_values():
    """The nearest rotation to a scaled identity: singular vectors of equal singular values.

    After https://github.com/pytorch/pytorch/issues/49886
    """

    def fn(matrix, weight):
        u, _, vh = torch.linalg.svd(matrix)  # <- culprit
        rotation = u @ vh
        terms = rotation * weight
        return terms.sum()

    return fn, (leaf([[2.0, 0.0], [0.0, 2.0]]), torch.tensor([[1.0, 2.0], [6.0, 4.0]]))


def logdet_singular_gram():
    """A diversity loss on a Gram matrix with a duplicated item.

    After https://github.com/pytorch/pytorch/issues/45805
    """

    def fn(items):
        gram = torch.inner(items, items)
        volume = gram.logdet()  # <- culprit
        return volume.neg()

    return fn, (leaf([[1.0, 0.0], [1.0, 0.0]]),)


def cholesky_unchecked():
    """A singular covariance is factored without reading the error code.

    After https://github.com/pytorch/pytorch/issues/16780
    """

    def fn(covariance):
        factor, _ = torch.linalg.cholesky_ex(covariance)  # <- culprit
        return factor.sum()

    return fn, (leaf([[4.0, 2.0], [2.0, 1.0]]),)


# ---- half precision


def autocast_score_overflow():
    """Attention scores pass 65504 under float16 autocast, and softmax then subtracts inf from inf.

    After https://github.com/pytorch/pytorch/issues/40497
    """

    def fn(query, keys):
        with torch.autocast("cpu", dtype=torch.float16):
            scores = query @ keys
            weights = scores.softmax(-1)  # <- culprit
        return weights[0, 0]

    return fn, (leaf([[300.0, 300.0]]), torch.tensor([[200.0, 1.0], [200.0, 1.0]]))


def adam_half_epsilon():
    """Adam's epsilon is zero in float16, so a zero gradient entry turns its weight into NaN.

    After https://github.com/pytorch/pytorch/issues/147437
    """

    def fn(x, start, last_grad):
        weight = start.clone()
        weight.grad = last_grad
        optimizer = torch.optim.Adam([weight])
        optimizer.step()  # <- culprit
        terms = weight * x
        return terms.sum()

    half = torch.float16
    return fn, (leaf([1.0, 2.0], half), torch.ones(2, dtype=half), torch.tensor([0.5, 0.0], dtype=half))


# ---- custom backward, checkpointing and second derivatives


class _Spike(torch.autograd.Function):
    """A step whose surrogate slope is the logistic density, written with a bare exponential."""

    @staticmethod
    def forward(ctx, voltage):
        ctx.save_for_backward(voltage)
        return voltage.gt(0).to(voltage.dtype)

    @staticmethod
    def backward(ctx, upstream):
        decay = ctx.saved_tensors[0].neg().exp()
        return upstream * decay / (1.0 + decay).square()


def custom_function_surrogate():
    """A hand-written backward overflows in its numerator and in its denominator.

    After https://github.com/jeshraghian/snntorch/issues/427
    """

    def fn(voltage):
        spikes = _Spike.apply(voltage)  # <- culprit
        return spikes.sum()

    return fn, (leaf([0.0, -110.0]),)


def checkpointed_distance():
    """A zero distance inside a re-entrant checkpoint, whose graph exists only during backward.

    After https://github.com/pytorch/pytorch/pull/2775
    """

    def fn(a, b):
        def block(gap):
            energy = gap.dot(gap)
            return energy.sqrt()  # <- culprit

        gap = a - b
        return checkpoint(block, gap, use_reentrant=True)

    return fn, (leaf([1.0, 2.0]), torch.tensor([1.0, 2.0]))


def gradient_penalty_dead_critic():
    """A gradient penalty with a hand-written norm, on a sample where the ReLU is off.

    After https://github.com/pytorch/pytorch/issues/2534
    """

    def fn(weight, sample):
        hidden = weight.dot(sample)
        score = hidden.relu()
        (slope,) = torch.autograd.grad(score, sample, create_graph=True)
        energy = slope.dot(slope)
        length = energy.sqrt()  # <- culprit
        excess = length - 1.0
        return excess.square()

    return fn, (leaf([1.0, 2.0]), leaf([-1.0, -1.0]))


def norm_second_derivative():
    """A force is the slope of a squared norm; differentiating it again fails at the origin.

    After https://github.com/pytorch/functorch/issues/1097
    """

    def fn(position):
        length = torch.linalg.vector_norm(position)  # <- culprit
        energy = length.square()
        (force,) = torch.autograd.grad(energy, position, create_graph=True)
        return force.sum()

    return fn, (leaf([0.0, 0.0]),)

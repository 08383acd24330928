"""Failing programs that stress the blame: decoys, several faults, loops, modules, views and rare features.

Each marked line is the site or the origin of exactly one finding. The marks are model-labelled.
"""

import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint

from nanlab import safe
from tests.tracing.programs.common import INF, NAN, leaf, randn

# ---- decoys and several faults


def two_faults_two_leaves():
    def fn(a, b):
        first = a.sqrt().sum()  # <- culprit
        second = b.acos().sum()  # <- culprit
        return first + second

    return fn, (leaf([0.0, 1.0]), leaf([0.5, 1.0]))


def two_faults_in_one_chain():
    def fn(x):
        angle = x.acos()  # <- culprit
        root = (angle - torch.tensor([-1.0, 0.5]).clamp(max=angle.detach())).sqrt()  # <- culprit
        return root.sum()

    return fn, (leaf([1.0, 0.99]),)


def forward_fault_and_backward_fault():
    def fn(a, b):
        logs = a.log()  # <- culprit
        roots = b.sqrt()  # <- culprit
        return torch.cat([logs, roots]).sum()

    return fn, (leaf([-1.0, 1.0]), leaf([0.0, 1.0]))


def decoy_nan_shares_a_tensor_with_the_real_one():
    def fn(x, y):
        decoy = y.log()
        real = x.asin()  # <- culprit
        both = torch.stack([decoy, real]).T.contiguous()
        return both[1].sum()

    return fn, (leaf([0.5, 2.0]), torch.tensor([-1.0, 1.0]))


def missing_value_and_negative_value_in_one_log():
    def fn(x, readings):
        shifted = readings + x  # <- culprit
        logs = shifted.log()  # <- culprit
        return logs[1:].sum()

    return fn, (leaf([0.0, 0.0, 0.0]), torch.tensor([NAN, 2.0, -3.0]))


def same_op_makes_a_decoy_and_a_real_nan():
    def fn(x, keep):
        logs = x.log()  # <- culprit
        return (logs * 2)[keep].sum()

    return fn, (leaf([-1.0, 2.0, -3.0]), torch.tensor([False, True, True]))


def attention_mask_beside_a_zero_distance():
    def fn(x, future):
        weights = (x @ x.T).masked_fill(future, -INF).softmax(-1)
        mixed = weights @ x
        distance = (mixed[0] - x[0]).square().sum().sqrt()  # <- culprit
        return mixed.sum() + distance

    return fn, (leaf(randn(3, 2)), torch.ones(3, 3, dtype=torch.bool).triu(1))


def discarded_gradient_nan_beside_a_real_one():
    def fn(x):
        shifted = x - 1
        angle = (shifted + 1).acos()  # <- culprit
        decoy = shifted.masked_fill(shifted < 0, 0).add(torch.tensor([0.0, 1.0])).sqrt()
        return angle.sum() + decoy.sum()

    return fn, (leaf([0.5, 1.0]),)


def where_picks_one_of_two_nans():
    def fn(x, y):
        unused = y.log()
        used = x.log()  # <- culprit
        return torch.where(x < 0, used, unused).sum()

    return fn, (leaf([-1.0, 1.0]), torch.tensor([-1.0, 1.0]))


def one_mask_feeds_two_faults():
    def fn(scores, gain, padded):
        masked = scores.masked_fill(padded, -INF)
        scaled = masked.detach() * gain  # <- culprit
        totals = (masked + scores).logsumexp(1)  # <- culprit
        return scaled[0].softmax(0)[0] + totals[0]

    return fn, (leaf(randn(2, 2)), leaf(2.0), torch.tensor([[False, True], [True, True]]))


def decoy_in_a_large_tensor():
    def fn(x, readings):
        hidden = (readings * 2).nan_to_num(1.0) + x
        logs = hidden.log()  # <- culprit
        return logs.mean()

    readings = torch.ones(300, 300)
    readings[0, 0], readings[200, 7] = NAN, -5.0
    return fn, (leaf(torch.zeros(300, 300)), readings)


def two_faults_in_a_large_gradient():
    def fn(x, shift):
        angle = x.acos()  # <- culprit
        root = (angle * shift + 1 - shift).sqrt()  # <- culprit
        return root.sum()

    x, shift = torch.zeros(300, 300), torch.full((300, 300), 0.5)
    x[3, 4], x[5, 6], shift[5, 6] = 1.0, 1.0, 1.0
    return fn, (leaf(x), shift)


# ---- loops and modules


def same_fault_in_every_step():
    def fn(x):
        total = 0
        for t in range(50):
            total = total + (x * t * 0).sqrt().sum()  # <- culprit
        return total

    return fn, (leaf([1.0, 2.0]),)


def only_a_late_step_matters():
    def fn(x):
        steps = []
        for t in range(6):
            steps.append((x - 10 - t).log())  # <- culprit
        return torch.stack(steps)[4].sum()

    return fn, (leaf([1.0, 20.0]),)


def recurrence_explodes():
    def fn(weight, state):
        for _ in range(60):
            state = state @ weight  # <- culprit
        return state.sum()

    return fn, (leaf(torch.full((2, 2), 5.0)), torch.ones(1, 2))


def gradient_explodes_through_time():
    def fn(gain, state):
        for _ in range(60):
            state = (state * gain).tanh()  # <- culprit
        return state.sum()

    return fn, (leaf(10.0), leaf([0.0, 0.0]))


def nested_module_normalises_a_dead_row():
    class Unit(nn.Module):
        def forward(self, x):
            return x / x.pow(2).sum(-1, keepdim=True).sqrt()  # <- culprit

    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(2, 3, bias=False), nn.ReLU(), Unit())
    model = nn.Sequential(block, nn.Linear(3, 1))

    def fn(x):
        return model(x).mean()

    return fn, (torch.tensor([[1.0, -2.0], [0.0, 0.0]]),)


def batch_norm_spreads_one_missing_value():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2), nn.ReLU(inplace=True))

    def fn(batch):
        out = model(batch["signal"])  # <- culprit
        return out[0].mean()

    signal = randn(3, 1, 4)
    signal[2, 0, 1] = NAN
    return fn, ({"signal": signal},)


def lstm_reads_nan_padding():
    lstm = nn.LSTM(2, 3)

    def fn(x):
        out, _ = lstm(x)  # <- culprit
        return out[:2].sum()

    x = randn(3, 1, 2)
    x[2] = NAN
    return fn, (x,)


def weight_is_already_nan():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))
    model[2].weight.data[0, 1] = NAN

    def fn(x):
        return model(x).sum()  # <- culprit

    return fn, (randn(3, 2),)


def pairwise_distance_diagonal():
    def fn(points):
        gaps = points[:, None] - points[None]
        distances = gaps.pow(2).sum(-1) ** 0.5  # <- culprit
        return distances.triu(1).sum()

    return fn, (leaf(randn(3, 2)),)


# ---- views and in-place operations


def in_place_on_a_view():
    def fn(x, divisor):
        y = x.clone()
        row = y[1]
        row.div_(divisor)  # <- culprit
        return y.T[0].sum()

    return fn, (leaf([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([1.0, 0.0]))


def view_taken_before_the_write():
    def fn(x):
        y = x * 1
        last = y[1:]
        y.log_()  # <- culprit
        return last.sum()

    return fn, (leaf([-1.0, 2.0, -3.0]),)


def augmented_assignment_to_a_slice():
    def fn(x):
        y = x.clone()
        y[:2] /= torch.zeros(2)  # <- culprit
        return y.sum()

    return fn, (leaf([0.0, 0.0, 1.0]),)


def one_of_several_outputs():
    def fn(x):
        mean, variance = x.chunk(2)
        spread = variance.sqrt()  # <- culprit
        return (mean + spread).sum()

    return fn, (leaf([1.0, 2.0, 0.0, 4.0]),)


def repeated_eigenvalues():
    def fn(matrix):
        _, vectors = torch.linalg.eigh(matrix)  # <- culprit
        return (vectors * torch.tensor([[1.0, 2.0], [5.0, 3.0]])).sum()

    return fn, (leaf(torch.eye(2)),)


# ---- numbers and dtypes


def complex_log_of_an_empty_bin():
    def fn(signal):
        spectrum = torch.fft.rfft(signal)
        logs = spectrum.log()  # <- culprit
        return logs[0].real

    return fn, (leaf([1.0, 1.0, 1.0, 1.0]),)


def magnitude_by_hand():
    def fn(z):
        return (z.real**2 + z.imag**2).sqrt().sum()  # <- culprit

    return fn, (leaf([1 + 1j, 0j]),)


def square_underflows_in_half():
    def fn(x):
        scale = x.pow(2).mean().rsqrt()  # <- culprit
        return (x * scale).sum()

    return fn, (leaf([1e-4, 1e-4], torch.float16),)


def normalize_in_half():
    def fn(x):
        return F.normalize(x).sum()  # <- culprit

    return fn, (leaf([[0.0, 0.0]], torch.float16),)


def gradient_overflows_a_cast():
    def fn(x):
        wide = x.float()  # <- culprit
        return (wide * 1e6).sum()

    return fn, (leaf([1.0], torch.float16),)


def sigmoid_by_hand():
    def fn(x):
        grown = torch.exp(-x)  # <- culprit
        return (1 / (1 + grown)).sum()

    return fn, (leaf([0.0, -100.0]),)


def softmax_by_hand():
    def fn(x):
        grown = x.exp()
        return (grown / grown.sum())[1]  # <- culprit

    return fn, (leaf([0.0, 100.0]),)


def log_of_an_underflowed_softmax():
    def fn(x):
        return -x.softmax(0).log()[0]  # <- culprit

    return fn, (leaf([0.0, -200.0]),)


def label_is_a_masked_class():
    def fn(logits, banned):
        masked = logits.masked_fill(banned, -INF)  # <- culprit
        return F.cross_entropy(masked, torch.tensor(1))

    return fn, (leaf([0.0, 1.0]), torch.tensor([False, True]))


def mean_of_nothing():
    def fn(x):
        return x[x > 5].mean()  # <- culprit

    return fn, (leaf([0.0, 1.0]),)


def dropout_meets_a_mask():
    def fn(x):
        torch.manual_seed(0)
        dropped = F.dropout(x, 0.9)  # <- culprit
        return dropped.logsumexp(0)

    return fn, (leaf([0.0] + [-INF] * 9),)


def sum_of_gradients_overflows():
    def fn(x):
        tiny = x * 1e-38  # <- culprit
        return tiny * 3e38 + tiny * 3e38

    return fn, (leaf(1.0),)


def learned_exponent_of_a_negative_base():
    def fn(exponent, base):
        return base.pow(exponent).sum()  # <- culprit

    return fn, (leaf(2.0), torch.tensor([-1.0, 2.0]))


def beta_density_at_the_edge():
    def fn(alpha):
        return distributions.Beta(alpha, 2.0).log_prob(torch.tensor(0.0))  # <- culprit

    return fn, (leaf(2.0),)


def sparse_gradient():
    table = nn.Embedding.from_pretrained(torch.zeros(4, 2), freeze=False, sparse=True)

    def fn(ids):
        return table(ids).sqrt().sum()  # <- culprit

    return fn, (torch.tensor([1, 3]),)


# ---- functions, checkpoints and training steps


class _Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(factor)
        return x * factor

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


class _ThroughPython(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.abs()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient.new_tensor([value * INF for value in gradient.tolist()])


def custom_function_only_passes_it_on():
    def fn(x):
        scaled = _Scale.apply(x, torch.tensor([0.0, 1.0]))
        return scaled.sqrt().sum()  # <- culprit

    return fn, (leaf([1.0, 1.0]),)


def custom_function_saved_a_nan():
    def fn(x, factor):
        scaled = _Scale.apply(x, factor)  # <- culprit
        return scaled[0]

    return fn, (leaf([1.0, 1.0]), torch.tensor([1.0, NAN]))


def custom_function_leaves_torch():
    def fn(x):
        first = _ThroughPython.apply(x)  # <- culprit
        second = _Scale.apply(x, torch.ones(1))
        return (first + second).sum()

    return fn, (leaf([1.0]),)


def non_reentrant_checkpoint():
    linear = nn.Linear(2, 2, bias=False)

    def block(x):
        hidden = linear(x)
        return hidden.square().sum(1).sqrt()  # <- culprit

    def fn(x):
        return checkpoint(block, x, use_reentrant=False).sum()

    return fn, (torch.tensor([[1.0, 2.0], [0.0, 0.0]]),)


def forward_nan_in_a_reentrant_checkpoint():
    linear = nn.Linear(2, 2)

    def block(x):
        return linear(x.sqrt())  # <- culprit

    def fn(x):
        return checkpoint(block, x * 1, use_reentrant=True).sum()

    return fn, (leaf([[1.0, -2.0]]),)


def fault_in_a_branch_of_safe_where():
    def fn(x):
        def root(x):
            return (x - 1).sqrt()  # <- culprit

        return safe.where(x > 0, root, lambda x: x, x).sum()

    return fn, (leaf([-1.0, 1.0, 2.0]),)


def training_step_with_clipping():
    model = nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def fn(x):
        optimizer.zero_grad()
        loss = model(x).square().mean().sqrt()  # <- culprit
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return fn, (torch.zeros(3, 2),)


def update_spoils_half_weights():
    model = nn.Linear(2, 1, bias=False, dtype=torch.float16)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)

    def fn(x):
        loss = model(x).sum()
        loss.backward()
        optimizer.step()  # <- culprit
        return loss

    return fn, (torch.tensor([[1.0, 0.0]], dtype=torch.float16),)


def inner_gradient_is_infinite():
    def fn(w):
        inner = w.sqrt().sum()  # <- culprit
        (slope,) = torch.autograd.grad(inner, w, create_graph=True)
        return (w - 0.1 * slope).square().sum()

    return fn, (leaf([0.0, 1.0]),)


# ---- where the NaN is out of sight for a while


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0]


def custom_forward_calls_nothing():
    def fn(x):
        same = _Identity.apply(x)  # <- culprit
        doubled = x * 2
        return (same + doubled).sum()

    return fn, (leaf([0.0, 1.0]),)


def such_a_function_gives_the_loss():
    def fn(x):
        total = x.sum()
        return _Identity.apply(total)  # <- culprit

    return fn, (leaf([0.0, 0.0]),)


def forward_nan_under_vmap():
    def fn(x):
        logs = torch.vmap(torch.log)(x)  # <- culprit
        return logs.sum()

    return fn, (leaf([-1.0, 1.0]),)


def nan_travels_as_a_python_number():
    def fn(x):
        spread = x[:1].std().item()  # <- culprit
        return (x / spread).sum()

    return fn, (leaf([0.0, 1.0]),)


def nan_travels_through_running_statistics():
    norm = nn.BatchNorm1d(2)

    def fn(x, earlier):
        norm(earlier)  # <- culprit
        return norm.eval()(x).sum()

    return fn, (randn(3, 2), torch.tensor([[NAN, 1.0], [1.0, 2.0]]))


def running_variance_is_nan():
    norm = nn.BatchNorm1d(2).eval()
    norm.running_var[1] = NAN

    def fn(x):
        return norm(x).sum()  # <- culprit

    return fn, (randn(3, 2),)


def weight_replaced_through_data():
    weight = nn.Parameter(torch.zeros(2))

    def fn(x):
        weight.data = weight.data / weight.data.norm()  # <- culprit
        return (weight * x).sum()

    return fn, (leaf([0.0, 1.0]),)

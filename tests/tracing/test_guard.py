import copy
import pickle

import pytest
import torch
from torch import nn

import nanlab
from tests.tracing.programs.common import NAN


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 1)).to(device)


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def test_healthy_steps_accumulate_as_plain_ones_do(device):
    model, batches = network(device), torch.randn(2, 5, 3, device=device)
    twin, step = copy.deepcopy(model), nanlab.guard(lambda x, power: (model(x) ** power).mean(), model)
    torch.manual_seed(1)
    losses = [step(batch, power=2) for batch in batches]
    torch.manual_seed(1)
    for batch, loss in zip(batches, losses, strict=True):
        expected = (twin(batch) ** 2).mean()
        expected.backward()
        assert loss == expected
    assert same((p.grad for p in model.parameters()), (p.grad for p in twin.parameters()))
    assert same(model.buffers(), twin.buffers())


@pytest.mark.parametrize("accumulated", [False, True])
def test_a_bad_batch_leaves_weights_buffers_and_gradients_as_they_were(accumulated, device):
    model, batch = network(device), torch.randn(5, 3, device=device)
    step = nanlab.guard(lambda batch: model(batch).square().mean(), model)
    if accumulated:
        step(batch)
    state, gradients = copy.deepcopy(model.state_dict()), [copy.deepcopy(p.grad) for p in model.parameters()]
    batch[2, 1] = NAN
    with pytest.raises(nanlab.NonFiniteError) as raised:
        step(batch)
    assert raised.value.trace.findings[0].origin.name == "batch"
    assert str(raised.value) == raised.value.trace.report() == str(pickle.loads(pickle.dumps(raised.value)))
    assert same(model.state_dict().values(), state.values())
    now = [p.grad for p in model.parameters()]
    assert same(now, gradients) if accumulated else now == gradients
    assert step(batch.nan_to_num()).isfinite()


def test_the_replay_sees_the_same_random_numbers_and_buffers(device):
    model, seen = network(device), []

    def loss_fn(x):
        seen.append((model[1].running_mean.clone(), model[:3](x).detach()))
        return (model(x) * 0).sqrt().sum()

    with pytest.raises(nanlab.NonFiniteError, match="backward pass of sqrt"):
        nanlab.guard(loss_fn, model)(torch.randn(5, 3, device=device))
    assert same(*seen)


def test_it_says_so_when_the_replay_does_not_fail():
    model, factors = nn.Linear(1, 1), [1.0, NAN]
    with pytest.raises(
        nanlab.NonFiniteError, match="loss was nan, but the replay of this batch did not fail"
    ) as raised:
        nanlab.guard(lambda: model.weight.sum() * factors.pop(), model)()
    assert raised.value.trace.ok
    assert model.weight.grad is None


def test_it_names_a_gradient_that_was_bad_before_the_step():
    model = nn.Linear(1, 1)
    model.bias.grad = torch.tensor([NAN])
    with pytest.raises(nanlab.NonFiniteError, match="grad of bias was already not finite"):
        nanlab.guard(lambda x: model(x).sum(), model)(torch.ones(1))


def test_large_finite_gradients_and_sparse_ones_pass():
    model = nn.ModuleList([nn.Linear(8, 1, dtype=torch.float16), nn.Embedding(3, 2, sparse=True)])
    step = nanlab.guard(lambda: (model[0].weight * 0).sum() + model[1](torch.tensor([1])).sum(), model)
    model[0].weight.grad = torch.full_like(model[0].weight, 60_000)
    assert step().isfinite()
    assert model[1].weight.grad.to_dense().tolist() == [[0, 0], [1, 1], [0, 0]]


def test_a_healthy_step_reads_one_number_back():
    class Reads(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.count += func.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__", "cpu")
            return func(*args, **(kwargs or {}))

    model = network("cpu")
    with Reads() as reads:
        nanlab.guard(lambda x: model(x).sum(), model)(torch.randn(5, 3))
    assert reads.count == 1


def test_an_overflow_from_the_scale_is_left_to_the_scaler(device):
    model, kind = nn.Linear(2, 1, bias=False, device=device), torch.device(device).type
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(kind, init_scale=2.0**17)
    start, x = model.weight.detach().clone(), torch.ones(1, 2, device=device)

    def loss_fn(x):
        with torch.autocast(kind, torch.float16):
            return model(x).float().sum()

    step, scales = nanlab.guard(loss_fn, model, scaler=scaler), []
    for _ in range(3):
        optimizer.zero_grad()
        step(x)
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [2**16, 2**15, 2**15]
    torch.testing.assert_close(model.weight, start - 0.1)  # two steps skipped, one taken

    with pytest.raises(nanlab.NonFiniteError, match="backward pass of sqrt"):
        nanlab.guard(lambda x: (loss_fn(x) * 0).sqrt(), model, scaler=scaler)(x)


def test_misuse_says_what_to_change():
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="needs an nn.Module"):
        nanlab.guard(model, torch.sum)
    with pytest.raises(ValueError, match="must be a scalar"):
        nanlab.guard(model, model)(torch.ones(2))
    with pytest.raises(ValueError, match="does not require grad"):
        nanlab.guard(torch.sum, model)(torch.ones(2))
    with torch.no_grad(), pytest.raises(RuntimeError, match="no_grad"):
        nanlab.guard(torch.sum, model)(torch.ones(2))

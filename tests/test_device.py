import pytest
import torch

from nanlab.device import available_devices, choose_device


@pytest.fixture
def gpus(monkeypatch):
    """Sets how many GPUs torch reports."""
    monkeypatch.delenv("NANLAB_DEVICE", raising=False)

    def report(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)

    return report


def test_every_device_present_can_be_chosen_and_used(device):
    assert str(torch.ones(1, device=choose_device(device)).device) == device


@pytest.mark.parametrize(("count", "listed"), [(0, ["cpu"]), (2, ["cpu", "cuda:0", "cuda:1"])])
def test_devices_are_listed_with_the_cpu_first(gpus, count, listed):
    gpus(count)
    assert available_devices() == listed


@pytest.mark.parametrize(
    ("count", "variable", "name", "chosen"),
    [
        (0, "", None, "cpu"),
        (2, "", None, "cuda:0"),
        (2, " CPU ", None, "cpu"),
        (2, "cuda", None, "cuda:0"),
        (2, "cpu", "cuda:1", "cuda:1"),
    ],
)
def test_the_argument_beats_the_variable_which_beats_the_default(gpus, monkeypatch, count, variable, name, chosen):
    gpus(count)
    monkeypatch.setenv("NANLAB_DEVICE", variable)
    assert choose_device(name) == torch.device(chosen)


def test_a_missing_device_is_named_with_those_present(gpus, monkeypatch):
    gpus(1)
    with pytest.raises(ValueError, match="Device 'cuda:1' is not available.*only cpu, cuda:0"):
        choose_device("cuda:1")
    monkeypatch.setenv("NANLAB_DEVICE", "gpu")
    with pytest.raises(ValueError, match="NANLAB_DEVICE='gpu' is not available"):
        choose_device()

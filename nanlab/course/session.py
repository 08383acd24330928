"""What a lesson's first cell sets up."""

import os

import torch

from nanlab.course.cpu_quota import cpu_quota
from nanlab.device import choose_device


def start() -> torch.device:
    """Choose the device and make it torch's default, fit torch's threads to the CPU quota, and seed torch."""
    device = choose_device()
    # A default device sends every torch call through Python, so on the CPU set none unless another was.
    if torch.get_default_device() != device:
        torch.set_default_device(device)
    # torch counts the host's cores, which on Binder are many more than the one it may use.
    if not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(min(torch.get_num_threads(), cpu_quota()))
    torch.manual_seed(0)
    return device

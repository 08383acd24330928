"""The one place that chooses between CPU and CUDA."""

import os

import torch


def available_devices() -> list[str]:
    """Return the names of the devices present, the CPU first."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return ["cpu", *(f"cuda:{index}" for index in range(count))]


def choose_device(name: str | None = None) -> torch.device:
    """Return the device `name`, else the one in NANLAB_DEVICE, else CUDA where present, else the CPU."""
    present = available_devices()
    asked = (name or os.environ.get("NANLAB_DEVICE", "")).strip()
    if not asked:
        return torch.device("cuda:0" if "cuda:0" in present else "cpu")
    wanted = "cuda:0" if asked.lower() == "cuda" else asked.lower()
    if wanted not in present:
        request = f"Device {asked!r}" if name else f"NANLAB_DEVICE={asked!r}"
        raise ValueError(
            f"{request} is not available: torch {torch.__version__} finds only {', '.join(present)} here. "
            "Choose one of those, or leave the device unset."
        )
    return torch.device(wanted)

import os

import pytest


@pytest.fixture
def sweep_size():
    """Random points of each kind to compare with mpmath. The figures in docs/safe.md use more."""
    return int(os.environ.get("NANLAB_SWEEP", 6))

"""Make a plain `pytest --nbval` run the notebooks the way `python run.py refresh` ran them."""

from collections.abc import Generator
from pathlib import Path

import pytest


def pytest_configure(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin("nbval"):
        return
    options = config.option
    options.nbval_sanitize_with = options.nbval_sanitize_with or Path(__file__).parent / "tests/nbval_sanitize.cfg"
    options.nbval_current_env = not options.nbval_kernel_name


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    # nbval starts a notebook's kernel during set-up, so these settings reach that kernel and no other test.
    with pytest.MonkeyPatch.context() as patch:
        if item.path.suffix == ".ipynb" and item.config.option.nbval:
            patch.setenv("NANLAB_DEVICE", "cpu")
            patch.setenv("OMP_NUM_THREADS", "1")
            patch.setenv("MKL_NUM_THREADS", "1")
        return (yield)

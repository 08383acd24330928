import os

import pytest


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    if not os.environ.get("CI"):
        pytest.importorskip("playwright")
    from tests.browser.jupyterlab import find_chromium, running_lab

    if not find_chromium():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium or google-chrome on PATH")
    with running_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab

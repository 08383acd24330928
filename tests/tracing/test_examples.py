import doctest
from pathlib import Path

import pytest

from nanlab.tracing import guarding, run


def test_the_manual():
    failed, attempted = doctest.testfile(str(Path(__file__).parents[2] / "docs" / "trace.md"), module_relative=False)
    assert attempted and not failed


@pytest.mark.parametrize("module", [run, guarding])
def test_the_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed

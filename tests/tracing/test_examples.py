import doctest

import pytest

from nanlab.tracing import guarding, run


@pytest.mark.parametrize("module", [run, guarding])
def test_the_docstrings(module):
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed

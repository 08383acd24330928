"""The examples in the docstrings print what they claim."""

import doctest

import pytest
import torch

from nanlab import safe


@pytest.mark.parametrize("name", safe.__all__)
def test_docstring(name):
    test = doctest.DocTestParser().get_doctest(
        getattr(safe, name).__doc__, {"torch": torch, "safe": safe}, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed

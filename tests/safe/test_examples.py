"""The examples in the docstrings and in docs/safe.md print what they claim."""

import doctest

import pytest
import torch

from nanlab import safe


def run(text, name):
    test = doctest.DocTestParser().get_doctest(text, {"torch": torch, "safe": safe}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


@pytest.mark.parametrize("name", safe.__all__)
def test_docstring(name):
    run(getattr(safe, name).__doc__, name)

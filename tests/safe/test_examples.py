"""The examples in the docstrings and in docs/safe.md print what they claim."""

import doctest
from pathlib import Path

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


def test_reference_page():
    run((Path(__file__).parents[2] / "docs" / "safe.md").read_text(encoding="utf-8"), "safe.md")

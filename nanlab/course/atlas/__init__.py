"""Failures that PyTorch users have met, each with a small program, its trace and a tested fix."""

from nanlab.course.atlas.browser import browse
from nanlab.course.atlas.catalogue import entry
from nanlab.course.atlas.listing import index
from nanlab.course.atlas.matching import search

__all__ = ["browse", "entry", "index", "search"]

"""Runs a function and its backward pass, and finds where each inf and NaN was born."""

from nanlab.tracing.guarding import NonFiniteError, guard
from nanlab.tracing.result import Finding, Trace
from nanlab.tracing.run import trace

__all__ = ["Finding", "NonFiniteError", "Trace", "guard", "trace"]

"""What the lessons need besides the tracer and the fixes."""

from nanlab.course.session import start as start

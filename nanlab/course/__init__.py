"""What the lessons need besides the tracer and the fixes."""

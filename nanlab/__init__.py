"""Find out where a NaN gradient was born, and compute the right gradient instead."""

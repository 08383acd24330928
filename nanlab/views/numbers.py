"""Numbers as short text."""

import math
import re


def short(number: float | complex, digits: int = 3) -> str:
    """Return `number` to `digits` significant digits; only a true zero reads 0."""
    if isinstance(number, complex):
        imaginary = short(number.imag, 2)
        return f"{short(number.real, 2)}{'' if imaginary.startswith('-') else '+'}{imaginary}j"
    if math.isnan(number):
        return "NaN"
    if number == 0:
        return "0"
    if math.isinf(number):
        return "inf" if number > 0 else "-inf"
    if 10**digits - 0.5 <= abs(number) < 1e5:
        return f"{number:.0f}"
    if abs(number) < 0.01:
        return _tidy_exponent(f"{number:.{max(digits - 2, 0)}e}")
    return _tidy_exponent(f"{number:.{digits}g}")


def exact(number: float) -> str:
    """Return the shortest text that reads back as `number`."""
    if math.isnan(number):
        return "NaN"
    plain = repr(number).removesuffix(".0")
    if abs(number) >= 1e6 and isinstance(number, float) and math.isfinite(number):
        plain = next(text for digits in range(17) if float(text := f"{number:.{digits}e}") == number)
    return _tidy_exponent(plain)


def kind_of(number: float | complex) -> str:
    """Return the field of `Counts` under which `number` falls."""
    parts = (number.real, number.imag)
    if any(map(math.isnan, parts)):
        return "nan"
    if math.inf in parts:
        return "posinf"
    if -math.inf in parts:
        return "neginf"
    return "finite" if number else "zero"


def _tidy_exponent(text: str) -> str:
    return re.sub(r"(?:\.0+)?e\+?(-?)0*(?=\d)", r"e\1", text)

"""A PNG with alt text: the one kind of picture that shows in untrusted notebooks and on GitHub."""

from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness.
BROKEN, FIXED, NEUTRAL = "#D55E00", "#0072B2", "#555555"
PIXELS_PER_INCH = 96
SHARPNESS = 1.5  # pixels saved per pixel shown, for projectors and dense screens


@dataclass(frozen=True)
class Picture:
    """An image that shows itself in a notebook. `alt` says what it shows, and is its text in a terminal."""

    png: bytes = field(repr=False)
    alt: str
    width: int

    @classmethod
    def of(cls, figure: "Figure", alt: str) -> "Picture":
        """Render a matplotlib figure, on white so that it reads in any theme."""
        buffer = BytesIO()
        figure.savefig(
            buffer, format="png", dpi=PIXELS_PER_INCH * SHARPNESS, facecolor="white", metadata={"Software": None}
        )
        return cls(buffer.getvalue(), alt, round(figure.get_figwidth() * PIXELS_PER_INCH))

    def save(self, path: str | Path) -> None:
        """Write the picture as a PNG file."""
        Path(path).write_bytes(self.png)

    def __str__(self) -> str:
        return self.alt

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"image/png": self.png, "text/plain": self.alt}, {"image/png": {"alt": self.alt, "width": self.width}}

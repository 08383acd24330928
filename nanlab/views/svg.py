"""Paint scenes as SVG, which is quick enough to follow a slider."""

from collections.abc import Iterable
from html import escape

from nanlab.views.scene import FONT_SIZE, Box, Line, Scene, Text

_FONTS = "'DejaVu Sans Mono', Menlo, Consolas, monospace"
_LEAST_SCALE = 0.8  # a panel moves to the next row sooner than shrink further


def svg(scene: Scene) -> str:
    """Return `scene` as an `svg` element that shrinks to its container."""
    width, height = round(scene.width), round(scene.height)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="{escape(scene.description)}" '
        f'viewBox="0 0 {width} {height}" font-family="{_FONTS}" font-size="{FONT_SIZE}" '
        f'style="flex:{width} 1 {width * _LEAST_SCALE:.0f}px;min-width:0;max-width:{width}px;height:auto">'
        f"{''.join(map(_element, scene.shapes))}</svg>"
    )


def side_by_side(panels: Iterable[str]) -> str:
    """Return HTML that sets the panels in a row where they fit."""
    return f'<div style="display:flex;flex-wrap:wrap;gap:8px 20px;align-items:flex-start">{"".join(panels)}</div>'


def _element(shape: Box | Line | Text) -> str:
    if isinstance(shape, Box):
        stroke = f' stroke="{shape.stroke}" stroke-width="{shape.stroke_width}"' if shape.stroke else ""
        return (
            f'<rect x="{shape.x:.1f}" y="{shape.y:.1f}" width="{shape.width:.1f}" height="{shape.height:.1f}" '
            f'rx="{shape.radius}" fill="{shape.fill or "none"}" opacity="{shape.opacity}"{stroke}/>'
        )
    if isinstance(shape, Line):
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in shape.points)
        dashes = ' stroke-dasharray="6 4"' if shape.dashed else ""
        return f'<polyline points="{points}" fill="none" stroke="{shape.colour}" stroke-width="{shape.width}"{dashes}/>'
    weight = ' font-weight="bold"' if shape.bold else ""
    tooltip = f"<title>{escape(shape.tooltip)}</title>" if shape.tooltip else ""
    return (
        f'<text x="{shape.x:.1f}" y="{shape.y:.1f}" dy="0.35em" text-anchor="{shape.anchor}" fill="{shape.colour}" '
        f'opacity="{shape.opacity}"{weight}>{escape(shape.text)}{tooltip}</text>'
    )

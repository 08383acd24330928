"""What every live view shares: a static picture for readers without widgets, and names for screen readers."""

from collections.abc import Callable
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from nanlab.views.picture import Picture

_HELP = "This is a still picture. Run the cell for live controls; if none appear, run nanlab doctor in a terminal."
# ipywidgets gives a slider's handle no name and a toggle no state, and Python cannot set either.
_LABEL_CONTROLS = """
let tries = 0;
const timer = setInterval(() => {
  const view = element.closest(".nanlab-live");
  if (view || ++tries > 300) clearInterval(timer);
  if (!view) return;
  const label = () => {
    for (const handle of view.querySelectorAll("[role=slider]")) {
      handle.setAttribute("aria-label", handle.closest(".widget-slider").querySelector("label").title);
    }
    for (const toggle of view.querySelectorAll(".widget-toggle-button")) {
      toggle.setAttribute("aria-pressed", toggle.classList.contains("mod-active"));
    }
  };
  new MutationObserver(label).observe(view, { subtree: true, childList: true, attributeFilter: ["class"] });
  label();
}, 100);
"""


def has_widgets() -> bool:
    """Return whether ipywidgets is installed."""
    return find_spec("ipywidgets") is not None


class LiveView:
    """Shows widgets where the front end can, and a still picture everywhere else."""

    def __init__(self, draw_still: Callable[[], Picture]) -> None:
        self._draw_still = draw_still
        self.widget: Any = None

    @cached_property
    def still(self) -> Picture:
        """The picture for the starting values."""
        return self._draw_still()

    def _assemble(self, *children: Any) -> None:
        import ipywidgets as widgets

        script = {"output_type": "display_data", "data": {"application/javascript": _LABEL_CONTROLS}, "metadata": {}}
        labeller = widgets.Output(outputs=(script,), layout={"display": "none"})
        self.widget = widgets.VBox([*children, labeller])
        self.widget.add_class("nanlab-live")

    def __str__(self) -> str:
        return self.still.alt

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, Any], dict[str, Any]]:
        data, metadata = self.still._repr_mimebundle_()
        data["text/html"] += f"<p><em>{_HELP}</em></p>"
        return (self.widget._repr_mimebundle_() if self.widget else {}) | data, metadata

"""One explorer for every lesson: controls for a function's inputs, and its flow picture."""

from collections.abc import Callable, Mapping, Sequence
from html import escape
from textwrap import shorten, wrap
from typing import Any

import torch

from nanlab.device import available_devices, choose_device
from nanlab.tracing import trace
from nanlab.views import raster
from nanlab.views.cells import ROW_HEIGHT
from nanlab.views.inputs import DTYPES, Numbers
from nanlab.views.layout import layout
from nanlab.views.live import LiveView, has_widgets
from nanlab.views.notebook import title_of
from nanlab.views.rails import POISON
from nanlab.views.rehearsal import rehearse
from nanlab.views.scene import Box, Scene, Text, printable
from nanlab.views.svg import side_by_side, svg

Plot = Callable[[Mapping[str, Any]], Scene]


def explore(
    *functions: Callable[..., torch.Tensor],
    inputs: Mapping[str, Any],
    ranges: Mapping[str, tuple[float, float]] | None = None,
    choices: Mapping[str, Sequence[Any]] | None = None,
    presets: Mapping[str, Mapping[str, Any]] | None = None,
    plots: Sequence[Plot] = (),
    dtypes: Sequence[str] = tuple(DTYPES),
) -> LiveView:
    """Show controls for `inputs`, and the flow picture of each function called with them by name.

    An input is a tensor of at most 64 elements, a number, or one of its `choices`. `ranges` holds the ends of the
    sliders. A preset is a button that restores `inputs` and then changes those that it names. `plots` come from
    `nan_map` and `term_plot`. `dtypes` narrows that menu, for a function that cannot run in all four.
    """
    if not functions or not all(map(callable, functions)):
        raise TypeError("explore takes one or more functions, then inputs={name: value}.")
    ranges, choices, presets = ranges or {}, choices or {}, presets or {}
    for named in (ranges, choices, *presets.values()):
        if unknown := [name for name in named if name not in inputs]:
            raise ValueError(f"{unknown[0]!r} is not one of the inputs: {', '.join(inputs)}.")
    if not set(dtypes) <= set(DTYPES):
        raise ValueError(f"dtypes is {dtypes!r}; it takes a list of names from {', '.join(DTYPES)}.")
    return Explorer(functions, inputs, ranges, choices, presets, plots, dtypes)


class Explorer(LiveView):
    """Redraws inside the widget's callback: the browser holds back further moves until that ends, so none pile up."""

    def __init__(
        self,
        functions: Sequence[Callable[..., torch.Tensor]],
        inputs: Mapping[str, Any],
        ranges: Mapping[str, tuple[float, float]],
        choices: Mapping[str, Sequence[Any]],
        presets: Mapping[str, Mapping[str, Any]],
        plots: Sequence[Plot],
        dtypes: Sequence[str],
    ) -> None:
        self.functions, self.plots, self.dtypes = functions, plots, dtypes
        numbers = {name: Numbers.of(name, value) for name, value in inputs.items() if name not in choices}
        tensors = [value for value in inputs.values() if isinstance(value, torch.Tensor)]
        dtype = next((name for each in tensors for name in DTYPES if DTYPES[name] == each.dtype), "float32")
        device = tensors[0].device if tensors else choose_device()

        def arguments() -> dict[str, Any]:
            return {**inputs, **{name: each.argument(DTYPES[dtype], device) for name, each in numbers.items()}}

        flows, plotted = self._flows(arguments), self._plots(arguments)
        super().__init__(lambda: raster.picture(plotted, flows))
        if has_widgets():
            self._build(inputs, numbers, ranges, choices, presets, dtype, device)
            self.redraw()

    def _flows(self, arguments: Callable[[], dict[str, Any]]) -> list[Scene]:
        def flow(function: Callable[..., torch.Tensor]) -> Scene:
            given = arguments()
            rehearse(function, given)
            return layout(trace(function, **given), title_of(function))

        return [_or_error(title_of(function), flow, function) for function in self.functions]

    def _plots(self, arguments: Callable[[], dict[str, Any]]) -> list[Scene]:
        return [_or_error("The plot", plot, arguments()) for plot in self.plots]

    def _build(
        self,
        inputs: Mapping[str, Any],
        numbers: Mapping[str, Numbers],
        ranges: Mapping[str, tuple[float, float]],
        choices: Mapping[str, Sequence[Any]],
        presets: Mapping[str, Mapping[str, Any]],
        dtype: str,
        device: torch.device,
    ) -> None:
        import ipywidgets as widgets

        from nanlab.views.controls import ChoiceControl, NumbersControl

        label_width = max(map(len, numbers), default=0)
        self.rows = {
            name: NumbersControl(each, ranges.get(name), label_width, self.redraw, self._refuse)
            for name, each in numbers.items()
        }
        self.menus = {name: ChoiceControl(name, inputs[name], each, self.redraw) for name, each in choices.items()}
        self.dtype = ChoiceControl("dtype", dtype, self.dtypes, self.redraw)
        self.device = ChoiceControl("device", str(device), available_devices(), self.redraw)
        self._controls: dict[str, NumbersControl | ChoiceControl] = {**self.rows, **self.menus}
        # Copied, since a later cell may train the tensors that this one passed.
        start = {name: _detached(value) for name, value in inputs.items()}
        self.presets = {}
        for label, changes in presets.items():
            for name, value in changes.items():
                try:
                    self._controls[name].read(value)
                except (TypeError, ValueError) as error:
                    raise ValueError(f"Preset {label!r} cannot set {name}: {error}") from None
            self.presets[label] = widgets.Button(description=label, layout={"width": "auto"})
            self.presets[label].on_click(lambda _, values=start | dict(changes): self._load(values))

        self.message, self.plotted, self.picture = widgets.HTML(), widgets.HTML(), widgets.HTML()
        menus = [menu.widget for menu in (*self.menus.values(), self.dtype, self.device)]
        self._assemble(
            widgets.HBox([*self.presets.values(), *menus], layout={"flex_flow": "row wrap", "grid_gap": "0 4px"}),
            *(row.widget for row in self.rows.values()),
            self.message,
            self.plotted,
            self.picture,
        )

    def redraw(self) -> None:
        """Trace the functions on what the controls hold. The picture goes out before any plot is begun."""
        dtype, device = self.dtype.value, choose_device(self.device.value)

        def arguments() -> dict[str, Any]:
            return {name: control.argument(DTYPES[dtype], device) for name, control in self._controls.items()}

        self.picture.value = side_by_side(map(svg, self._flows(arguments)))
        losses = " ".join(filter(None, (row.numbers.lost_in(dtype) for row in self.rows.values())))
        self.message.value = _message(losses, "status")
        self.plotted.value = side_by_side(map(svg, self._plots(arguments)))

    def _load(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self._controls[name].set(value)
        self.redraw()

    def _refuse(self, reason: str) -> None:
        self.message.value = _message(f"{reason} The picture shows the last good input.", "alert")


def _detached(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _message(text: str, role: str) -> str:
    style = f"border-left:4px solid {POISON};padding:2px 8px;line-height:1.5"
    return f'<div role="{role}" style="{style}">{escape(text)}</div>' if text else ""


def _or_error(title: str, draw: Callable[[Any], Scene], argument: Any) -> Scene:
    """Return the drawing, or a panel that names the exception: a widget's callback has nowhere to raise it."""
    try:
        return draw(argument)
    except Exception as error:
        text = printable(shorten(f"{title} raised {type(error).__name__}: {error}", 400, placeholder="…"))
        lines = wrap(text, 50)
        scene = Scene(text, 420, ROW_HEIGHT * len(lines) + 8)
        scene.shapes.append(Box(0, 4, 4, ROW_HEIGHT * len(lines), POISON, radius=0))
        scene.shapes += [Text(12, 4 + ROW_HEIGHT * (row + 0.5), line) for row, line in enumerate(lines)]
        return scene

"""Two runs of one experiment in one picture: their loss curves, and their answers beside the known one."""

import math
from typing import TYPE_CHECKING

from nanlab.course.training.run import Run
from nanlab.views.picture import BROKEN, FIXED, NEUTRAL, Picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FONT_SIZE = 12


def compare(*, broken: Run, fixed: Run) -> Picture:
    """Plot both runs, mark the step at which either dies, and list what each recovered."""
    from matplotlib.figure import Figure

    for name, run in {"broken": broken, "fixed": fixed}.items():
        if not isinstance(run, Run):
            raise TypeError(f"{name} must be a run, such as fit_hmm(torch.logsumexp), not a {type(run).__name__}.")
    if broken.title != fixed.title:
        raise ValueError(f"The runs are of different experiments: {broken.title!r} and {fixed.title!r}.")

    figure = Figure(figsize=(9, 3.9), layout="constrained")
    figure.suptitle(fixed.title, fontsize=FONT_SIZE + 2, fontweight="bold")
    curves, answers = figure.subplots(1, 2, width_ratios=(1.1, 1))
    _draw_curves(curves, broken, fixed)
    _draw_answers(answers, broken, fixed)
    return Picture.of(figure, _describe(broken, fixed))


def _draw_curves(axes: "Axes", broken: Run, fixed: Run) -> None:
    # The runs often agree until one dies, so the broken one is a wide dashed band under the fixed line.
    for name, run, colour, dashes, width in (("broken", broken, BROKEN, (1, 0.5), 5), ("fixed", fixed, FIXED, (), 1.6)):
        losses = run.history.losses
        steps = range(1, len(losses) + 1)
        axes.plot(steps, losses, color=colour, dashes=dashes, linewidth=width, label=f"{name} {run.history}")
        if run.history.died_at:
            axes.axvline(run.history.died_at, color=colour, linestyle=":", linewidth=1.2)
            last_finite = next((loss for loss in reversed(losses) if math.isfinite(loss)), math.nan)
            axes.plot(run.history.died_at, last_finite, "X", color=colour, markersize=14, markeredgecolor="white")

    # On a linear axis an early death would hide in the corner.
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    finite = [loss for loss in broken.history.losses + fixed.history.losses if math.isfinite(loss)]
    if finite and 0 < 100 * min(finite) < max(finite):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
    axes.tick_params(labelsize=FONT_SIZE - 1)
    axes.tick_params(which="minor", labelbottom=False, labelleft=False)
    axes.set_xlabel("step", fontsize=FONT_SIZE)
    axes.set_ylabel(fixed.loss_name, fontsize=FONT_SIZE)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, fontsize=FONT_SIZE, borderaxespad=0.2)


def _draw_answers(axes: "Axes", broken: Run, fixed: Run) -> None:
    axes.set(xlim=(0, 1), ylim=(6, -0.5))
    axes.set_axis_off()
    for row, name in enumerate(fixed.known, start=1):
        axes.text(0.02, row, name, va="center", fontsize=FONT_SIZE)
    columns = (
        (0.6, fixed.known_from.replace(" ", "\n"), fixed.known, "black"),
        (0.82, "broken", broken.recovered, BROKEN),
        (1.0, "fixed", fixed.recovered, FIXED),
    )
    for right, heading, numbers, colour in columns:
        axes.text(right, 0.3, heading, ha="right", va="bottom", color=colour, fontsize=FONT_SIZE, fontweight="bold")
        for row, number in enumerate(numbers.values(), start=1):
            axes.text(right, row, fixed.format(number), ha="right", va="center", color=colour, fontsize=FONT_SIZE)
    axes.axhline(0.45, xmin=0.02, color=NEUTRAL, linewidth=0.8)


def _describe(broken: Run, fixed: Run) -> str:
    answers = "; ".join(
        f"{name}: {fixed.format(known)}, {fixed.format(broken.recovered[name])}, {fixed.format(fixed.recovered[name])}"
        for name, known in fixed.known.items()
    )
    return (
        f"{fixed.title}: loss curves. The broken run {broken.history}. The fixed run {fixed.history}. "
        f"Answers ({fixed.known_from}, broken, fixed) for {answers}."
    )

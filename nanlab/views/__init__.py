"""Pictures and widgets for traces."""

from nanlab.views.explorer import explore
from nanlab.views.notebook import compare, flow_picture
from nanlab.views.plots import nan_map, term_plot
from nanlab.views.stepper import step_backward

__all__ = ["compare", "explore", "flow_picture", "nan_map", "step_backward", "term_plot"]

"""Figures from tidy tables. Each function returns a matplotlib `Figure` without using pyplot."""

from stereotax.plots.canvas import panels
from stereotax.plots.categories import bars, intervals
from stereotax.plots.curves import lines, scatter
from stereotax.plots.heatmaps import heatmap

__all__ = ["bars", "heatmap", "intervals", "lines", "panels", "scatter"]

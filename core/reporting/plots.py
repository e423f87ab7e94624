"""Plots of run histories and of spectral densities."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from trsolver.backend import HostArray
from trsolver.errors import check_choice, require_package

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Axis = Literal["iterations", "sweeps", "time"]

_AXIS_FIELDS = {"iterations": "iteration", "sweeps": "sweeps", "time": "time"}
_PANEL_TITLES = {
    "loss": "loss",
    "grad_norm": "gradient norm",
    "radius": "radius",
    "rho": "ρ, actual over predicted decrease",
    "damping": "damping λ",
    "cg_iterations": "CG iterations",
}
_RHO_RANGE = (-1.0, 2.0)


def plot_histories(histories: Sequence[tuple[str, Sequence[object]]], by: Axis) -> "Figure":
    """Plot one panel for each of six fields of `Iteration`.

    :param histories: for each run, its label and its `Iteration` records.
    :param by: the horizontal axis.
    """
    check_choice("by", by, _AXIS_FIELDS)
    figure = _create_figure(11, 6)
    panels = dict(zip(_PANEL_TITLES, figure.subplots(2, 3, sharex=True).flat, strict=True))
    handles, labels = [], []
    for index, (label, history) in enumerate(histories):
        x, color = _get_column(history, _AXIS_FIELDS[by]), f"C{index}"
        for field, panel in panels.items():
            y = _get_column(history, field)
            if field in ("rho", "cg_iterations"):
                y = np.clip(y, *_RHO_RANGE) if field == "rho" else y
                panel.plot(x, y, ".", color=color, markersize=3)
            else:
                panel.plot(x, y, color=color, linewidth=1)
        handles.append(panels["loss"].lines[-1])
        labels.append(str(label))
        validation_loss = _get_column(history, "validation_loss")
        if (is_measured := np.isfinite(validation_loss)).any():
            handles += panels["loss"].plot(
                x[is_measured], validation_loss[is_measured], "--", color=color
            )
            labels.append(f"{label}: validation")
    for field, panel in panels.items():
        panel.set_title(_PANEL_TITLES[field], fontsize=10)
        _configure_y_axis(panel, field)
    figure.supxlabel("seconds" if by == "time" else by, fontsize=10)
    legend = figure.legend(handles, labels, loc="outside upper center", ncols=2, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def plot_density(
    nodes: HostArray, weights: HostArray, evaluate_density: Callable[[HostArray], HostArray]
) -> "Figure":
    """Plot the smoothed density of a quadrature's `nodes` and `weights`, on a logarithmic scale."""
    figure = _create_figure(7, 3.5)
    lowest, highest = nodes.min(), nodes.max()
    margin = 0.05 * (highest - lowest or abs(highest) or 1.0)
    grid = np.linspace(lowest - margin, highest + margin, 2000)
    curve = evaluate_density(grid)
    min_density = max(weights[[0, -1]].min(), 1e-9) * curve.max() / 100
    panel = figure.subplots()
    panel.fill_between(grid, min_density, np.maximum(curve, min_density), alpha=0.6)
    panel.axvline(0, color="black", linewidth=0.6)
    panel.set(
        xlabel="eigenvalue", ylabel="density", yscale="log", ylim=(min_density, 2 * curve.max())
    )
    panel.set_xlim(grid[0], grid[-1])
    return figure


def _create_figure(width: float, height: float) -> "Figure":
    require_package("matplotlib", "Plotting")
    from matplotlib import pyplot

    return pyplot.figure(figsize=(width, height), layout="constrained")


def _get_column(history: Sequence[object], field: str) -> Any:
    return np.array([getattr(record, field) for record in history], dtype=float)


def _configure_y_axis(panel: Any, field: str) -> None:
    values = np.concatenate([line.get_ydata() for line in panel.lines])
    values = values[np.isfinite(values)]
    if field == "rho":
        panel.axhline(1, color="black", linewidth=0.6)
        panel.set_ylim(_RHO_RANGE[0] - 0.1, _RHO_RANGE[1] + 0.1)
    elif not values.any():
        panel.text(0.5, 0.6, "none", ha="center", color="0.5", transform=panel.transAxes)
        panel.set_yticks([])
    elif field == "cg_iterations":
        panel.yaxis.get_major_locator().set_params(integer=True)
    elif values.min() >= 0:
        panel.set_yscale("log", nonpositive="mask")

"""Plots as SVG or PNG bytes. Matplotlib loads on first use, and keeps no global state here."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from broker.simulation.experiment import Job, Obstacle, SimulationError
from broker.simulation.kinematics import Array
from broker.simulation.results import Cell
from broker.simulation.scene import Scene
from broker.simulation.scoring import Outcome

Format = Literal["svg", "png"]

_MOST_TICKS, _MOST_LABELLED_CELLS = 20, 100


def error_over_time(job: Job, outcome: Outcome, format: Format = "svg") -> bytes:
    """Each run's true distance from its goal. Failed runs are dashed."""
    figure = _figure(job, "distance from the goal", (8, 4.5))
    axes = figure.subplots()
    for run, error_m in zip(outcome.runs, outcome.error_m.T, strict=True):
        label = f"run {run.run_index}: {run.failure or 'success'}"
        axes.plot(outcome.time_s, error_m * 1000, "-" if run.success else "--", label=label)
    tolerances = {run.swept.get("tolerance_m", job.experiment.tolerance_m) for run in outcome.runs}
    axes.hlines([1000 * m for m in tolerances], 0, outcome.time_s[-1], "gray", ":", label="tolerance")
    axes.set_yscale("symlog", linthresh=1)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="time (s)", ylabel="error (mm)", ylim=(0, None))
    figure.legend(loc="outside right center")
    return _rendered(figure, format)


def arm_path(job: Job, scene: Scene, outcome: Outcome, format: Format = "svg") -> bytes:
    """From above and from the side: the first run's arm at its start and end, and every run's path."""
    figure = _figure(job, "the arm and its path", (11, 4.8))
    poses = outcome.qpos[:, :, 0]
    poses = poses[~np.isnan(poses[:, 0])]
    arms = [scene.skeleton(poses[end]) for end in (0, -1)] if len(poses) else []
    goals = np.array([run.goal for run in outcome.runs])
    for axes, up, view in zip(figure.subplots(1, 2), (1, 2), ("from above", "from the side"), strict=True):
        for box in job.experiment.obstacles:
            axes.fill(*_outline(box, up), color="tan", alpha=0.6)
        for arm, alpha, when in zip(arms, (0.35, 1), ("start", "end"), strict=False):
            axes.plot(
                arm[:, 0],
                arm[:, up],
                "o-",
                color="gray",
                alpha=alpha,
                linewidth=4,
                label=f"arm at the {when}",
            )
        for position, run in enumerate(outcome.runs):
            tip, cube = outcome.log.tip[..., position], outcome.log.pose[..., position]
            axes.plot(tip[:, 0], tip[:, up], label=f"tip, run {run.run_index}: {run.failure or 'success'}")
            if run.object_start:
                axes.plot(cube[:, 0], cube[:, up], "s:", color="peru", markevery=[0, -1], label="object")
        axes.plot(goals[:, 0], goals[:, up], "*", color="crimson", markersize=12, label="goal")
        axes.set(title=view, xlabel="x (m)", ylabel=f"{'xyz'[up]} (m)")
        axes.set_aspect("equal", adjustable="datalim")
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside right center")
    return _rendered(figure, format)


def success_map(job: Job, cells: Sequence[Cell], format: Format = "svg") -> bytes:
    """The success rate over a sweep's first two parameters that vary, pooled over any others."""
    if not job.axes:
        raise SimulationError("invalid_experiment", "a success map needs a sweep", "plot `error` or `path`")
    varied = [name for name, values in job.axes.items() if len(values) > 1] or list(job.axes)[:1]
    shown = {name: sorted(job.axes[name]) for name in varied[:2]}
    rates = success_grid(shown, cells)
    pooled = f", over all {', '.join(varied[2:])}" if varied[2:] else ""
    figure = _figure(job, f"success rate{pooled}", (8, 5.5 if len(shown) > 1 else 2.5))
    axes = figure.subplots(subplot_kw={"yticks": []})
    figure.colorbar(axes.pcolormesh(100 * rates, vmin=0, vmax=100, cmap="viridis"), label="%")
    for axis, (name, values) in zip((axes.xaxis, axes.yaxis), shown.items(), strict=False):
        places = range(0, len(values), 1 + (len(values) - 1) // _MOST_TICKS)
        axis.set_ticks([place + 0.5 for place in places], [f"{values[place]:g}" for place in places])
        axis.set_label_text(name)
    if rates.size <= _MOST_LABELLED_CELLS:
        for row, column in np.argwhere(~np.isnan(rates)):
            rate = rates[row, column]
            colour = "black" if rate > 0.6 else "white"
            # Only a cell with no failure may read 100%, and only one with no success 0%.
            label = "<1%" if 0 < rate < 0.01 else ">99%" if 0.99 < rate < 1 else f"{rate:.0%}"
            axes.text(column + 0.5, row + 0.5, label, ha="center", va="center", color=colour)
    return _rendered(figure, format)


def success_grid(shown: Mapping[str, list[float]], cells: Sequence[Cell]) -> Array:
    """Rates with the first parameter across and any second one up; NaN where no run finished."""
    sizes = [len(values) for values in shown.values()]
    counts = np.zeros((*sizes, 2))
    for cell in cells:
        place = tuple(values.index(cell.swept[name]) for name, values in shown.items())
        counts[place] += cell.successes, cell.runs
    return np.atleast_2d((counts[..., 0] / np.where(counts[..., 1], counts[..., 1], np.nan)).T)


def _outline(box: Obstacle, up: int) -> tuple[Array, Array]:
    signs = np.array([[-1, 1, 1, -1], [-1, -1, 1, 1]])
    corners = (signs[0] * box.size.x + 1j * signs[1] * box.size.y) / 2 * np.exp(1j * box.yaw_rad)
    if up == 1:
        return box.center.x + corners.real, box.center.y + corners.imag
    return box.center.x + signs[0] * corners.real.max(), box.center.z + signs[1] * box.size.z / 2


def _figure(job: Job, subject: str, inches: tuple[float, float]) -> Any:
    from matplotlib.figure import Figure

    # The name is an agent's: it is never read as mathematics, and control characters would break the SVG.
    name = "".join(c if c.isprintable() else " " for c in job.experiment.name or job.experiment.task)
    figure = Figure(inches, layout="constrained")
    figure.suptitle(f"{name[:80]}: {subject}", parse_math=False)
    return figure


def _rendered(figure: Any, format: Format) -> bytes:
    image = io.BytesIO()
    with warnings.catch_warnings():
        # It would spell an agent's text out in the host's log, a warning for each character.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(image, format=format, dpi=120)
    return image.getvalue()

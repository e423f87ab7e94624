"""Tables and plots from the saved curves."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.papers.training import get_best_score

AXES = {"iteration": "iterations", "sweeps": "sweeps", "time": "seconds"}
SCORES = {"train_loss": "training loss", "test_loss": "test loss", "accuracy": "test accuracy"}


def write_report(directory: Path) -> None:
    """Print the mean over seeds of each run's best score, and draw one figure for each model."""
    models = defaultdict(lambda: defaultdict(list))
    for path in sorted(directory.glob("*.json")):
        run = json.loads(path.read_text())
        models[run["model"]][run["label"]].append(run)
    print(f"\n{directory.name}\n| Model | Run | Published | Measured | Sweeps | Seconds | Seeds |")
    print("|---" * 7 + "|")
    for model, runs_by_label in models.items():
        for label, seeds in runs_by_label.items():
            curves = [run["curve"] for run in seeds]
            sweeps, seconds = (fmean(c[-1][key] for c in curves) for key in ("sweeps", "time"))
            print(
                f"| {model} | {label} | {seeds[0]['published'] or ''} "
                f"| {fmean(map(get_best_score, curves)):.4g} | {sweeps:,.0f} | {seconds:,.0f} "
                f"| {len(seeds)} |"
            )
        plot_curves(runs_by_label, f"{model}: {directory.name}").savefig(
            directory / f"{model}.png", dpi=80
        )


def plot_curves(runs_by_label: dict[str, list[dict]], title: str) -> Figure:
    first_point = next(iter(runs_by_label.values()))[0]["curve"][0]
    scores = [score for score in SCORES if score in first_point]
    figure = Figure(figsize=(12, 3 * len(scores)), layout="constrained")
    figure.suptitle(title)
    grid = figure.subplots(len(scores), len(AXES), sharey="row", sharex="col")
    for row, score in zip(grid, scores, strict=True):
        row[0].set(ylabel=SCORES[score], yscale="linear" if score == "accuracy" else "log")
        for panel, axis in zip(row, AXES, strict=True):
            for colour, (label, seeds) in enumerate(runs_by_label.items()):
                for run in seeds:
                    points = [(p[axis], p[score]) for p in run["curve"] if p[score] is not None]
                    name = label if run is seeds[0] else None
                    panel.plot(*zip(*points, strict=True), color=f"C{colour}", label=name)
            panel.grid(alpha=0.3)
    for panel, name in zip(grid[-1], AXES.values(), strict=True):
        panel.set_xlabel(name)
    grid[0][-1].legend()
    return figure

"""Runs the papers' experiments. Progress is saved, so rerunning the command resumes.

python -m benchmarks.papers thesis --models lenet --curvature-samples 100 --stop-at-published
"""

import argparse
import math
from dataclasses import replace
from pathlib import Path

from benchmarks.papers.experiments import ABLATIONS, list_runs
from benchmarks.papers.report import write_report
from benchmarks.papers.training import train_run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="+", choices=["thesis", "slides", *ABLATIONS])
    parser.add_argument("--data", type=Path, help="a directory with mnist.npz and cifar10.npz")
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--models", nargs="+", help="default: all")
    parser.add_argument("--runs", nargs="+", help="labels such as dogleg or adam; default: all")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--curvature-samples", type=int, help="for the thesis's methods")
    parser.add_argument("--max-sweeps", type=int, default=10**6, help="for each run")
    parser.add_argument("--max-time", type=float, default=math.inf, help="seconds for each run")
    parser.add_argument("--stop-at-published", action="store_true")
    parser.add_argument("--report-only", action="store_true")
    options = parser.parse_args()

    for experiment in options.experiments:
        for run in [] if options.report_only else list_runs(experiment):
            if options.models and run.model not in options.models:
                continue
            if options.runs and run.label not in options.runs:
                continue
            if options.curvature_samples and experiment != "slides":
                subsample = {"curvature_samples": options.curvature_samples}
                run = replace(run, settings=subsample | run.settings)
            for seed in range(options.seeds):
                train_run(run, seed, options)
        write_report(options.out / experiment)


if __name__ == "__main__":
    main()

"""Interleaved timing of several implementations."""

import argparse
import random
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median


def create_timing_parser(description: str | None, seconds: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="a directory with mnist.npz")
    parser.add_argument("--seconds", type=float, default=seconds, help="for each row")
    return parser


def time_interleaved(
    functions: Mapping[str, Callable[[], object]], seconds: float
) -> dict[str, float]:
    """Return each function's median milliseconds per call.

    Each round calls them in random order, so changes in machine speed affect all equally.
    """
    for function in functions.values():
        function()
        function()
    times = {name: [] for name in functions}
    rng = random.Random(0)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(next(iter(times.values()))) < 5:
        for name in rng.sample(list(functions), len(functions)):
            start = time.perf_counter()
            functions[name]()
            times[name].append(time.perf_counter() - start)
    return {name: 1000 * median(values) for name, values in times.items()}

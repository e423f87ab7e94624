"""Progress output, data frames, TensorBoard logs and plots."""

import io
import logging
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.core.reference_problems import ROSENBROCK, create_numpy_problem
from trsolver import Spectrum, TensorBoard, TRSolver, compare
from trsolver.reporting.progress import open_progress_display


def solve_rosenbrock(method="auto", **options):
    return TRSolver(create_numpy_problem(ROSENBROCK), method).run(gtol=1e-8, **options)


def add_optional_fields(record):
    return replace(record, validation_loss=0.25, metrics={"accuracy": 0.875}, terms={"pde": 2.0})


@pytest.fixture
def pyplot():
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    yield pyplot
    pyplot.close("all")


def test_notebook_progress_bar_shows_latest_metrics(monkeypatch):
    stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr("tqdm.std.time", iter(range(10**6)).__next__)
    first, second = solve_rosenbrock(progress=False).history[:2]
    with open_progress_display(None, None) as show_record:
        show_record(add_optional_fields(first))
        show_record(second)
    assert stream.getvalue().count("validation 0.25, accuracy 0.875") == 2


def test_non_interactive_run_writes_only_to_logger(capsys, caplog, monkeypatch):
    monkeypatch.setattr("trsolver.reporting.progress._LOG_INTERVAL", 0.0)
    with caplog.at_level(logging.INFO, "trsolver"):
        result = solve_rosenbrock()
    assert capsys.readouterr() == ("", "")
    assert caplog.messages[0].startswith(f"Iteration 1: loss {result.history[0].loss:.4g}")
    assert caplog.messages[-1].startswith("CONVERGED")


def test_to_dataframe_contains_history():
    pytest.importorskip("pandas")
    result = solve_rosenbrock()
    result.history[2] = add_optional_fields(result.history[2])
    frame = result.to_dataframe()
    assert_array_equal(frame["loss"], [record.loss for record in result.history])
    assert frame.loc[3, ["metrics/accuracy", "terms/pde"]].tolist() == [0.875, 2.0]
    assert frame["validation_loss"].count() == 1
    assert solve_rosenbrock(max_iter=0).to_dataframe()["loss"].empty


@pytest.mark.filterwarnings("ignore")
def test_tensorboard_callback_writes_readable_events(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    callback = TensorBoard(tmp_path / "logs")
    history = solve_rosenbrock(callback=callback).history
    callback(add_optional_fields(history[-1]))
    accumulator = events.EventAccumulator(str(tmp_path / "logs")).Reload()
    losses = accumulator.Scalars("loss")[:-1]
    assert [event.step for event in losses] == [record.iteration for record in history]
    assert_allclose([e.value for e in losses], [r.loss for r in history], rtol=1e-6, atol=1e-37)
    assert accumulator.Scalars("metrics/accuracy")[0].value == 0.875


def test_compare_plots_each_run_against_chosen_axis(pyplot):
    results = {r"$\bad$": solve_rosenbrock(), "_dogleg": solve_rosenbrock("dogleg")}
    figure = compare(results, by="sweeps")
    figure.savefig(io.BytesIO())
    for line, result in zip(figure.axes[2].lines, results.values(), strict=True):
        assert_array_equal(line.get_xydata(), [(r.sweeps, r.radius) for r in result.history])
    assert [text.get_text() for text in figure.legends[0].get_texts()] == list(results)
    solve_rosenbrock(max_iter=0).plot().savefig(io.BytesIO())
    with pytest.raises(ValueError, match="'time'"):
        solve_rosenbrock().plot("seconds")


def test_spectrum_plot_peaks_at_eigenvalues(pyplot):
    values = np.array([-1.0, 5.0])
    problem = create_numpy_problem(
        (lambda x: 0.0, [1, 1], lambda x: values * x, lambda x, v: values * v)
    )
    outline = Spectrum(problem).plot().axes[0].collections[0].get_paths()[0].vertices
    peaks = outline[outline[:, 1] > 0.9 * outline[:, 1].max(), 0]
    assert_array_equal(np.unique(peaks.round(1)), values)

"""Reports a run's progress to the log, and as a progress bar in a terminal or a notebook."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from trsolver.reporting.result import Iteration

logger = logging.getLogger("trsolver")

_LOG_INTERVAL = 10.0  # seconds


@contextmanager
def open_progress_display(
    total: int | None, has_bar: bool | None
) -> Iterator[Callable[[Iteration], None]]:
    """Yield a function that displays one `Iteration`.

    :param total: the number of iterations, if it is known.
    :param has_bar: whether to draw a bar. None draws one if stderr is a terminal or a notebook.
    """
    validation_values: dict[str, float] = {}
    bar, last_log_time = None, 0.0

    def show_record(record: Iteration) -> None:
        nonlocal last_log_time
        logger.debug("%s", record)
        if record.validation_loss is not None:
            validation_values.update(validation=record.validation_loss, **record.metrics or {})
        if record.time >= last_log_time + _LOG_INTERVAL:
            logger.info(
                "Iteration %d: %s", record.iteration, _format_record(record, validation_values)
            )
            last_log_time = record.time
        if bar is not None:
            bar.set_postfix_str(_format_record(record, validation_values), refresh=False)
            bar.update()

    with ExitStack() as stack:
        if _is_interactive() if has_bar is None else has_bar:
            from tqdm import tqdm

            bar = stack.enter_context(tqdm(total=total, leave=False, dynamic_ncols=True))
        yield show_record


def _is_interactive() -> bool:
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return is_notebook or (sys.stderr is not None and sys.stderr.isatty())


def _format_record(record: Iteration, validation_values: dict[str, float]) -> str:
    values = (f"{name} {value:.4g}" for name, value in validation_values.items())
    epoch = [f"epoch {record.epochs:.1f}"] if record.epochs else []
    return ", ".join([f"loss {record.loss:.4g}", *values, *epoch, f"radius {record.radius:.2g}"])

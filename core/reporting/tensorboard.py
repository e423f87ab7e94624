"""A callback that writes the history for TensorBoard."""

import math
import os
import time
import weakref

from trsolver.errors import require_package
from trsolver.reporting.result import Iteration


class TensorBoard:
    """Logs each finite field of an `Iteration` as a scalar.

    Pass it as ``callback=``, or call it from your own callback. Each record is flushed to the
    event file before the call returns.

    :param folder: the log directory. It is created if it does not exist.
    """

    reads_model = False  # so mini-batch steps need not wait for the device after each record

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        require_package("tensorboard", "TensorBoard")
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(os.fspath(folder))
        weakref.finalize(self, self._writer.close)  # it owns a thread and an open file

    def __call__(self, record: Iteration) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        scalars = [
            {"tag": name, "simple_value": value}
            for name, value in record.as_row().items()
            if name != "iteration" and value is not None and math.isfinite(value)
        ]
        self._writer.add_event(
            Event(wall_time=time.time(), step=record.iteration, summary={"value": scalars})
        )
        self._writer.flush()

"""Defers Ctrl-C to a point where the model holds its own weights."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class InterruptGuard:
    """Delays the first SIGINT until `raise_if_pending`. A second one is raised immediately.

    An adapter swaps trial weights into the model many times a second, and a `KeyboardInterrupt`
    during a swap would leave them there.
    """

    def __init__(self) -> None:
        self._is_pending = False

    def raise_if_pending(self) -> None:
        """Raise `KeyboardInterrupt` if a SIGINT has been deferred."""
        if self._is_pending:
            self._is_pending = False
            raise KeyboardInterrupt

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Defer SIGINT in this context, unless the program has installed its own handler."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        self._is_pending = False
        signal.signal(signal.SIGINT, self._handle_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        self.raise_if_pending()

    def _handle_signal(self, *_: object) -> None:
        self.raise_if_pending()
        self._is_pending = True

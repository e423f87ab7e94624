"""Limits OpenBLAS's threads, which busy-wait when idle and so slow a framework's own threads."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_MAX_UNTHREADED_ENTRIES = 2**13  # OpenBLAS starts no threads for a matrix this small
_MIN_THREADED_FLOPS = 2e9


class BlasThreadLimiter:
    """Gives OpenBLAS one thread, except for long operations, which get the user's thread count.

    :param entry_count: the number of entries in the matrix that will be operated on.
    """

    def __init__(self, entry_count: int) -> None:
        self._pools = _get_openblas_pools() if entry_count > _MAX_UNTHREADED_ENTRIES else None
        counts = [pool.num_threads for pool in self._pools.lib_controllers] if self._pools else []
        self._max_threads = min(counts, default=1)

    def limit_to_one_thread(self) -> AbstractContextManager[Any]:
        """Return a context in which OpenBLAS is single-threaded."""
        return self._limit_threads(1)

    def limit_for_flops(self, flops: float) -> AbstractContextManager[Any]:
        """Return a context with the thread count for an operation of `flops`."""
        return self._limit_threads(self._max_threads if flops > _MIN_THREADED_FLOPS else 1)

    def _limit_threads(self, thread_count: int) -> AbstractContextManager[Any]:
        return self._pools.limit(limits=thread_count) if self._pools else nullcontext()


@cache
def _get_openblas_pools() -> Any:
    import scipy.linalg  # noqa: F401  the controller finds only libraries that are loaded

    return ThreadpoolController().select(internal_api="openblas")

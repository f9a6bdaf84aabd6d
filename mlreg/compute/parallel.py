"""The thread pool, the BLAS thread limit and progress bars."""

import contextvars
import functools
import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from itertools import product

import numpy as np
lazy from threadpoolctl import LibController, ThreadpoolController
lazy from tqdm import TqdmWarning
lazy from tqdm.auto import tqdm

from mlreg._typing import Floats, Ints
from mlreg.errors import MLRegError

#: A progress bar appears only after this delay.
PROGRESS_DELAY_SECONDS = 1.5
#: The number of values in a tile. A smaller pass runs on the calling thread.
TILE_VALUES = 250_000
_MIN_TILE_ROWS = 2048

_configured_thread_count: int | None = None
_is_single_threaded = contextvars.ContextVar("is_single_threaded", default=False)

_blas_lock = threading.Lock()
#: A token for each active `limit_blas_threads` context, on any thread.
_active_tokens: set[object] = set()
#: The thread count to restore for each library that is limited process-wide.
_original_thread_counts: dict[LibController, int] = {}


def set_threads(n: int | None) -> None:
    """Set the number of threads that mlreg uses. Results do not depend on it.

    Parameters
    ----------
    n : int or None
        The number of threads, or None for the default of `get_threads`.
    """
    global _configured_thread_count
    if n is not None and (not isinstance(n, int) or n < 1):
        raise MLRegError(f"set_threads requires an integer n >= 1 or None, not {n!r}.")
    _configured_thread_count = n


def get_threads() -> int:
    """Return the number of threads that mlreg uses.

    The default is the number of CPUs available to the process, limited by
    ``OMP_NUM_THREADS``, which joblib and Dask set in their worker processes.
    """
    if _configured_thread_count is not None:
        return _configured_thread_count
    cpu_count = os.process_cpu_count() or 1
    omp_limit = os.environ.get("OMP_NUM_THREADS", "")
    thread_limit = int(omp_limit) if omp_limit.isdecimal() else cpu_count
    return max(1, min(cpu_count, thread_limit))


def map_parallel[Item, Output](
    function: Callable[[Item], Output], items: Sequence[Item]
) -> Iterator[Output]:
    """Yield ``function(item)`` in order, with about two pending tasks per thread.

    A single item runs on the calling thread, as does a nested call.
    """
    is_serial = len(items) < 2 or _is_single_threaded.get()
    if is_serial or (thread_count := get_threads()) == 1:
        return map(function, items)
    return _map_items_on_pool(function, items, thread_count)


def _map_items_on_pool[Item, Output](
    function: Callable[[Item], Output], items: Sequence[Item], thread_count: int
) -> Iterator[Output]:
    pool = _get_pool(os.getpid(), thread_count)
    futures: deque[Future[Output]] = deque()
    # Each task sets the BLAS limit itself: it may be thread-local, and a suspended
    # generator would hold it for as long as a traceback references the generator.
    run_task = run_single_threaded()(function)
    try:
        for item in items:
            # The context passes NumPy's error state to the thread.
            futures.append(pool.submit(contextvars.copy_context().run, run_task, item))
            if len(futures) > 2 * thread_count:
                yield futures[0].result()
                futures.popleft()
        while futures:
            yield futures[0].result()
            futures.popleft()
    except Exception, KeyboardInterrupt:
        wait([future for future in futures if not future.cancel()])
        raise
    finally:
        # Do not wait on GeneratorExit: garbage collection may run while a lock is held.
        for future in futures:
            future.cancel()


@functools.lru_cache(maxsize=1)
def _get_pool(process_id: int, thread_count: int) -> ThreadPoolExecutor:
    """Return the pool, cached by `process_id` since a fork inherits no threads."""
    return ThreadPoolExecutor(thread_count, thread_name_prefix="mlreg")


@contextmanager
def run_single_threaded() -> Iterator[None]:
    """Restrict `map_parallel` and BLAS to the calling thread, as in a Dask task."""
    token = _is_single_threaded.set(True)
    try:
        with limit_blas_threads():
            yield
    finally:
        _is_single_threaded.reset(token)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit the calling thread's BLAS to one thread.

    A thread-local limit (MKL, OpenBLAS on OpenMP) is restored on exit. A process-wide
    one (OpenBLAS on pthreads) is restored when the last context on any thread exits.
    """
    token = object()
    with ExitStack() as exit_stack:
        exit_stack.callback(_release_token, token)
        with _blas_lock:
            _active_tokens.add(token)
            for library in _find_blas_libraries():
                # A query would release the GIL while other tasks wait for the lock.
                if library in _original_thread_counts:
                    continue
                if (thread_count := library.num_threads or 1) == 1:
                    continue
                if _is_process_wide(library):
                    _original_thread_counts[library] = thread_count
                    _set_blas_threads(library, 1)
                    continue
                previous_count = _set_blas_threads(library, 1)
                # MKL returns its thread-local value, where 0 defers to the global one.
                thread_count = (
                    previous_count if library.internal_api == "mkl" else thread_count
                )
                exit_stack.callback(_set_blas_threads, library, thread_count)
        yield


def _release_token(token: object) -> None:
    with _blas_lock:
        _active_tokens.discard(token)
        while _original_thread_counts and not _active_tokens:
            library, thread_count = _original_thread_counts.popitem()
            if library.num_threads == 1:  # Otherwise the user has changed the limit.
                _set_blas_threads(library, thread_count)


def _set_blas_threads(library: LibController, thread_count: int) -> int:
    # For OpenBLAS, threadpoolctl's public setter makes the calling thread the owner of
    # the limit and ignores all other threads, the user's included.
    setter = getattr(library, "_real_set_num_threads", library.set_num_threads)
    return setter(thread_count)


@functools.cache
def _is_process_wide(library: LibController) -> bool:
    """Return whether a limit set on another thread applies to this one.

    That depends on the library's version, threading layer and platform. The library
    must currently use more than one thread.
    """
    thread_count = library.num_threads
    thread = threading.Thread(target=_set_blas_threads, args=(library, 1))
    thread.start()
    thread.join()
    if is_process_wide := library.num_threads == 1:
        _set_blas_threads(library, thread_count)
    return is_process_wide


@functools.cache
def _find_blas_libraries() -> list[LibController]:
    """Find the BLAS libraries once, since each search takes a millisecond."""
    import scipy.linalg  # noqa: F401 (the import loads a second BLAS library)

    return ThreadpoolController().select(user_api="blas").lib_controllers


def track_progress[Item](
    iterable: Iterable[Item], description: str, total: int | None = None
) -> Iterator[Item]:
    """Yield the items, and show a progress bar after `PROGRESS_DELAY_SECONDS`.

    A shorter loop never imports tqdm, and leaves no empty widget in a notebook.
    """
    if total is None and isinstance(iterable, Sized):
        total = len(iterable)
    items, start_time = iter(iterable), time.monotonic()
    for item_count, item in enumerate(items, 1):
        yield item
        elapsed_seconds = time.monotonic() - start_time
        if item_count != total and elapsed_seconds > PROGRESS_DELAY_SECONDS:
            bar_class = _import_progress_bar()
            yield from bar_class(
                items, description, total, leave=False, initial=item_count
            )
            return


def _import_progress_bar() -> type[tqdm]:
    """Resolve the lazy import, without its warning that ipywidgets is missing."""
    with warnings.catch_warnings(action="ignore", category=TqdmWarning):
        return tqdm


class DeferredColumn:
    """The rows `positions` of a user's column, copied only when a design is filled."""

    dtype, ndim = np.dtype(float), 1

    def __init__(self, values: np.ndarray, positions: Ints | None) -> None:
        self.values, self.positions = values, positions

    def __getitem__(self, rows: slice) -> Floats:
        indexer = rows if self.positions is None else self.positions[rows]
        return self.values[indexer].astype(float, copy=False)


def process_tiles[Item](
    task: Callable[[Item, slice], None],
    items: Sequence[Item],
    row_count: int,
    columns: Iterable[object],
) -> None:
    """Call ``task(item, rows)`` for all items and rows, in parallel cache-sized tiles.

    The memory layout of `columns`, which `task` reads, determines a tile's shape.
    """
    if row_count * len(items) <= TILE_VALUES:
        for item in items:
            task(item, slice(None))
        return
    if any(map(_is_strided, columns)):
        # Columns of a row-major table share cache lines, so a tile includes them all.
        tile_height = max(TILE_VALUES // len(items), _MIN_TILE_ROWS)
        tile_width = len(items)
    else:
        tile_height, tile_width = TILE_VALUES, max(TILE_VALUES // row_count, 1)

    def process_tile(origin: tuple[int, int]) -> None:
        item_start, row_start = origin
        for item in items[item_start : item_start + tile_width]:
            task(item, slice(row_start, row_start + tile_height))

    row_starts = range(0, row_count, tile_height)
    origins = product(range(0, len(items), tile_width), row_starts)
    with limit_blas_threads():  # Set the limit once instead of in each task.
        list(map_parallel(process_tile, list(origins)))


def _is_strided(column: object) -> bool:
    values = column.values if isinstance(column, DeferredColumn) else column
    return isinstance(values, np.ndarray) and not values.flags.forc

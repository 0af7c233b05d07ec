"""The interface of a back end: it computes outputs for rows, in batches that fit in memory."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from hexp.models.encodings.base import Row
from hexp.progress import ProgressCallback, ignore_progress

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

type PendingOutputs = Callable[[], np.ndarray]
"""Waits until the outputs of a request are computed, and returns them."""

_OUT_OF_MEMORY_MESSAGES = (
    "outofmemory",  # The name of torch's exception type.
    "out of memory",  # CUDA and MPS.
    "allocate memory",  # The CPU allocator on Linux and macOS.
    "not enough memory",  # The CPU allocator on Windows.
    "invalid buffer size",  # MPS.
    "_alloc_failed",  # cuBLAS and cuDNN.
    "_allocation_failed",  # cuDNN 9.
)


class CallBudgetExhausted(BaseException):
    """A request would exceed the `CallLimit`. It ends the whole run, so ``except Exception`` must not catch it."""


@dataclass
class CallLimit:
    """The number of rows that `backend` may still send to its model."""

    backend: Backend[Any]
    remaining_calls: int


_call_limit: ContextVar[CallLimit | None] = ContextVar("call_limit", default=None)
_context_caches: ContextVar[Mapping[Backend[Any], dict[Hashable, Any]]] = ContextVar(
    "context_caches", default=MappingProxyType({})
)
"""For each back end that is inside `assume_unchanged`, the results of `compute_once`."""


class Backend[RowT: Row](ABC):
    """Runs rows through a model. It holds no state of any one run.

    Attributes:
        batch_size: The maximum number of rows in a batch.
        masks: The mask modes whose rows it can run.
        path: The name of the forward implementation in use, for ``repr(model)``.
    """

    batch_size = 1024
    masks: tuple[str, ...] = ("pad", "del")
    path = ""

    @property
    def precision(self) -> str:
        """The floating-point type in which the model computes."""
        return "float32"

    @property
    def is_asynchronous(self) -> bool:
        """Whether the model computes on an accelerator, and leaves the host free after `submit`."""
        return False

    @abstractmethod
    def run_batch(self, rows: Sequence[RowT]) -> np.ndarray | Tensor:
        """Return the outputs for the batch `rows`, of shape (rows, width), as `collect_outputs` takes them."""

    def collect_outputs(self, batch_outputs: list[Any]) -> np.ndarray:
        """Join `batch_outputs`, the results of `run_batch`, into one float64 array."""
        return np.concatenate(batch_outputs)

    def inspect_model(self) -> None:  # noqa: B027
        """Update whatever is derived from the model, which its owner may have changed. Call it through `refresh`."""

    def refresh(self) -> None:
        """Call `inspect_model`, except inside `assume_unchanged`. Every public function starts with this."""
        if self not in _context_caches.get():
            self.inspect_model()

    @contextmanager
    def assume_unchanged(self) -> Iterator[None]:
        """Refresh once, and skip every further `refresh` inside the context."""
        self.refresh()
        token = _context_caches.set({self: {}, **_context_caches.get()})
        try:
            yield
        finally:
            _context_caches.reset(token)

    def compute_once[T](self, function: Callable[[], T]) -> T:
        """Return the result of `function`, a bound method that reads the model. `assume_unchanged` caches it."""
        cache = _context_caches.get().get(self, {})
        if function not in cache:
            cache[function] = function()
        return cache[function]

    @contextmanager
    def limit_calls(self, total_calls: int) -> Iterator[CallLimit]:
        """Limit the rows that are sent to the model inside the context, failed and repeated requests included.

        Args:
            total_calls: The maximum number of rows.

        Yields:
            The limit, whose `remaining_calls` counts down.
        """
        limit = CallLimit(self, total_calls)
        token = _call_limit.set(limit)
        try:
            yield limit
        finally:
            _call_limit.reset(token)

    def charge_calls(self, row_count: int) -> None:
        """Count a request against the active limit, before it is sent.

        `run` charges the first attempt for each row. A subclass charges any further request, such as a retry.

        Raises:
            CallBudgetExhausted: Fewer than `row_count` calls remain.
        """
        if limit := self._check_call_limit(row_count):
            limit.remaining_calls -= row_count

    def _check_call_limit(self, row_count: int) -> CallLimit | None:
        """Return this back end's active limit, if there is one and it allows `row_count` more rows."""
        limit = _call_limit.get()
        if limit is None or limit.backend is not self:
            return None
        if row_count > limit.remaining_calls:
            raise CallBudgetExhausted
        return limit

    def iter_batches(self, rows: Sequence[RowT]) -> Iterator[list[int]]:
        """Yield the indices into `rows` of each batch."""
        for start in range(0, len(rows), self.batch_size):
            yield list(range(start, min(start + self.batch_size, len(rows))))

    def run(self, rows: Sequence[RowT], advance: ProgressCallback = ignore_progress) -> np.ndarray:
        """Compute the outputs for `rows`. If memory runs out, the batch size is halved for the rest of this call.

        Args:
            rows: At least one row.
            advance: Receives the size of each finished batch.

        Returns:
            A float64 array of shape (rows, width), in the order of `rows`.

        Raises:
            CallBudgetExhausted: The active limit does not cover `rows`.
        """
        return self._start_batches(rows, advance)()

    def submit(self, rows: Sequence[RowT]) -> PendingOutputs:
        """Start to `run` the model on `rows`. Unless `is_asynchronous`, the returned function does all the work."""
        return partial(self.run, rows)

    def _start_batches(self, rows: Sequence[RowT], advance: ProgressCallback) -> PendingOutputs:
        self._check_call_limit(len(rows))
        max_rows = self.batch_size
        order: list[int] = []
        batch_outputs = []
        for pending in self.iter_batches(rows):
            order += pending
            self.charge_calls(len(pending))
            while pending:
                batch = [rows[index] for index in pending[:max_rows]]
                try:
                    batch_outputs.append(self.run_batch(batch))
                except (MemoryError, RuntimeError) as error:
                    if len(batch) == 1 or not is_out_of_memory(error):
                        raise
                    max_rows = len(batch) // 2
                    logger.info("A batch of %d rows ran out of memory. Retrying with %d.", len(batch), max_rows)
                else:
                    pending = pending[len(batch) :]
                    advance(len(batch))
        return lambda: self.collect_outputs(batch_outputs)[np.argsort(order)]


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation. Most devices report one as a plain `RuntimeError`."""
    description = f"{type(error).__name__}: {error}".lower()
    return isinstance(error, MemoryError) or any(message in description for message in _OUT_OF_MEMORY_MESSAGES)

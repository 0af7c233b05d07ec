"""The executor for Dask distributed. Workers need hexp installed, but no shared disk."""

import gc
import logging
import queue
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

from hexp.errors import InputError, import_optional_dependency
from hexp.models.classifier import Classifier
from hexp.progress import hide_progress
from hexp.runs.job import Job, Task, TaskResult

if TYPE_CHECKING:
    import distributed
else:
    distributed = import_optional_dependency("distributed", "dask")
cloudpickle = import_optional_dependency("cloudpickle", "dask")

logger = logging.getLogger(__name__)

NO_WORKERS_TIMEOUT_SECONDS = 60.0
"""How long to wait after the last worker is lost, unless ``distributed.scheduler.no-workers-timeout`` is set."""
_POLL_INTERVAL_SECONDS = 1.0
_RESULT_TIMEOUT_SECONDS = 30.0
_CHUNKS_PER_THREAD = 2
"""One chunk runs while the next is already on the worker."""
_RESUME_ADVICE = "With `out`, the finished rows are saved and the same call continues."

_model_lock = threading.Lock()
"""Serializes the threads of a worker process, because a user's function may have state."""


class _ModelWorkerPlugin(distributed.WorkerPlugin):
    """Delivers the pickled model and job once to every worker, including those that join or restart later."""

    def __init__(self, payload: bytes, device: str | None) -> None:
        self._payload = payload
        self._device = device
        self._loaded: tuple[Classifier, Job] | None = None

    def load_payload(self) -> tuple[Classifier, Job]:
        """Unpickle on first use. In `setup`, that would block the worker's event loop and hide any error."""
        if self._loaded is None:
            model, job = cloudpickle.loads(self._payload)
            if hasattr(model, "module"):
                from hexp.models.devices import select_device

                model.module.to(select_device(self._device))
            self._loaded = (model, job)
            self._payload = b""
        return self._loaded

    def teardown(self, worker: distributed.Worker) -> None:
        """Return the model's GPU memory to the other processes that share the device."""
        self._loaded = None
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized() and _model_lock.acquire(blocking=False):
            try:
                gc.collect()
                torch.cuda.empty_cache()
            finally:
                _model_lock.release()


def _process_chunk(plugin_name: str, chunk: list[Task]) -> list[TaskResult]:
    """Run on a worker."""
    worker = distributed.get_worker()
    plugin = worker.plugins[plugin_name]
    with _model_lock, hide_progress():
        try:
            model, job = plugin.load_payload()
        except Exception as error:
            raise InputError(
                f"The worker {worker.address} could not load the model: {type(error).__name__}: {error}"
            ) from None
        return list(job.process(model, [chunk]))


class _WorkerMonitor:
    """Counts a cluster's threads, and raises `InputError` when all of its workers are lost."""

    def __init__(self, client: distributed.Client) -> None:
        from dask import config
        from dask.utils import parse_timedelta

        configured_timeout = config.get("distributed.scheduler.no-workers-timeout", None)
        self._timeout = parse_timedelta(configured_timeout) or NO_WORKERS_TIMEOUT_SECONDS
        self._client = client
        self._thread_count = 0
        self._last_poll_time: float | None = None
        self._last_worker_time: float | None = None

    def get_thread_count(self) -> int:
        """Return the number of worker threads. The scheduler is asked at most once in each poll interval."""
        now = time.monotonic()
        if self._last_poll_time is not None and now - self._last_poll_time < _POLL_INTERVAL_SECONDS:
            return self._thread_count
        had_workers = self._thread_count > 0
        self._thread_count = sum(self._client.nthreads().values())
        if self._thread_count or had_workers:
            self._last_worker_time = now
        elif self._last_poll_time is None:
            # There is no timeout before the first worker, which may wait for hours in a batch system's queue.
            logger.warning("The Dask cluster has no workers yet. Waiting for one.")
        elif self._last_worker_time is not None and now - self._last_worker_time > self._timeout:
            raise InputError(
                f"Every Dask worker has died or left, and none has joined in {self._timeout:g} s. {_RESUME_ADVICE}"
            )
        self._last_poll_time = now
        return self._thread_count


class DaskExecutor:
    """An `Executor` that yields results as workers finish them. Dask reruns the chunks of a worker that dies.

    Args:
        client: The Dask client.
        worker_device: The device on which workers put a torch model. By default each takes its GPU, if it has one.

    Raises:
        InputError: `client` has another type.
    """

    def __init__(self, client: distributed.Client, worker_device: str | None) -> None:
        if not isinstance(client, distributed.Client):
            raise InputError(f"`client` must be a dask.distributed.Client, got a {type(client).__name__}.")
        self._client = client
        self._worker_device = worker_device

    def __call__(self, model: Classifier, job: Job, chunks: Iterator[list[Task]]) -> Generator[TaskResult]:
        try:
            plugin = _ModelWorkerPlugin(cloudpickle.dumps((model, job)), self._worker_device)
        except Exception as error:
            raise InputError(f"The model cannot be sent to the workers, because it does not pickle: {error}") from error
        plugin_name = f"hexp-{uuid.uuid4().hex}"
        in_flight: dict[distributed.Future, list[Task]] = {}
        try:
            self._client.register_plugin(plugin, name=plugin_name)
            del plugin
            yield from self._submit_chunks(plugin_name, chunks, in_flight)
        except Exception as error:
            is_disconnected = isinstance(error, distributed.CancelledError | OSError)
            if not is_disconnected and self._client.status == "running":
                raise
            raise InputError(
                f"The Dask scheduler has closed or cancelled the work ({type(error).__name__}). {_RESUME_ADVICE}"
            ) from error
        finally:
            if self._client.status == "running":
                with suppress(Exception):  # The cluster may be closing, and the first error is the one to report.
                    self._client.cancel(list(in_flight))
                    self._client.unregister_worker_plugin(plugin_name)

    def _submit_chunks(
        self, plugin_name: str, chunks: Iterator[list[Task]], in_flight: dict[distributed.Future, list[Task]]
    ) -> Iterator[TaskResult]:
        monitor = _WorkerMonitor(self._client)
        finished_futures: queue.SimpleQueue[distributed.Future] = queue.SimpleQueue()
        # Dask blames every chunk that a dying worker held. So each of their texts is run again, alone on the cluster.
        suspect_tasks: deque[Task] = deque()
        is_isolating = False
        while True:
            slot_count = _CHUNKS_PER_THREAD * max(1, monitor.get_thread_count())
            new_chunks: Iterable[list[Task]] = ()
            if not in_flight:
                is_isolating = bool(suspect_tasks)
                new_chunks = [[suspect_tasks.popleft()]] if is_isolating else islice(chunks, slot_count)
            elif not is_isolating and not suspect_tasks:
                new_chunks = islice(chunks, max(0, slot_count - len(in_flight)))
            for chunk in new_chunks:
                future = self._client.submit(_process_chunk, plugin_name, chunk, pure=False, retries=1)
                in_flight[future] = chunk
                future.add_done_callback(finished_futures.put)
            if not in_flight:
                return
            try:
                future = finished_futures.get(timeout=_POLL_INTERVAL_SECONDS)
                results = future.result(timeout=_RESULT_TIMEOUT_SECONDS)
            except queue.Empty:
                continue
            except TimeoutError:  # The result was lost with its worker, and Dask is recomputing it.
                future.add_done_callback(finished_futures.put)
                continue
            except distributed.KilledWorker:
                if is_isolating:
                    results = in_flight[future][0].build_failures("Every worker that ran this text died.", "model")
                else:
                    suspect_tasks.extend(in_flight[future])
                    results = []
            del in_flight[future]
            yield from results

"""Executors, which decide where chunks of tasks run, and the loop that stops a job whose model is failing."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

from hexp.errors import InputError, check_integer, warn_user
from hexp.metrics.evaluation import estimate_text_calls
from hexp.models.backends.base import CallBudgetExhausted
from hexp.models.classifier import Classifier
from hexp.progress import show_progress
from hexp.runs.job import Job, Task, TaskResult
from hexp.text import validate_text

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger(__name__)

_MAX_CONSECUTIVE_FAILURES = 8

type Executor = Callable[[Classifier, Job, Iterator[list[Task]]], Generator[TaskResult]]
"""Yields a result for each task and pending step of the chunks, in order of completion."""


def execute_locally(model: Classifier, job: Job, chunks: Iterator[list[Task]]) -> Generator[TaskResult]:
    """Process `chunks` in this process. This is the default `Executor`."""
    return job.process(model, chunks)


def create_executor(client: Client | None, worker_device: str | None = None) -> Executor:
    """Create the executor for a Dask client, or the local one for None.

    Args:
        client: The Dask client.
        worker_device: The device on which its workers put a torch model.

    Raises:
        InputError: `client` has another type, or `worker_device` is given without it.
    """
    if client is None:
        if worker_device is not None:
            raise InputError(f"worker_device={worker_device!r} requires a Dask `client`. Pass `device` to hexp.load.")
        return execute_locally
    from hexp.runs.dask_executor import DaskExecutor

    return DaskExecutor(client, worker_device)


class CallBudget:
    """A local `Executor` that stops before the first task whose estimated calls exceed what is left of `total_calls`.

    The plan and the count have one unit: a call is one masked text sent to the model, however many rows that takes.
    A retry counts again, and a cached answer does not count.
    """

    def __init__(self, total_calls: int) -> None:
        check_integer("total_calls", total_calls)
        self.total_calls = total_calls
        self.remaining_calls = total_calls
        self._has_finished_task = False  # In any phase of the run.

    @contextmanager
    def count_calls(self, model: Classifier, text: object) -> Iterator[None]:
        """Charge the model's requests inside the context, at the number of rows that one call takes for `text`.

        Raises:
            CallBudgetExhausted: A request would exceed the remaining calls. It is not sent.
        """
        rows_per_call = 1
        with suppress(Exception):  # The job reports an invalid text as a failed row.
            rows_per_call = len(model.encoding.build_rows(validate_text(text)))
        with model.backend.limit_calls(self.remaining_calls * rows_per_call) as limit:
            try:
                yield
            finally:
                self.remaining_calls = limit.remaining_calls // rows_per_call

    def __call__(self, model: Classifier, job: Job, chunks: Iterator[list[Task]]) -> Generator[TaskResult]:
        tasks = [task for chunk in chunks for task in chunk]
        estimates = [_estimate_task_calls(job, task) for task in tasks]
        # This level is the lowest that Python shows when logging is not configured.
        logger.warning(
            f"Planned: about {sum(estimates):,} model calls for {len(tasks):,} texts. "
            f"{self.remaining_calls:,} remain of total_calls={self.total_calls:,}."
        )
        finished_count = 0
        with suppress(CallBudgetExhausted):
            for task, estimate in zip(tasks, estimates):
                if estimate > self.remaining_calls:
                    break
                with self.count_calls(model, task.text):
                    results = list(job.process(model, [[task]]))
                yield from results
                finished_count += 1
                self._has_finished_task = True
        if finished_count < len(tasks):
            message = (
                f"total_calls={self.total_calls:,} leaves {len(tasks) - finished_count:,} texts unfinished, which need "
                f"about {sum(estimates[finished_count:]):,} calls. Raise it, lower `budget`, or call again with the "
                "same `out`."
            )
            if not self._has_finished_task:
                raise InputError(message)
            warn_user(message)


def _estimate_task_calls(job: Job, task: Task) -> int:
    call_count = 0
    for name in task.pending_steps:
        step = job.steps[name]
        explainer = step.explainer
        with suppress(InputError):  # An invalid text costs nothing.
            word_count = len(explainer.split(task.text).words)
            call_count += estimate_text_calls(explainer.method, word_count, explainer.method_options, step.metrics)
    return call_count


class FailureMonitor:
    """Raises `InputError` when one step's failures have a cause that no single row explains.

    That is so if the model fails on several rows in succession, whatever its messages are, or if the step has never
    succeeded and keeps failing with one message.

    Args:
        row_count: The number of input rows.
        has_succeeded: Whether the step already has a saved result.
        failed_rows: The rows that failed in an earlier call. Another failure of these does not indicate an outage.
    """

    def __init__(self, row_count: int, has_succeeded: bool = False, failed_rows: Collection[int] = ()) -> None:
        self._max_equal_errors = min(_MAX_CONSECUTIVE_FAILURES, row_count)
        self._has_succeeded = has_succeeded
        self._failed_rows = failed_rows
        self._consecutive_failures = 0
        self._error_counts: Counter[str | None] = Counter()

    def check_result(self, result: TaskResult) -> None:
        """Count `result`, and raise `InputError` if the job should stop."""
        if result.explanation is not None:
            self._has_succeeded = True
            self._consecutive_failures = 0
            return
        if result.error_source != "row" and not self._has_succeeded:
            error_key = result.error if result.error_source == "method" else result.error_source
            self._error_counts[error_key] += 1
            if self._error_counts[error_key] >= self._max_equal_errors:
                raise InputError(f"{result.step} has failed on every text so far. {result.error}")
        if result.error_source == "model" and result.row not in self._failed_rows:
            self._consecutive_failures += 1
            if self._consecutive_failures >= _MAX_CONSECUTIVE_FAILURES:
                raise InputError(
                    f"{result.step} stopped after {self._consecutive_failures} consecutive failures. With `out`, the "
                    f"finished rows are saved and the same call continues. The last error was: {result.error}"
                )


def iter_results(
    model: Classifier,
    job: Job,
    tasks: Sequence[Task],
    *,
    executor: Executor,
    monitors: Mapping[str, FailureMonitor],
    description: str,
) -> Generator[TaskResult]:
    """Run `tasks` with a progress bar. Only a few chunks of results are in memory at a time.

    Args:
        model: The classifier.
        job: The steps.
        tasks: The rows, each with its pending steps.
        executor: Where they run.
        monitors: A monitor for each step. It sees a result after the caller has received it.
        description: The label of the progress bar.

    Yields:
        The results, in order of completion.

    Raises:
        InputError: A monitor has stopped the job.
    """
    if not tasks:
        return
    result_count = sum(len(task.pending_steps) for task in tasks)
    with (
        show_progress(description, result_count, "text") as advance,
        closing(executor(model, job, job.iter_chunks(tasks))) as results,
    ):
        for result in results:
            yield result
            advance(1)
            monitors[result.step].check_result(result)

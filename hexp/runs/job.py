"""The unit of work: explaining and measuring texts, in this process or on a Dask worker."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from hexp.batching import ModelRunner, iter_with_shared_batches
from hexp.errors import InputError
from hexp.explanation import Explanation
from hexp.methods.explainer import Explainer
from hexp.metrics.evaluation import evaluate_explanation
from hexp.metrics.faithfulness import Metric
from hexp.models.classifier import Classifier
from hexp.models.encodings.base import Row
from hexp.progress import ProgressCallback
from hexp.runs.gold import GoldLabel
from hexp.scoring import OutputCache, RowRunner
from hexp.text import CHARACTERS_PER_WORD, validate_text

_CHUNK_WORDS_PER_TEXT = 25
_CHUNK_CALLS_PER_TEXT = 625
"""Longer or costlier texts make a chunk smaller, which bounds memory and the work that an interruption loses."""
_GPU_CHUNK_FACTOR = 32
"""A GPU needs thousands of rows in a batch, and a method may request fewer than 20 at a time."""

type ErrorSource = Literal["row", "method", "model"]
"""An invalid input row, a method or metric that rejects the text, or a failed call of the model."""

_bfloat16_copies: WeakKeyDictionary[Classifier, Classifier] = WeakKeyDictionary()


class Step(NamedTuple):
    """One method to run on a text, and the metrics to compute for its explanation.

    Attributes:
        explainer: The method with its options.
        metrics: The metrics. They always use the model's own precision.
        protocol: One of `hexp.metrics.evaluation.PROTOCOLS`.
        search_in_bfloat16: Run the method on a bfloat16 copy of a torch model, if the hardware has that type.
    """

    explainer: Explainer
    metrics: Sequence[Metric] = ()
    protocol: str = "default"
    search_in_bfloat16: bool = False


class Task(NamedTuple):
    """One input row.

    Attributes:
        row: Its index in the input.
        text: Its text as it was given, which may be invalid.
        id, gold: Its id and gold label.
        pending_steps: The names of the steps to run.
        error: Why the row is invalid, if the caller already knows that it is.
        saved_explanations: By step name. Such a step computes only its metrics.
    """

    row: int
    text: Any
    id: str | int
    gold: GoldLabel
    pending_steps: tuple[str, ...] = ()
    error: str | None = None
    saved_explanations: Mapping[str, Explanation] = {}

    def build_failures(self, error: str, source: ErrorSource) -> list[TaskResult]:
        """Return a result with the message `error` and the origin `source` for each pending step."""
        return [TaskResult(self.row, self.id, name, error=error, error_source=source) for name in self.pending_steps]


class TaskResult(NamedTuple):
    """The result of one step on one row: an explanation, or an error.

    Attributes:
        row, id: As in `Task`.
        step: The step's name.
        explanation: The explanation, or None if the step failed.
        values: Each metric's value.
        seconds: The method's wall-clock time, which is meaningful only if the job is `timed`.
        error, error_source: The failure's message and origin.
        precision: The precision in which the method ran.
    """

    row: int
    id: str | int
    step: str
    explanation: Explanation | None = None
    values: Mapping[str, Any] = {}
    seconds: float = 0.0
    error: str | None = None
    error_source: ErrorSource | None = None
    precision: str = "float32"


@dataclass(frozen=True)
class Job:
    """The steps to run on every text.

    Attributes:
        steps: The steps by name. For one text, those of equal precision share a cache of the model's outputs.
        timed: Run one text at a time with no cache, so that `TaskResult.seconds` is one method's own cost.
        max_chunk_size: The maximum number of texts that share batches on a CPU.
        uses_gpu: Whether the model runs on a GPU, where chunks are larger.
    """

    steps: Mapping[str, Step]
    timed: bool = False
    max_chunk_size: int = 16
    uses_gpu: bool = False

    def iter_chunks(self, tasks: Iterable[Task]) -> Iterator[list[Task]]:
        """Group `tasks` for `process`. The chunk size doubles, so that the first results arrive early."""
        has_custom_algorithm = any(step.explainer.method.algorithm for step in self.steps.values())
        size = _GPU_CHUNK_FACTOR if self.uses_gpu else 1
        max_size = size * self.max_chunk_size
        if self.timed or has_custom_algorithm:  # A custom algorithm may have global state.
            size = max_size = 1
        chunk: list[Task] = []
        total_words = total_calls = 0
        for task in tasks:
            chunk.append(task)
            word_count = max(1, len(str(task.text)) // CHARACTERS_PER_WORD)
            for name in task.pending_steps:
                total_words += word_count
                total_calls += self.steps[name].explainer.estimate_calls(word_count)
            if (
                len(chunk) >= size
                or total_words >= max_size * _CHUNK_WORDS_PER_TEXT
                or total_calls >= max_size * _CHUNK_CALLS_PER_TEXT
            ):
                yield chunk
                size = min(2 * size, max_size)
                chunk = []
                total_words = total_calls = 0
        if chunk:
            yield chunk

    def process(self, model: Classifier, chunks: Iterable[Sequence[Task]]) -> Generator[TaskResult]:
        """Run the pending steps of the tasks in `chunks`, with batches shared between the texts.

        Args:
            model: The classifier.
            chunks: The tasks. A chunk's length is the number of texts that are explained concurrently.

        Yields:
            A result for each task and pending step, in that order. An exception fails only its own result.
        """

        def create_functions(tasks: Sequence[Task]) -> list[Callable[[ModelRunner], list[TaskResult]]]:
            chunk_model = _prefetch_decisions(model, tasks)
            return [partial(self._process_task, chunk_model, task) for task in tasks]

        with ExitStack() as stack:
            for used_model in {model, *(_get_search_model(model, step) for step in self.steps.values())}:
                stack.enter_context(used_model.backend.assume_unchanged())
            for results in stack.enter_context(closing(iter_with_shared_batches(map(create_functions, chunks)))):
                yield from results

    def _process_task(self, model: Classifier, task: Task, run: ModelRunner) -> list[TaskResult]:
        if error := _find_row_error(task):
            return task.build_failures(error, "row")
        caches: dict[Classifier, OutputCache] = defaultdict(dict)
        results = []
        for name in task.pending_steps:
            search_model = _get_search_model(model, self.steps[name])
            runner = _ErrorTrackingRunner(partial(run, search_model))
            results.append(self._explain_text(search_model, task, name, caches[search_model], runner))
        runner = _ErrorTrackingRunner(partial(run, model))
        return [self._add_metric_values(model, result, caches[model], runner) for result in results]

    def _explain_text(
        self, model: Classifier, task: Task, step_name: str, cache: OutputCache, runner: _ErrorTrackingRunner
    ) -> TaskResult:
        explainer = self.steps[step_name].explainer
        result = TaskResult(task.row, task.id, step_name, precision=model.backend.precision)
        start_time = time.perf_counter()
        try:
            explanation = task.saved_explanations.get(step_name) or explainer.explain(
                model, explainer.split(task.text), cache=None if self.timed else cache, run=runner, gold=task.gold
            )
        except Exception as exception:
            failure = runner.build_failure(result, exception)
            lacks_gold = explainer.targets_gold and not isinstance(task.gold, str)
            return failure._replace(error_source="row") if lacks_gold else failure
        seconds = time.perf_counter() - start_time
        return result._replace(explanation=copy.replace(explanation, id=task.id), seconds=seconds)

    def _add_metric_values(
        self, model: Classifier, result: TaskResult, cache: OutputCache, runner: _ErrorTrackingRunner
    ) -> TaskResult:
        step = self.steps[result.step]
        if result.explanation is None or not step.metrics:
            return result
        try:
            values = evaluate_explanation(
                model, result.explanation, step.metrics, step.protocol, cache=cache, run=runner
            )
        except Exception as exception:
            return runner.build_failure(result, exception)
        return result._replace(values=values)


class _ErrorTrackingRunner:
    """A `RowRunner` that keeps the model's last exception, to distinguish it from a method's."""

    def __init__(self, run: RowRunner) -> None:
        self._run = run
        self._model_exception: Exception | None = None

    def __call__(self, rows: Sequence[Row], advance: ProgressCallback) -> np.ndarray:
        try:
            return self._run(rows, advance)
        except Exception as exception:
            self._model_exception = exception
            raise

    def build_failure(self, result: TaskResult, exception: Exception) -> TaskResult:
        message = str(exception) if isinstance(exception, InputError) else f"{type(exception).__name__}: {exception}"
        # A custom algorithm may call the model directly, so any unexpected exception counts as the model's.
        is_rejection = isinstance(exception, InputError) and exception is not self._model_exception
        return result._replace(explanation=None, error=message, error_source="method" if is_rejection else "model")


def _find_row_error(task: Task) -> str | None:
    try:
        validate_text(task.text)
    except InputError as error:
        return str(error)
    return task.error


def _prefetch_decisions(model: Classifier, tasks: Sequence[Task]) -> Classifier:
    """Call an estimator's ``predict`` once for all of `tasks`, and return a copy of `model` that reuses the results."""
    rule = model.decision_rule
    if rule is None or len(tasks) == 1 or model.service is not None:  # A service must not pay for a rejected text.
        return model
    decisions = {}
    with suppress(Exception):  # Each text is then predicted alone, and gets its own error.
        texts = [validate_text(task.text) for task in tasks if not _find_row_error(task)]
        decisions = {(text,): decision[None] for text, decision in zip(texts, rule(texts))}
    model = copy.copy(model)
    model.decision_rule = lambda texts: decisions[key] if (key := tuple(texts)) in decisions else rule(texts)
    return model


def _get_search_model(model: Classifier, step: Step) -> Classifier:
    """Return a cached bfloat16 copy that shares the module, if `step` and the hardware allow it, or else `model`."""
    if not step.search_in_bfloat16 or not hasattr(model, "module"):
        return model
    from hexp.models.devices import supports_bfloat16

    backend: Any = model.backend
    if not supports_bfloat16(backend.device):
        return model
    if model not in _bfloat16_copies:
        model_copy = copy.copy(model)
        model_copy.backend = backend.copy_with_precision("bfloat16")
        _bfloat16_copies[model] = model_copy
    return _bfloat16_copies[model]

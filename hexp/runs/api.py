"""`hexp.explain_many` and `hexp.compare`."""

import random
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from hexp.errors import InputError, check_choice, warn_user
from hexp.methods.explainer import MAX_CALLS, Explainer
from hexp.methods.registry import DEFAULT_METHOD, MethodArgument, MethodSpec
from hexp.metrics import evaluation
from hexp.models.backends.base import CallBudgetExhausted
from hexp.models.classifier import Classifier, UnseenWords, check_model
from hexp.runs.gold import GoldColumn, check_label_order, match_gold_column
from hexp.runs.job import Job, Step, Task
from hexp.runs.records import PredictionRecord
from hexp.runs.run_directory import EXPLANATIONS_FILENAME, PathArgument, StoredRun
from hexp.runs.run_writer import ResultWriter, RunWriter, create_prediction_step
from hexp.runs.runner import CallBudget, Executor, FailureMonitor, create_executor, execute_locally, iter_results
from hexp.storage import acquire_write_lock
from hexp.text import Text, Unit, escape_surrogates, to_column

if TYPE_CHECKING:
    from distributed import Client

type DaskClient = Client
"""An alias is evaluated lazily, so `inspect.signature` works without Dask."""
type Methods = MethodArgument | Sequence[MethodArgument] | Mapping[str, Mapping[str, Any]]
"""One method, a list of them, or a dict from a name to options that include ``method``."""

_PREDICTION_CHUNK_SIZE = 256
_LABEL_CHECK_ROWS = 200
_LABEL_CHECK_BUDGET_FRACTION = 0.1


class FailedRows(UserWarning):
    """Some rows of a run could not be explained."""


def explain_many(
    model: Classifier,
    texts: Iterable[Text | None],
    method: Methods = DEFAULT_METHOD,
    *,
    labels: Iterable[Any] | None = None,
    ids: Iterable[Any] | None = None,
    only: Literal["errors"] | None = None,
    out: PathArgument | None = None,
    client: DaskClient | None = None,
    worker_device: str | None = None,
    total_calls: int | None = None,
    target: str | int | None = None,
    mask: str | None = None,
    replacement: str | None = None,
    fixed: str | None = None,
    unit: Unit = "word",
    seed: int = 0,
    max_calls: int = MAX_CALLS,
    **method_options: Any,
) -> Any:
    """Explain many texts. Each result is saved when it is finished, and the same call again computes only the rest.

    Args:
        model: A classifier from `hexp.load` or `hexp.train`.
        texts: Strings or pairs, as a list, a pandas column or a `datasets` column.
        method: One method. Or several, which then share their model calls: a list, or a dict from a name of your
            choice to options that include ``method``.
        labels: Each text's gold label, by name or index. For a multi-label model, each may be a list.
        ids: Each text's id. The default is its row index.
        only: ``errors`` predicts every row and explains those whose prediction differs from their gold label.
        out: The directory to save in. By default the results are kept in a temporary file.
        client: A `dask.distributed.Client` to run on.
        worker_device: The device on which its workers put a torch model. By default each takes its GPU, if any.
        total_calls: The maximum number of masked texts to send to the model, retries included. The planned number
            is shown first, and the rows that do not fit are left for a rerun.
        target: The class to explain, by name or index, or ``gold``. The default is each text's prediction.
        mask: How a word is removed: ``pad``, ``del``, ``zero`` or ``pad-hidden``.
        replacement: A string to put in a removed word's position.
        fixed: ``first`` or ``second``: the text of each pair that is never masked.
        unit: ``word``, ``sentence``, ``glued``, or a function that returns a text's (start, end) offsets.
        seed: The random seed, which is combined with a hash of each text.
        max_calls: A text that would take more model calls fails.
        **method_options: As for `hexp.explain`, such as `budget`, `samples` or `merge`.

    Returns:
        A run, as from `hexp.read`: a lazy sequence of explanations in input order, with `failures` and
        `predictions`. For several methods, a dict of runs by name, each in its own subdirectory of `out`.

    Raises:
        InputError: An argument is invalid, `out` holds results of another model or other settings, or the model
            fails on several texts in succession. A single invalid row is listed in `failures` instead.
    """
    explainers = _create_explainers(
        model,
        method,
        target=target,
        mask=mask,
        replacement=replacement,
        fixed=fixed,
        unit=unit,
        seed=seed,
        max_calls=max_calls,
        **method_options,
    )
    has_several_methods = isinstance(method, list | tuple | Mapping)
    session = _Session.create(
        model, texts, labels=labels, ids=ids, client=client, worker_device=worker_device, total_calls=total_calls
    )
    runs = session.run_steps(
        {name: Step(explainer) for name, explainer in explainers.items()},
        only=only,
        out=out,
        use_subdirectories=has_several_methods,
    )
    return runs if has_several_methods else runs.popitem()[1]


def compare(
    model: Classifier,
    texts: Iterable[Text | None],
    methods: Methods,
    metrics: Sequence[str] | None = None,
    *,
    protocol: str = "default",
    labels: Iterable[Any] | None = None,
    ids: Iterable[Any] | None = None,
    only: Literal["errors"] | None = None,
    out: PathArgument | None = None,
    client: DaskClient | None = None,
    worker_device: str | None = None,
    total_calls: int | None = None,
    target: str | int | None = None,
    mask: str | None = None,
    replacement: str | None = None,
    fixed: str | None = None,
    unit: Unit = "word",
    seed: int = 0,
    max_calls: int = MAX_CALLS,
    **method_options: Any,
) -> pd.DataFrame:
    """Explain the same texts with several methods and measure each: `explain_many` and `evaluate` in one job.

    Args:
        model: A classifier from `hexp.load` or `hexp.train`.
        texts: Strings or pairs, as a list, a pandas column or a `datasets` column.
        methods: A list of methods, or a dict from a name of your choice to options that include ``method``.
        metrics: Metric names, as for `hexp.evaluate`.
        protocol: ``default`` or ``paper``, as for `hexp.evaluate`.
        labels, ids, only: The gold labels, the ids, and which rows to explain, as for `explain_many`.
        out, client, worker_device, total_calls: Where to save and to run, as for `explain_many`.
        target, mask, replacement, fixed, unit, seed, max_calls: The options of every method, as for `explain_many`.
        **method_options: As for `hexp.explain`. Each must be an option of every method.

    Returns:
        A row for each text and method, and a column for each metric. `hexp.summarize` takes it.

    Raises:
        InputError: As for `explain_many`, or a metric is unknown.
    """
    check_choice("protocol", protocol, evaluation.PROTOCOLS)
    explainers = _create_explainers(
        model,
        methods,
        target=target,
        mask=mask,
        replacement=replacement,
        fixed=fixed,
        unit=unit,
        seed=seed,
        max_calls=max_calls,
        **method_options,
    )
    parsed_metrics = evaluation.parse_metrics(model, metrics, replacement=replacement)
    session = _Session.create(
        model, texts, labels=labels, ids=ids, client=client, worker_device=worker_device, total_calls=total_calls
    )
    runs = session.run_steps(
        {name: Step(explainer, parsed_metrics, protocol) for name, explainer in explainers.items()},
        only=only,
        out=out,
        use_subdirectories=True,
    )
    rows = [
        {**evaluation.build_metric_row(explanation, values), "method": name}
        for name, run in runs.items()
        for explanation, values in zip(run, run.iter_metric_values())
    ]
    return evaluation.build_metric_table(rows, parsed_metrics, protocol)


def _create_explainers(model: Classifier, methods: Any, /, **shared_options: Any) -> dict[str, Explainer]:
    check_model(model)
    if not isinstance(methods, Mapping):
        specs = [MethodSpec.resolve(method) for method in (methods if isinstance(methods, list | tuple) else [methods])]
        methods = {spec.name: {"method": spec} for spec in specs}
        if len(methods) < len(specs):
            raise InputError("A method is listed twice. Name each: {'a': {'method': ..., 'budget': 50}, ...}.")
    if not methods or not all(isinstance(options, Mapping) for options in methods.values()):
        raise InputError(f"Expected a list of methods, or a dict from names to dicts of options, got {methods!r:.60}.")
    return {
        name: Explainer.create(model, **{"method": name, **shared_options, **options})
        for name, options in methods.items()
    }


def _create_tasks(texts: Iterable[Text | None], gold: GoldColumn | None, ids: Iterable[Any] | None) -> list[Task]:
    text_column = to_column(texts, "texts")
    id_column = range(len(text_column)) if ids is None else to_column(ids, "ids")
    gold = gold or GoldColumn([None] * len(text_column), errors={}, is_positional=False)
    for name, column in (("labels", gold.labels), ("ids", id_column)):
        if len(column) != len(text_column):
            raise InputError(f"`texts` has {len(text_column)} rows and `{name}` has {len(column)}.")
    return [
        Task(row, text, _normalize_id(row_id), gold.labels[row], error=gold.errors.get(row))
        for row, (text, row_id) in enumerate(zip(text_column, id_column))
    ]


def _normalize_id(row_id: object) -> str | int:
    return int(row_id) if isinstance(row_id, Integral) else escape_surrogates(str(row_id))


@dataclass(frozen=True)
class _Session:
    """One call's model and input, with the executor and the call budget that all of its phases share."""

    model: Classifier
    tasks: Sequence[Task]
    gold: GoldColumn | None
    executor: Executor
    budget: CallBudget | None
    uses_gpu: bool

    @classmethod
    def create(
        cls,
        model: Classifier,
        texts: Iterable[Text | None],
        *,
        labels: Iterable[Any] | None,
        ids: Iterable[Any] | None,
        client: DaskClient | None,
        worker_device: str | None,
        total_calls: int | None,
    ) -> _Session:
        if client is not None and total_calls is not None:
            raise InputError("`total_calls` cannot be enforced on a Dask `client`, whose workers run concurrently.")
        executor = create_executor(client, worker_device)
        budget = None if total_calls is None else CallBudget(total_calls)
        gold = None if labels is None else match_gold_column(model, labels)
        uses_gpu = model.backend.is_asynchronous if client is None else worker_device not in (None, "cpu")
        return cls(model, _create_tasks(texts, gold, ids), gold, budget or executor, budget, uses_gpu)

    def run_steps(
        self, steps: Mapping[str, Step], *, only: str | None, out: PathArgument | None, use_subdirectories: bool
    ) -> dict[str, StoredRun]:
        """Compute what each step's directory lacks, and return the runs by step name."""
        check_choice("only", only, (None, "errors"))
        if all(task.gold is None for task in self.tasks):
            if only is not None:
                raise InputError("only='errors' requires gold labels. Pass `labels`.")
            if any(step.explainer.targets_gold for step in steps.values()):
                raise InputError("target='gold' requires gold labels. Pass `labels`.")
        with ExitStack() as stack:
            root = stack.enter_context(TemporaryDirectory(prefix="hexp-")) if out is None else out
            directories = _get_directories(Path(root).expanduser(), steps, use_subdirectories)
            for directory in directories.values():
                directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(acquire_write_lock(directory / EXPLANATIONS_FILENAME))
            # One warning at the end replaces one for each text, and also covers workers and earlier calls.
            with warnings.catch_warnings(action="ignore", category=UnseenWords):
                with self._count_check_calls():
                    self._check_label_order(next(iter(steps.values())))
                    writers = {
                        name: RunWriter(
                            directories[name], self.model, step, self.tasks, only, limits_calls=self.budget is not None
                        )
                        for name, step in steps.items()
                    }
                self._run_phases(writers, only)
            runs = {name: StoredRun(directory, is_temporary=out is None) for name, directory in directories.items()}
        self._warn_of_incomplete_rows(runs)
        return runs

    @contextmanager
    def _count_check_calls(self) -> Iterator[None]:
        if self.budget is None or not self.tasks:
            yield
            return
        try:
            with self.budget.count_calls(self.model, self.tasks[0].text):
                yield
        except CallBudgetExhausted:
            raise InputError(
                f"total_calls={self.budget.total_calls:,} does not cover checking the saved rows against the model."
            ) from None

    def _check_label_order(self, step: Step) -> None:
        """Predict a sample of the rows, to check that integer gold labels follow the model's class order."""
        if self.gold is None or not self.gold.is_positional or self.model.output == "multi-label":
            return
        labelled = [task._replace(pending_steps=("prediction",)) for task in self.tasks if task.gold is not None]
        sample_size = min(len(labelled), _LABEL_CHECK_ROWS)
        if self.budget is not None:
            sample_size = min(sample_size, int(_LABEL_CHECK_BUDGET_FRACTION * self.budget.total_calls))
        job = Job({"prediction": create_prediction_step(self.model, step.explainer)})
        results = iter_results(
            self.model,
            job,
            random.Random(0).sample(labelled, sample_size),
            executor=execute_locally,
            monitors={"prediction": FailureMonitor(len(self.tasks))},
            description="checking labels",
        )
        predicted: list[str | None] = [None] * len(self.tasks)
        for result in results:
            predicted[result.row] = result.explanation.predicted if result.explanation else None
        check_label_order(self.model, self.gold, predicted)

    def _run_phases(self, writers: Mapping[str, RunWriter], only: str | None) -> None:
        """Explain the pending rows. With `only`, first predict every row to find the errors."""
        for writer in writers.values():
            writer.start_writing()
        rows: dict[str, Collection[int]] = dict.fromkeys(writers, range(len(self.tasks)))
        if only is not None:
            prediction_writers = {name: writer.predictions for name, writer in writers.items()}
            self._run_pending_rows(prediction_writers, rows, "predicting", max_chunk_size=_PREDICTION_CHUNK_SIZE)
            rows = {name: writer.find_error_rows() for name, writer in writers.items()}
        self._run_pending_rows({name: writer.explanations for name, writer in writers.items()}, rows, "explaining")

    def _run_pending_rows(
        self,
        writers: Mapping[str, ResultWriter],
        rows: Mapping[str, Collection[int]],
        description: str,
        max_chunk_size: int = Job.max_chunk_size,
    ) -> None:
        """Run each writer's step on those of its `rows` that have no result yet."""
        pending_tasks = []
        for task in self.tasks:
            names = [name for name in writers if task.row in rows[name] and task.row not in writers[name].finished_rows]
            if names:
                pending_tasks.append(task._replace(pending_steps=tuple(names)))
        # Rows that have failed before go last, so that they cannot keep a rerun from reaching the others.
        pending_tasks.sort(key=lambda task: any(task.row in writer.saved_errors for writer in writers.values()))
        steps = {name: writer.step for name, writer in writers.items()}
        job = Job(steps, max_chunk_size=max_chunk_size, uses_gpu=self.uses_gpu)
        monitors = {
            name: FailureMonitor(len(self.tasks), bool(writer.finished_rows), writer.saved_errors)
            for name, writer in writers.items()
        }
        results = iter_results(
            self.model, job, pending_tasks, executor=self.executor, monitors=monitors, description=description
        )
        with closing(results):
            for result in results:
                writers[result.step].append_result(result)

    def _warn_of_incomplete_rows(self, runs: Mapping[str, StoredRun]) -> None:
        def is_truncated(record: PredictionRecord) -> bool:
            may_end_in_unit = record.settings.get("unit", "word") != "word"  # A partly read sentence counts as seen.
            return record.unseen > 0 or (may_end_in_unit and self.model.encoding.is_truncated(record.text))

        truncated_count = max(sum(map(is_truncated, run.iter_predictions())) for run in runs.values())
        if truncated_count:
            warn_user(
                f"{self.model.name} does not read all of {truncated_count:,} of the {len(self.tasks):,} texts. The "
                "truncated words are marked unseen, with NaN for a score. A transformer reads a whole text if it is "
                "loaded with windows='mean', which needs a different `out`.",
                UnseenWords,
            )
        for name, run in runs.items():
            if run.failures:
                first = run.failures[0]
                warn_user(
                    f"{name} failed on {len(run.failures):,} of {len(self.tasks):,} texts, which the run's `failures` "
                    f"lists. Row {first.row}: {first.error}",
                    FailedRows,
                )


def _get_directories(root: Path, names: Collection[str], use_subdirectories: bool) -> dict[str, Path]:
    if root.is_file():
        raise InputError(f"`out` must be a directory, and {root} is a file.")
    if not use_subdirectories:
        return dict.fromkeys(names, root)
    directories = {name: root / re.sub(r"[^\w=+-]+", "_", name) for name in names}
    if len({directory.name.casefold() for directory in directories.values()}) < len(directories):
        raise InputError(f"These method names would share a directory: {', '.join(names)}.")
    return directories

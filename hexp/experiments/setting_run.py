"""One setting of an experiment: find the rows that its result file lacks, estimate their cost, and compute them."""

import logging
import math
import platform
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from copy import replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import numpy as np

import hexp
from hexp.errors import InputError, warn_user
from hexp.experiments.datasets import SOURCES
from hexp.experiments.result_files import (
    FORMAT,
    METRIC_DECIMALS,
    VERSION,
    Record,
    ResultFile,
    create_accuracy_record,
    get_method_id,
)
from hexp.experiments.result_store import (
    ResultStore,
    SettingWriter,
    add_missing_records,
    check_same_settings,
    get_model_directory,
)
from hexp.experiments.specs import (
    ACCURACY,
    BERT_MODEL,
    SMALL_NETWORKS,
    Example,
    MethodSpec,
    SampleSpec,
    SettingSpec,
)
from hexp.experiments.stored_explanations import decode_explanation, encode_explanation
from hexp.explanation import Explanation
from hexp.methods import registry
from hexp.methods.explainer import Explainer
from hexp.metrics.evaluation import estimate_text_calls
from hexp.models.classifier import Classifier, UnseenWords
from hexp.models.identity import hash_predictions
from hexp.progress import show_progress
from hexp.runs.job import Job, Step, Task, TaskResult
from hexp.runs.runner import Executor
from hexp.storage import compute_hash
from hexp.text import Text, get_segments

logger = logging.getLogger(__name__)

_MAX_CHUNK_TEXTS = 16
_MAX_CHUNK_CALLS = 120_000
_MAX_CHUNK_SECONDS = 300
"""A chunk's length is the number of texts in progress. These limits bound their memory and the unsaved work."""
_GPU_CHUNK_FACTOR = 4
"""On a GPU, the limits on texts and calls are multiplied by this. The estimated seconds apply only to a CPU."""
_UNLIMITED_CALLS = 10**9
_PROBABILITY_DECIMALS = 8
"""A saturated model's probabilities differ from 1 only after the metrics' four decimals."""
_RECHECKED_TEXT_COUNT = 3
"""On a rerun, the user's own method explains this many saved texts again, to detect that it has changed."""
_RECHECK_TOLERANCES: dict[str, Any] = {"rtol": 3e-3, "atol": 1e-5}
"""They cover the rounding of stored scores, and float32 outputs that vary with the batch."""
_FUNCTION_HASH_TEXT_COUNT = 100
_RECORDED_LIBRARIES = ("torch", "transformers", "numpy", "captum", "shap", "lime")
_NON_PUBLIC_DATASETS = ("yelp_hat",)
"""Our copy is a selection of the published files."""

# The time estimate's rates of prediction, in words per second on two cores.
_SMALL_NETWORK_RATE = 60_000
_SIX_LAYER_RATE = 2_000
_TWELVE_LAYER_RATE = 1_000

# Its assumptions about training, and about data whose size is unknown.
_TRAINING_COST_FACTOR = 3
_TYPICAL_EPOCHS = 8
_MAX_TYPICAL_EPOCHS = 70
_TYPICAL_ROW_COUNT = 1000


type ExamplesCache = dict[tuple[SampleSpec, int | None], list[Example]]


class SettingRun:
    """The work that remains for one setting of a result store.

    Args:
        setting: The rows that should exist.
        preset: The preset that `setting` belongs to.
        store: Where the rows are saved.
        committed_store: Holds rows to start from, if `store` has none and the model is a public checkpoint.
        examples_cache: Shared by the runs of one call, since dozens of settings can have the same 25,000 texts.
    """

    def __init__(
        self,
        setting: SettingSpec,
        preset: str,
        store: ResultStore,
        committed_store: ResultStore | None = None,
        examples_cache: ExamplesCache | None = None,
    ) -> None:
        self.setting = setting
        self.store = store
        sample = setting.sample
        self._evaluation_data = sample.dataset.load(sample.splits[0])
        self.labels = setting.get_labels(preset)._replace(data=self._evaluation_data.name)
        examples_cache = {} if examples_cache is None else examples_cache
        if (sample, setting.text_count) not in examples_cache:
            examples_cache[sample, setting.text_count] = sample.get_examples(setting.text_count)
        self.examples = examples_cache[sample, setting.text_count]
        self.spec_by_step = {f"{spec.key}, seed {spec.seed}": spec for spec in setting.methods}
        self._committed_store = committed_store if setting.model.is_public_checkpoint else None

    def estimate_cost(self) -> tuple[int, float]:
        """Return the remaining model calls, and the seconds on two cores with training. Caching lowers both."""
        saved = self._read_saved()
        model = self.setting.model
        word_counts = [self._count_read_words(example.text) for example in self.examples]
        calls = 0
        words = 0.0
        for step, indices in self.find_pending(saved).items():
            spec = self.spec_by_step[step]
            for word_count, text_count in Counter(word_counts[index] for index in indices).items():
                step_calls = text_count * estimate_text_calls(
                    spec.method, word_count, spec.options, spec.parsed_metrics
                )
                calls += step_calls
                words += step_calls * word_count
        mean_word_count = float(np.mean(word_counts))
        if self._is_accuracy_pending(saved):
            words += (self.setting.accuracy_count or _TYPICAL_ROW_COUNT) * mean_word_count
        if words and model.training_data is not None and saved is None:
            source = SOURCES.get(model.training_data.key)
            row_count = model.training_rows or (source.public_rows if source else _TYPICAL_ROW_COUNT)
            epochs = min(model.options.get("epochs", _TYPICAL_EPOCHS), _MAX_TYPICAL_EPOCHS)
            words += _TRAINING_COST_FACTOR * epochs * row_count * mean_word_count
        return calls, self._estimate_seconds(words)

    def _estimate_seconds(self, predicted_words: float) -> float:
        source = self.setting.model.source
        if source in SMALL_NETWORKS:
            return predicted_words / _SMALL_NETWORK_RATE
        return predicted_words / (_TWELVE_LAYER_RATE if source == BERT_MODEL else _SIX_LAYER_RATE)

    def execute(self, executor: Executor) -> None:
        """Compute and save the missing rows.

        Raises:
            InputError: If the setting is locked, its saved rows cannot be resumed, or a method fails on every text.
        """
        with self.store.open_writer(self.labels.key, self._committed_store) as writer:
            self._execute_locked(writer, executor)

    def _execute_locked(self, writer: SettingWriter, executor: Executor) -> None:
        pending = self.find_pending(writer.saved)
        expected_scores = self._read_custom_method_scores(writer.saved)
        new_row_counts = {step: len(indices) for step, indices in pending.items()}
        for step, index in expected_scores:  # These saved rows are computed again, only to be compared.
            pending[step] = [index, *pending.get(step, ())]
        is_accuracy_pending = self._is_accuracy_pending(writer.saved)
        if not pending and not is_accuracy_pending:
            return

        logger.info("Running %s", self.labels.key)
        errors: dict[str, list[str]] = defaultdict(list)
        with warnings.catch_warnings(action="ignore", category=UnseenWords):
            model = self.setting.model.load(self.labels.preset, get_model_directory())
            weights = self.hash_model(model)
            writer.write_header(
                self._build_header(self.spec_by_step[step] for step in pending)
                | {"weights": weights, "provenance": self._build_provenance(model)}
            )
            if is_accuracy_pending:
                writer.append(create_accuracy_record(self._measure_accuracy(model), weights))
            for result in self.explain_pending(model, pending, executor):
                if result.error is not None:
                    errors[result.step].append(result.error)
                elif (result.step, result.row) in expected_scores:
                    self._check_unchanged(result, expected_scores[result.step, result.row])
                else:
                    writer.append(self.build_record(result, weights))

        failures = []
        for step, messages in errors.items():
            failure = f"{step} failed on {len(messages)} texts of {self.labels.key}. The first error: {messages[0]}"
            if len(messages) >= new_row_counts.get(step, 0):
                failures.append(failure)
            else:
                warn_user(failure)
        if failures:
            raise InputError("\n".join(failures))

    def hash_model(self, model: Classifier) -> str:
        """Return the hash of the weights or, for a function, of its outputs on the sample's first texts."""
        if weights := model.hash_weights():
            return weights
        examples = self.setting.sample.get_examples(_FUNCTION_HASH_TEXT_COUNT)
        return hash_predictions(model, [example.text for example in examples])

    def explain_pending(
        self, model: Classifier, pending: Mapping[str, Sequence[int]], executor: Executor
    ) -> Iterator[TaskResult]:
        """Run each step on its example indices in `pending`, and yield the results in the sample's order."""
        steps_by_index = defaultdict(list)
        for step, indices in pending.items():
            for index in indices:
                steps_by_index[index].append(step)
        explanations = self._read_reusable_explanations(pending)
        tasks = [
            self._create_task(model, index, steps)._replace(saved_explanations=explanations[index])
            for index, steps in sorted(steps_by_index.items())
        ]
        if not tasks:
            return
        job = Job(
            {step: self._create_step(model, self.spec_by_step[step]) for step in pending}, timed=self.setting.timed
        )
        if job.timed:  # Imports and just-in-time compilation must not count toward the first text.
            warm_up = Task(row=0, text="warming up first", id=0, gold=None, pending_steps=tuple(pending))
            list(job.process(model, [[warm_up]]))
        results = executor(model, job, self._split_into_chunks(tasks, model.backend.is_asynchronous))
        total = sum(map(len, pending.values()))
        with show_progress(self.labels.key, total, "explanation") as advance, closing(results):
            for result in _restore_order(tasks, results):
                advance(1)
                yield result

    def build_record(self, result: TaskResult, weights: str) -> Record:
        """Convert a successful result to a row of the result file. `weights` is the model's hash."""
        spec = self.spec_by_step[result.step]
        explanation = result.explanation
        assert explanation is not None
        metric_values = dict(result.values)
        if self.setting.timed:
            metric_values["seconds"] = result.seconds
        record = {
            **_identify_method(spec),
            "example": result.id,
            "split": self.examples[result.row].split,
            "weights": weights,
            "precision": result.precision,
            "words": len(explanation.seen),
            "calls": explanation.calls,
            "probability": round(explanation.probability, _PROBABILITY_DECIMALS),
            **{name: _round_metric(value) for name, value in metric_values.items()},
        }
        if spec.store_explanations:
            record["explanation"] = encode_explanation(explanation)
        return record

    def _read_saved(self) -> ResultFile | None:
        saved = self.store.read_setting(self.labels.key)
        if self._committed_store is None:
            return saved
        return add_missing_records(saved, self._committed_store.read_setting(self.labels.key))

    def find_pending(self, saved: ResultFile | None) -> dict[str, Sequence[int]]:
        """Return the example indices that each step lacks, after checking that `saved` has the same settings."""
        saved_examples = defaultdict(set)
        if saved is not None:
            check_same_settings(
                self.store.get_path(self.labels.key), saved.header, self._build_header(self.setting.methods)
            )
            for record in saved.records:
                saved_examples[get_method_id(record)].add(record.get("example"))
        pending = {}
        for step, spec in self.spec_by_step.items():
            indices: Sequence[int] = range(len(self.examples))[: spec.max_texts]
            if saved_keys := saved_examples[get_method_id(_identify_method(spec))]:
                indices = [index for index in indices if self.examples[index].key not in saved_keys]
            if indices:
                pending[step] = indices
        return pending

    def _is_accuracy_pending(self, saved: ResultFile | None) -> bool:
        is_saved = saved is not None and any(record["method"] == ACCURACY for record in saved.records)
        return self.setting.accuracy_count != 0 and not is_saved

    def _read_custom_method_scores(self, saved: ResultFile | None) -> dict[tuple[str, int], list[float | None]]:
        """Return the saved node scores of the user's own methods on the first texts, by step and example index."""
        step_by_key = {spec.key: step for step, spec in self.spec_by_step.items() if _is_custom(spec)}
        if saved is None or not step_by_key:
            return {}
        index_by_key = {example.key: index for index, example in enumerate(self.examples[:_RECHECKED_TEXT_COUNT])}
        with_explanations = self.store.read_setting(self.labels.key, explanations=True) or saved
        return {
            (step_by_key[record["method"]], index_by_key[record["example"]]): _get_node_scores(record["explanation"])
            for record in with_explanations.records
            if record["method"] in step_by_key and record["example"] in index_by_key
        }

    def _read_reusable_explanations(self, pending: Mapping[str, Sequence[int]]) -> dict[int, dict[str, Explanation]]:
        """Return the stored explanations that pending steps take through `explanations_from`, by index and step."""
        explanations: dict[int, dict[str, Explanation]] = defaultdict(dict)
        steps = [step for step in pending if self.spec_by_step[step].explanations_from]
        saved = self.store.read_setting(self.labels.key, explanations=True) if steps else None
        records = {(get_method_id(record), record.get("example")): record for record in saved.records} if saved else {}
        for step in steps:
            spec = self.spec_by_step[step]
            method_id = get_method_id(_identify_method(spec) | {"method": spec.explanations_from})
            for index in pending[step]:
                example = self.examples[index]
                if record := records.get((method_id, example.key)):
                    explanations[index][step] = decode_explanation(record, example.text)
        return explanations

    def _check_unchanged(self, result: TaskResult, expected_scores: list[float | None]) -> None:
        assert result.explanation is not None
        scores = np.array(_get_node_scores(encode_explanation(result.explanation)), dtype=float)
        expected = np.array(expected_scores, dtype=float)
        if scores.shape != expected.shape or not np.allclose(scores, expected, **_RECHECK_TOLERANCES, equal_nan=True):
            raise InputError(
                f"Cannot resume {self.store.get_path(self.labels.key)}: {self.spec_by_step[result.step].key!r} now "
                "gives other scores than its saved rows. Give it another name in `extra`, or pass a different `out`."
            )

    def _build_header(self, specs: Iterable[MethodSpec]) -> dict[str, Any]:
        model = self.setting.model
        model_settings = {"network": model.source, "rows": model.training_rows, "options": dict(model.options)}
        methods = [
            {
                **_identify_method(spec),
                "settings": {
                    "unit": self.setting.unit,
                    "options": dict(spec.options),
                    "protocol": spec.protocol,
                    "metrics": [metric.name for metric in spec.parsed_metrics],
                },
                "has_explanations": spec.store_explanations,
                "versions": _get_library_versions(),
            }
            for spec in specs
        ]
        return {
            "format": FORMAT,
            "version": VERSION,
            **self.labels._asdict(),
            "settings": {"preset": self.labels.preset, "model": model_settings},
            "methods": methods,
        }

    def _build_provenance(self, model: Classifier) -> dict[str, Any]:
        device = getattr(model.backend, "device", None)
        return self._build_input_provenance() | {
            "revision": model.revision,
            "device": None if device is None else device.type,
        }

    def _build_input_provenance(self) -> dict[str, Any]:
        """Return the part of the provenance that needs no model: where the model and its training data came from."""
        spec = self.setting.model
        evaluation_data = self._evaluation_data
        is_public_data = (
            evaluation_data.origin in ("hub", "HEXP_DATA") and evaluation_data.name not in _NON_PUBLIC_DATASETS
        )
        provenance = {
            "source": spec.source,
            "has_public_inputs": is_public_data and spec.classifier is None,
            "training_data": None,
        }
        if spec.training_data is None:
            return provenance
        data = spec.training_data.load("train")
        source = SOURCES.get(data.name)
        # A derived data set may be a sample, so completeness is judged on the copy that it was derived from.
        available = replace(spec.training_data, loader=None).load("train") if source else data
        return provenance | {
            "training_data": data.name,
            "training_rows": len(data.sample(spec.training_rows)),
            "available_rows": len(available),
            "public_rows": None if source is None else source.public_rows,
            "training_origin": data.origin,
        }

    def _measure_accuracy(self, model: Classifier) -> dict[str, Any]:
        examples = replace(self.setting.sample, population=None).get_examples(self.setting.accuracy_count)
        texts = [example.text for example in examples]
        is_predicted = model.predict_classes(texts, model.compute_outputs(texts))
        is_correct = is_predicted[range(len(texts)), [model.get_label_index(example.label) for example in examples]]
        return {
            "history": model.history,
            "splits": self.setting.sample.splits,
            "texts": compute_hash([example.key for example in examples]),
            "correct": "".join(map(str, is_correct.astype(int))),
        }

    def _create_step(self, model: Classifier, spec: MethodSpec) -> Step:
        options = {"unit": self.setting.unit, "seed": spec.seed, "max_calls": _UNLIMITED_CALLS, **spec.options}
        explainer = Explainer.create(model, spec.method, **options)
        return Step(explainer, spec.parsed_metrics, spec.protocol, search_in_bfloat16=spec.search_in_bfloat16)

    def _create_task(self, model: Classifier, index: int, steps: Sequence[str]) -> Task:
        example = self.examples[index]
        gold = None
        with suppress(InputError):  # The user's own model may name its classes differently.
            gold = model.labels[model.get_label_index(example.label)]
        return Task(row=index, text=example.text, id=example.key, gold=gold, pending_steps=tuple(steps))

    def _count_read_words(self, text: Text) -> int:
        max_words = self.setting.model.options.get("max_words") or math.inf
        return int(sum(min(max_words, segment.count(" ") + 1) for segment in get_segments(text)))

    def _split_into_chunks(self, tasks: Iterable[Task], uses_gpu: bool) -> Iterator[list[Task]]:
        # The user's own method may keep state, so its calls for different texts must not interleave.
        is_sequential = self.setting.timed or any(map(_is_custom, self.setting.methods))
        factor = _GPU_CHUNK_FACTOR if uses_gpu else 1
        max_texts = 1 if is_sequential else factor * _MAX_CHUNK_TEXTS
        max_seconds = math.inf if uses_gpu else _MAX_CHUNK_SECONDS
        chunk = []
        calls = words = 0
        for task in tasks:
            chunk.append(task)
            word_count = self._count_read_words(task.text)
            for step in task.pending_steps:
                spec = self.spec_by_step[step]
                step_calls = estimate_text_calls(spec.method, word_count, spec.options)
                calls += step_calls
                words += step_calls * word_count
            is_full = len(chunk) >= max_texts or calls >= factor * _MAX_CHUNK_CALLS
            if is_full or self._estimate_seconds(words) >= max_seconds:
                yield chunk
                chunk = []
                calls = words = 0
        if chunk:
            yield chunk


def _restore_order(tasks: Sequence[Task], results: Iterable[TaskResult]) -> Iterator[TaskResult]:
    """Yield the results in the order of `tasks`.

    Workers finish short texts first. Saved in that order, the rows of an interrupted run would be a biased sample.
    """
    waiting = deque(tasks)
    results_by_row = defaultdict(list)
    for result in results:
        results_by_row[result.row].append(result)
        while waiting and len(results_by_row[waiting[0].row]) == len(waiting[0].pending_steps):
            yield from results_by_row.pop(waiting.popleft().row)


def _identify_method(spec: MethodSpec) -> dict[str, Any]:
    return {"method": spec.key, "seed": spec.seed, "method_version": registry.MethodSpec.resolve(spec.method).version}


def _is_custom(spec: MethodSpec) -> bool:
    return registry.MethodSpec.resolve(spec.method).algorithm is not None


def _get_node_scores(stored_explanation: Mapping[str, Any]) -> list[float | None]:
    return [*stored_explanation["word_scores"], *stored_explanation["group_scores"]]


def _round_metric(value: float | list[float]) -> float | list[Any] | None:
    if isinstance(value, list):
        return [_round_metric(item) for item in value]
    return round(value, METRIC_DECIMALS) if math.isfinite(value) else None


@cache
def _get_library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "hexp": hexp.__version__}
    for library in _RECORDED_LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions

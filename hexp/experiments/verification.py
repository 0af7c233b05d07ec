"""`verify_results`: recompute a random sample of the committed rows, and measure how far they differ."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hexp.errors import InputError, check_choice, check_integer
from hexp.experiments.definitions.registry import EXPERIMENTS
from hexp.experiments.result_files import Record, get_method_id
from hexp.experiments.result_store import ResultStore, get_committed_store, get_model_directory
from hexp.experiments.runner import restrict_setting
from hexp.experiments.setting_run import SettingRun
from hexp.runs.runner import create_executor

DEFAULT_METHODS = ("loo", "he-loo", "he-random", "he-adjacent")
TOLERANCE = 0.001
MIN_EQUAL_FRACTION = {"float32": 0.9, "bfloat16": 0.5}
"""By the precision of the search. Rounding can reverse a near tie, and other words are then removed."""

_EXPERIMENT_KEYS = ("sst2", "mnli")


def verify_results(
    texts: int = 10,
    methods: Sequence[str] | None = None,
    seed: int = 0,
    directory: str | os.PathLike[str] | None = None,
    preset: str = "standard",
) -> pd.DataFrame:
    """Recompute a random sample of Ju et al.'s Table 1 from the public checkpoints, and compare it with the saved rows.

    Args:
        texts: The number of SST-2 sentences, and of MNLI pairs, among those that all `methods` have.
        methods: Method keys. By default LOO, HE-LOO and its two ablations.
        seed: Seeds the choice of texts.
        directory: The result store. By default ``figures/data``. It is not changed.
        preset: The preset of that store.

    Returns:
        A row for each data set and method: the means of all its metric values, saved and recomputed; their mean and
        largest absolute difference; the fraction that is equal within `TOLERANCE`; and ``agrees``, which is whether
        that fraction reaches `MIN_EQUAL_FRACTION`, and half of it for every single metric.

    Raises:
        InputError: If an argument is invalid, a data set is unavailable, the store lacks the rows, or a checkpoint's
            weights are not those of the rows.
    """
    check_integer("texts", texts)
    check_integer("seed", seed, minimum=0)
    store = get_committed_store() if directory is None else ResultStore(directory)
    method_keys = methods or DEFAULT_METHODS
    rng = np.random.default_rng(seed)
    values: list[dict[str, Any]] = []
    for experiment in _EXPERIMENT_KEYS:
        for setting in EXPERIMENTS[experiment].get_settings(preset):
            for key in method_keys:
                check_choice("method", key, dict.fromkeys(spec.key for spec in setting.methods))
            run = SettingRun(restrict_setting(setting, method_keys, text_count=None), preset, store)
            values += _recompute_sample(run, texts, rng)
    table = pd.DataFrame(values).assign(difference=lambda rows: (rows["saved"] - rows["recomputed"]).abs())
    summary = table.groupby(["data", "method"], sort=False, as_index=False).agg(
        precision=("precision", "min"),
        texts=("example", "nunique"),
        saved_mean=("saved", "mean"),
        recomputed_mean=("recomputed", "mean"),
        mean_difference=("difference", "mean"),
        max_difference=("difference", "max"),
        equal_fraction=("difference", lambda differences: (differences <= TOLERANCE).mean()),
    )
    min_fractions = summary["precision"].map(MIN_EQUAL_FRACTION)
    by_metric = (
        (table["difference"] <= TOLERANCE).groupby([table["data"], table["method"], table["metric"]], sort=False).mean()
    )
    lowest_fractions = by_metric.groupby(["data", "method"], sort=False).min().to_numpy()
    agrees = (summary["equal_fraction"] >= min_fractions) & (lowest_fractions >= min_fractions / 2)
    return summary.round(4).assign(agrees=agrees)


def _recompute_sample(run: SettingRun, text_count: int, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    path = run.store.get_path(run.labels.key)
    saved = run.store.read_setting(run.labels.key)
    indices = set(range(len(run.examples)))
    for pending_indices in run.find_pending(saved).values():
        indices.difference_update(pending_indices)
    for spec in run.spec_by_step.values():
        indices.intersection_update(range(len(run.examples))[: spec.max_texts])
    if saved is None or not indices:
        raise InputError(f"{path} has no text with rows of all of {[spec.key for spec in run.setting.methods]}.")

    model = run.setting.model.load(run.labels.preset, get_model_directory())
    weights = run.hash_model(model)
    if saved.weights != (weights,):
        raise InputError(f"{model.name} has the weights {weights}, and {path} was computed with {saved.weights}.")
    saved_records: dict[object, Record] = {
        (get_method_id(record), record.get("example")): record for record in saved.records
    }
    sample = rng.permutation(sorted(indices))[:text_count].tolist()
    for result in run.explain_pending(model, dict.fromkeys(run.spec_by_step, sample), create_executor(None)):
        if result.error is not None:
            raise InputError(f"{result.step} failed on the text {result.id}: {result.error}")
        recomputed = run.build_record(result, weights)
        record = saved_records[get_method_id(recomputed), result.id]
        for metric in run.spec_by_step[result.step].parsed_metrics:
            yield {
                "data": run.labels.data,
                **{name: record[name] for name in ("method", "example", "precision")},
                "metric": metric.name,
                "saved": record[metric.name],
                "recomputed": recomputed[metric.name],
            }

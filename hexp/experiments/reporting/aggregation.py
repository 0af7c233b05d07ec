"""From stored rows to one value for each setting, method, metric and text, and from those to means.

A *loader* takes the results, the experiments and the metrics of a table. It returns a DataFrame with the columns
`VALUE_KEYS` and ``value``, averaged over sampling seeds and training runs.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from hexp.errors import InputError
from hexp.experiments.datasets import SOURCES
from hexp.experiments.reporting.metadata import AOPC_MEANS
from hexp.experiments.result_store import Results
from hexp.experiments.specs import ACCURACY

SETTING_KEYS = ["data", "network"]
VALUE_KEYS = [*SETTING_KEYS, "method", "metric", "example"]

type Loader = Callable[[Results, Collection[str], Collection[str]], pd.DataFrame]

_ROW_KEYS = [*SETTING_KEYS, "variant", "method", "example"]
_INPUT_METRICS = {**AOPC_MEANS, "degradation_normalised": ("degradation", "full_drop")}
"""The stored metrics from which each derived metric is computed."""


class Contrast(NamedTuple):
    """A metric of a trained model: `method`'s value of `metric`, minus `baseline`'s if there is one."""

    metric: str
    method: str
    baseline: str | None = None


def load_values(results: Results, experiments: Collection[str], metrics: Collection[str]) -> pd.DataFrame:
    """Return the stored and derived values of `metrics`, with a ``variant`` column and a ``run`` column."""
    _check_comparable(results.settings[results.settings["experiment"].isin(experiments)])
    inputs = {name for metric in metrics for name in _INPUT_METRICS.get(metric, (metric,))}
    return _derive_metrics(results.get_values(experiments, inputs), metrics)


def _check_comparable(settings: pd.DataFrame) -> None:
    """Raise `InputError` if rows that would be averaged or paired come from different presets or training sets."""
    for keys, column in ((SETTING_KEYS, "preset"), ([*SETTING_KEYS, "experiment"], "training_origin")):
        for _, group in settings.groupby(keys):
            distinct = group.dropna(subset=column).drop_duplicates(column)
            if len(distinct) > 1:
                listing = " and ".join(f"{row['setting']} has {row[column]!r}" for _, row in distinct.iterrows())
                raise InputError(
                    f"These results cannot be compared, because their {column} differs: {listing}. Read a directory "
                    "that holds only one of them."
                )


def _derive_metrics(stored: pd.DataFrame, metrics: Collection[str]) -> pd.DataFrame:
    keys = [*_ROW_KEYS, "run"]
    wide = stored.groupby([*keys, "metric"], sort=False)["value"].mean().unstack("metric", sort=False)
    for mean_metric, components in AOPC_MEANS.items():
        wide[mean_metric] = wide.reindex(columns=components).mean(axis=1, skipna=False)
    if "degradation" in wide and "full_drop" in wide:
        scale = wide.groupby([*SETTING_KEYS, "variant", "method"])["full_drop"].transform("mean")
        wide["degradation_normalised"] = wide["degradation"] / scale.where(scale > 0)
    values = wide.reindex(columns=list(metrics)).reset_index().melt(keys, var_name="metric")
    return values.dropna(subset="value")


def _select_shared_runs(values: pd.DataFrame) -> pd.DataFrame:
    """Keep each text's values from the training runs that all of its methods have, so that they stay paired."""
    if values["run"].nunique() < 2:
        return values
    text_keys = [*SETTING_KEYS, "metric", "example"]
    method_counts = values.groupby(text_keys)["method"].transform("nunique")
    return values[values.groupby([*text_keys, "run"])["method"].transform("nunique") == method_counts]


def average_runs(values: pd.DataFrame) -> pd.DataFrame:
    return values.groupby(VALUE_KEYS, as_index=False, sort=False)["value"].mean()


def load_by_method(results: Results, experiments: Collection[str], metrics: Collection[str]) -> pd.DataFrame:
    """Load values to compare methods on one model. For accuracy, the model's variant replaces the method."""
    values = load_values(results, experiments, metrics)
    is_sffa = (values["variant"] == "sffa") | (values["method"] == "sffa")
    has_sffa = is_sffa.groupby([values[key] for key in SETTING_KEYS]).transform("any")
    is_control_model = has_sffa & (values["variant"] == "plain")
    values = _select_shared_runs(values[~is_control_model | (values["metric"] == ACCURACY)])
    return average_runs(values.assign(method=values["method"].where(values["metric"] != ACCURACY, values["variant"])))


def load_by_variant(
    results: Results,
    experiments: Collection[str],
    metrics: Collection[str],
    contrasts: Mapping[str, Contrast] | None = None,
) -> pd.DataFrame:
    """Load values to compare differently trained models, whose variant replaces the method.

    Each metric is SFFA's, unless `contrasts` defines it.
    """
    defined = {ACCURACY: Contrast(ACCURACY, ACCURACY), **(contrasts or {})}
    contrast_by_metric = {metric: defined.get(metric, Contrast(metric, "sffa")) for metric in metrics}
    values = load_values(results, experiments, {contrast.metric for contrast in contrast_by_metric.values()})
    frames = [
        compute_contrast(values, contrast).reset_index().assign(metric=metric)
        for metric, contrast in contrast_by_metric.items()
    ]
    return average_runs(pd.concat(frames).rename(columns={"variant": "method"}))


def compute_contrast(values: pd.DataFrame, contrast: Contrast) -> pd.Series:
    """Return `contrast` for each model and text in `values`, which come from `load_values`."""
    values = values[values["metric"] == contrast.metric].set_index([*SETTING_KEYS, "variant", "run", "example"])
    result = values.loc[values["method"] == contrast.method, "value"]
    if contrast.baseline is not None:
        result = result - values.loc[values["method"] == contrast.baseline, "value"].reindex(result.index)
    return result.dropna()


def load_best_level_per_data_set(
    results: Results, experiments: Collection[str], metrics: Collection[str], keys: Mapping[str, str]
) -> pd.DataFrame:
    """Load methods that have several layers or runs, with the one that is best on each metric's mean over texts.

    Args:
        keys: The key of the derived row, by the key of the stored method.
    """
    levels = results.get_level_values(experiments)
    frames = [levels.iloc[:0]]
    for _, rows in levels[levels["method"].isin(keys)].groupby(["setting", "method", "seed", "metric"]):
        # A short text has fewer layers, and then its last one applies.
        by_level = rows.pivot(index="example", columns="level", values="value").ffill(axis=1)
        best_values = by_level[by_level.mean().idxmax()]
        rows = rows.drop_duplicates("example")
        frames.append(rows.assign(method=rows["method"].map(keys), value=rows["example"].map(best_values)))
    return average_runs(_derive_metrics(pd.concat(frames), metrics))


def iterate_settings(frame: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Yield the data set, the model and the rows of each setting, in the papers' order of data sets."""
    ranks = {data: rank for rank, data in enumerate(SOURCES)}
    groups = [(str(data), str(network), rows) for (data, network), rows in frame.groupby(SETTING_KEYS)]
    yield from sorted(groups, key=lambda group: ranks.get(group[0], len(ranks)))


def pivot_methods(values: pd.DataFrame, metric: str, methods: Sequence[str]) -> pd.DataFrame:
    """Return one setting's values of `metric`, with a row for each text and a column for each of `methods`."""
    values = values[(values["metric"] == metric) & values["method"].isin(methods)]
    return values.pivot(index="example", columns="method", values="value").reindex(columns=list(dict.fromkeys(methods)))


def split_into_blocks(values: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Split a texts × methods table into blocks without missing values, from the most texts to the fewest.

    Each block has one method's texts and every method that has them all, so rows are compared on equal texts.
    """
    values = values.dropna(axis=1, how="all")
    covered_methods: set[str] = set()
    for method in values.count().sort_values(ascending=False, kind="stable").index:
        if method not in covered_methods:
            block = values[values[method].notna()].dropna(axis=1)
            covered_methods.update(block.columns)
            yield block

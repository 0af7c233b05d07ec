"""Bootstrap confidence intervals over texts, for means and for paired differences."""

from __future__ import annotations  # `inspect.signature` would evaluate the names imported for type checking.

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hexp.errors import InputError, check_choice

if TYPE_CHECKING:
    import pandas as pd

RESAMPLES = 2000
_RESAMPLES_PER_BATCH = 200
_DESCRIPTIVE_COLUMNS = ("id", "method", "words", "unseen", "probability")


class Interval(NamedTuple):
    """The mean of `n` values, and the bounds of its 95% confidence interval."""

    mean: float
    low: float
    high: float
    n: int


def bootstrap_interval(values: ArrayLike) -> Interval:
    """Compute a seeded percentile bootstrap interval of the mean.

    Args:
        values: The sample, in any order. NaN is ignored.

    Returns:
        The interval. Its bounds are NaN for fewer than two values.
    """
    from scipy import stats  # It takes longer to import than the rest of the package.

    sample = np.asarray(values, dtype=float)
    sample = np.sort(sample[~np.isnan(sample)])
    if len(sample) < 2:
        return Interval(float(sample[0]) if len(sample) else np.nan, np.nan, np.nan, len(sample))
    bounds = stats.bootstrap(
        (sample,),
        np.mean,
        n_resamples=RESAMPLES,
        batch=_RESAMPLES_PER_BATCH,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return Interval(float(sample.mean()), float(bounds.low), float(bounds.high), len(sample))


def summarize(table: pd.DataFrame, metrics: Sequence[str] | None = None, *, against: str | None = None) -> pd.DataFrame:
    """Compute each method's mean and 95% confidence interval.

    Args:
        table: A result of `hexp.evaluate` or `hexp.compare`, with a row for each text and method.
        metrics: The columns to summarize. The default is every metric, and ``calls``.
        against: A method's name. Each other method's paired difference from it is summarized instead, over the
            texts that both explained.

    Returns:
        The columns ``mean``, ``low``, ``high`` and ``n``, indexed by method and metric.

    Raises:
        InputError: A metric or `against` is not in the table, or differences are requested and an id repeats.
    """
    import pandas as pd

    metrics = metrics or [name for name in table if name not in _DESCRIPTIVE_COLUMNS]
    for metric in metrics:
        check_choice("metric", metric, list(table))
    by_method = {method: rows.set_index("id")[list(metrics)] for method, rows in table.groupby("method", sort=False)}
    if against is not None:
        check_choice("method", against, by_method)
        if not all(values.index.is_unique for values in by_method.values()):
            raise InputError("Paired differences need one row for each id and method.")
        baseline = by_method.pop(against)
        by_method = {method: values - baseline for method, values in by_method.items()}
    rows = [
        (method, metric, *bootstrap_interval(column))
        for method, values in by_method.items()
        for metric, column in values.items()
    ]
    return pd.DataFrame(rows, columns=["method", "metric", *Interval._fields]).set_index(["method", "metric"])

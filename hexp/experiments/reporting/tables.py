"""`TableSpec`, which defines a table with its figure and claims, and `Report`, which applies one to results."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import pandas as pd

from hexp.experiments.definitions.registry import get_method_names
from hexp.experiments.reporting.aggregation import (
    SETTING_KEYS,
    Loader,
    iterate_settings,
    load_by_method,
    pivot_methods,
    split_into_blocks,
)
from hexp.experiments.reporting.claims import Claim, Evaluation, evaluate_claim
from hexp.experiments.reporting.metadata import get_published_value, load_published_values
from hexp.experiments.result_store import Results
from hexp.methods.registry import METHODS
from hexp.metrics.bootstrap import Interval, bootstrap_interval

if TYPE_CHECKING:
    from hexp.views.style import Picture

MEAN_COLUMNS = [*SETTING_KEYS, "block", "method", "metric", *Interval._fields, "published", "added"]

type Key = Literal["data", "network", "method", "metric"]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The rows and columns of a compact table, such as the paper's own. It omits the table's extra methods.

    Attributes:
        metrics: The metrics to show, each with its label.
        model_groups: The models that share a grid, by heading. Any other model gets a grid of its own.
        qualifier: What distinguishes this layout from the table's others.
        has_average: Add a column with the mean of the others.
        has_intervals: Show each mean's interval.
    """

    rows: tuple[Key, ...]
    columns: tuple[Key, ...]
    metrics: Mapping[str, str]
    model_groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    qualifier: str = ""
    has_average: bool = False
    has_intervals: bool = False


@dataclass(frozen=True, kw_only=True)
class TableSpec:
    """A table, its figure, and the published claims that it tests.

    Attributes:
        caption: Sentences that say what the table and the figure show.
        methods: The methods in the paper's order. If empty, all that have rows.
        extra_methods: Methods that the paper's table lacks.
        labels: Display names that replace or add to those of the method specs.
        baselines: If given, each method's values are paired differences from its baseline here.
        baseline_name: What the baselines are called together.
        source: The published table in ``published.csv``, whose values are shown beside ours.
        layouts: Compact forms of the table. Each group of models is shown in the first for which it has rows.
        headline_grid_count: Show only this many first grids of the layouts, unless details are requested.
        load: Produces the values of each text.
        plot: Draws the figure. If None, there is only a table.
        build_listing: For a table that does not consist of means over texts: builds the whole of it.
    """

    title: str
    caption: str
    experiments: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    extra_methods: tuple[str, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    baselines: Mapping[str, str] = field(default_factory=dict)
    baseline_name: str = ""
    source: str = ""
    layouts: tuple[Layout, ...] = ()
    headline_grid_count: int | None = None
    claims: tuple[Claim, ...] = ()
    load: Loader = load_by_method
    plot: Callable[[Report], Picture] | None = None
    build_listing: Callable[[Results], pd.DataFrame] | None = None


@dataclass(frozen=True, eq=False)
class Report:
    """The numbers of one table, computed on demand from any subset of its rows."""

    spec: TableSpec
    results: Results

    @cached_property
    def values(self) -> pd.DataFrame:
        """The loader's output: a value for each setting, method, metric and text."""
        metrics = list(self.spec.metrics)
        for claim in self.spec.claims:
            metrics += [*claim.metrics, claim.ceiling.metric] if claim.ceiling else claim.metrics
        return self.spec.load(self.results, self.spec.experiments, list(dict.fromkeys(metrics)))

    @cached_property
    def user_methods(self) -> list[str]:
        """The methods in the table's experiments that no experiment defines."""
        if not self.spec.methods or self.spec.baselines:
            return []
        rows = self.results.rows
        stored_methods = set(rows.loc[rows["experiment"].isin(self.spec.experiments), "method"])
        user_methods = stored_methods - {*get_method_names(), *self.spec.methods, *self.spec.extra_methods}
        return sorted(user_methods.intersection(self.values["method"]))

    @cached_property
    def methods(self) -> list[str]:
        """The keys of the rows, in order."""
        methods = [*self.spec.methods, *self.user_methods, *self.spec.extra_methods]
        return methods or list(self.values["method"].unique())

    @cached_property
    def means(self) -> pd.DataFrame:
        """A row for each setting, block of texts, method and metric, with the columns `MEAN_COLUMNS`."""
        added_methods = {*self.spec.extra_methods, *self.user_methods}
        records = []
        for data, network, rows in iterate_settings(self.values):
            for metric in self.spec.metrics:
                for block_index, block in enumerate(split_into_blocks(self._get_scores(rows, metric))):
                    for method in block:
                        keys = (data, network, block_index, method, metric)
                        published = self._get_published(data, network, method, metric)
                        records.append((*keys, *bootstrap_interval(block[method]), published, method in added_methods))
        return pd.DataFrame(records, columns=MEAN_COLUMNS)

    @cached_property
    def evaluations(self) -> dict[Claim, list[Evaluation]]:
        """Each claim's evaluations, for every metric and setting that has rows."""
        return {
            claim: [evaluation for metric in claim.metrics for evaluation in evaluate_claim(claim, metric, self.values)]
            for claim in self.spec.claims
        }

    def get_method_name(self, method: str) -> str:
        return self.spec.labels.get(method) or get_method_names().get(method, method)

    def select_shared_means(self, methods: Sequence[str]) -> pd.DataFrame:
        """Return the means of `methods`, each setting and metric on the most texts that they share."""
        means = self.means[self.means["method"].isin(methods)]
        cell_keys = [*SETTING_KEYS, "metric"]
        method_counts = means.groupby([*cell_keys, "block"])["method"].transform("size")
        blocks = means.assign(method_count=method_counts).sort_values("method_count", ascending=False, kind="stable")
        return means.merge(blocks.drop_duplicates(cell_keys)[[*cell_keys, "block"]])

    def get_published_only(self) -> pd.DataFrame:
        """Return the published values in the form of `means`, for a table that has no rows."""
        published = load_published_values()
        published = published[(published["source"] == self.spec.source) & (not self.spec.baselines)]
        published = published.rename(columns={"value": "published"})
        return published.reindex(columns=MEAN_COLUMNS).assign(block=0, added=False)

    def find_outdated_methods(self) -> list[str]:
        """Return the display names of the methods whose rows come from an earlier version of the method."""
        rows = self.results.rows
        rows = rows[rows["experiment"].isin(self.spec.experiments) & rows["method"].isin(self.means["method"])]
        versions = rows.groupby(["method", "setting"])["method_version"].max().groupby("method").min()
        return [
            self.get_method_name(str(method))
            for method, version in versions.items()
            if method in METHODS and version < METHODS[method].version
        ]

    def _get_scores(self, rows: pd.DataFrame, metric: str) -> pd.DataFrame:
        scores = pivot_methods(rows, metric, [*self.methods, *self.spec.baselines.values()])
        if not self.spec.baselines:
            return scores
        return pd.DataFrame({method: scores[method] - scores[self.spec.baselines[method]] for method in self.methods})

    def _get_published(self, data: str, network: str, method: str, metric: str) -> float:
        if not self.spec.source:
            return math.nan
        published = get_published_value(data, network, method, metric)
        if self.spec.baselines:
            published -= get_published_value(data, network, self.spec.baselines[method], metric)
        return published

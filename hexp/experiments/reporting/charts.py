"""The kinds of figure. Each draws one `Report` in at most `MAX_PANEL_COUNT` panels, on shared scales."""

import math
import textwrap
from collections.abc import Collection, Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Literal, TypedDict

import numpy as np
import pandas as pd
from matplotlib.ticker import LogLocator, NullLocator

from hexp.experiments.definitions.registry import get_model_names
from hexp.experiments.reporting.aggregation import iterate_settings
from hexp.experiments.reporting.claims import Evaluation, get_margin
from hexp.experiments.reporting.metadata import get_metric_info, get_recipe_note, get_setting_name
from hexp.experiments.reporting.tables import Report
from hexp.experiments.reporting.typesetting import describe_setting, format_text_count
from hexp.views.style import MUTED, PALETTE, Picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PANEL_COUNT = 6

type Sharing = bool | Literal["row", "col"]

_MAX_COLUMN_COUNT = 3
_MARKERS = "os^vPX<>hd"
_BAND_COLOR = "#ececec"
_ROW_INCHES = 0.22
_MAX_LABEL_WIDTH = 40
_WIDE_RANGE_RATIO = 30
_MEASURED_LABEL = "measured, with 95% interval"
_PUBLISHED_LABEL = "published, on the paper's model"
_HISTOGRAM_EDGES = np.linspace(0, 1, 11)


class _SeriesStyle(TypedDict):
    color: str
    marker: str


def _create_panels(
    count: int, column_count: int, height: float, *, sharex: Sharing = True, sharey: Sharing = True
) -> tuple[Picture, list[Axes]]:
    """Create `count` panels in at most `column_count` columns. Each is `height` inches high."""
    row_count = math.ceil(count / column_count)
    column_count = math.ceil(count / row_count)
    figure = Picture(figsize=(max(7.0, 2.0 + 2.5 * column_count), 0.9 + height * row_count), layout="constrained")
    panels = list(figure.subplots(row_count, column_count, squeeze=False, sharex=sharex, sharey=sharey).flat)
    for unused_panel in panels[count:]:
        unused_panel.remove()
    for panel in panels[:count]:
        panel.grid()
    return figure, panels[:count]


def _add_legend(figure: Picture, column_count: int = 3, title: str | None = None) -> None:
    handles = {label: handle for panel in figure.axes for handle, label in zip(*panel.get_legend_handles_labels())}
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=column_count, title=title)


def _get_errors(means: pd.DataFrame) -> np.ndarray:
    return np.nan_to_num([means["mean"] - means["low"], means["high"] - means["mean"]]).clip(0)


def _get_style(index: int) -> _SeriesStyle:
    return {"color": PALETTE[index % len(PALETTE)], "marker": _MARKERS[index % len(_MARKERS)]}


def _draw_estimates(
    panel: Axes, means: pd.DataFrame, positions: Sequence[float], label: str = _MEASURED_LABEL, style_index: int = 0
) -> None:
    """Draw horizontal intervals at `positions`, with the published values."""
    style = _get_style(style_index)
    panel.errorbar(means["mean"], positions, xerr=_get_errors(means), ls="", ms=4, lw=1.2, label=label, **style)
    if means["published"].notna().any():
        panel.plot(means["published"], positions, "D", ms=4.5, mfc="none", color=PALETTE[5], label=_PUBLISHED_LABEL)


def _set_row_labels(panel: Axes, labels: Sequence[str]) -> None:
    panel.set_yticks(range(len(labels)), labels)
    panel.set_ylim(len(labels) - 0.4, -0.6)


def _set_metric_axis(panel: Axes, report: Report, metric: str) -> None:
    label = get_metric_info(metric).label
    if report.spec.baselines:
        label = f"{label}:\npaired difference from {report.spec.baseline_name}"
    if report.spec.baselines or (report.means.loc[report.means["metric"] == metric, "mean"] < 0).any():
        panel.axvline(0, color=MUTED, lw=0.8)
    panel.set_xlabel(label)
    panel.locator_params(axis="x", nbins=5)


def _set_setting_title(panel: Axes, data: str, network: str, counts: pd.Series) -> None:
    title = textwrap.fill(get_setting_name(data, network), 38)
    panel.set_title(f"{title}\n{format_text_count(counts)} texts", size=9)


def _select_metrics(means: pd.DataFrame, metrics: Sequence[str]) -> list[str]:
    """Return those of `metrics` that are in `means`, or else its first metric."""
    available = list(means["metric"].unique())
    return [metric for metric in metrics if metric in available] or available[:1]


def _select_means(report: Report, methods: Sequence[str], networks: Collection[str] = ()) -> pd.DataFrame:
    """Return the shared means of `methods`, on `networks` and on any model that no experiment defines.

    A filter that matches no rows is not applied.
    """
    means = report.select_shared_means(methods)
    if means.empty:
        means = report.select_shared_means(report.methods)
    is_selected = means["network"].isin(networks)
    return means[is_selected | ~means["network"].isin(get_model_names())] if is_selected.any() else means


def _sort_settings(means: pd.DataFrame, networks: Sequence[str]) -> list[tuple[str, str, pd.DataFrame]]:
    """Return the settings of `means` in the order of `networks`. A user's model is first, within the panel limit."""
    ranks = {network: rank for rank, network in enumerate(networks)}
    return sorted(iterate_settings(means), key=lambda setting: ranks.get(setting[1], -1))


def _group_variants(methods: Sequence[str]) -> list[str]:
    """Move each variant, such as ``hedge (by removal)``, to directly after its method if that is in `methods`."""
    base_names = {method: method.partition(" (")[0] for method in methods}
    return sorted(methods, key=lambda key: methods.index(base_names[key] if base_names[key] in methods else key))


def plot_by_method(
    report: Report, metrics: Sequence[str] = (), extra_methods: Sequence[str] = (), networks: Sequence[str] = ()
) -> Picture:
    """Draw a row for each method, in a panel for each setting and metric.

    Args:
        metrics: By default each setting's first.
        extra_methods: Those of the table's extra methods to include.
        networks: Which of the experiments' models to include, in the order of their panels. By default all.
    """
    methods = [key for key in report.methods if key not in report.spec.extra_methods or key in extra_methods]
    means = _select_means(report, methods, networks)
    cells = [
        (data, network, metric, rows[rows["metric"] == metric])
        for data, network, rows in _sort_settings(means, networks)
        for metric in _select_metrics(rows, metrics)
    ][:MAX_PANEL_COUNT]
    methods = _group_variants([method for method in report.methods if (means["method"] == method).any()])
    height = 1.1 + _ROW_INCHES * len(methods)
    if len(metrics) > 1 and len(cells) > len(metrics) and len(cells) % len(metrics) == 0:
        figure, panels = _create_panels(len(cells), len(metrics), height, sharex="col")
    else:
        figure, panels = _create_panels(len(cells), _MAX_COLUMN_COUNT, height, sharex=len(metrics) <= 1)
    for panel, (data, network, metric, rows) in zip(panels, cells):
        _draw_estimates(panel, rows, [methods.index(method) for method in rows["method"]])
        _set_row_labels(panel, [report.get_method_name(method) for method in methods])
        _set_setting_title(panel, data, network, rows["n"])
        _set_metric_axis(panel, report, metric)
        panel.tick_params(labelbottom=True)
    _add_legend(figure)
    return figure


def plot_by_setting(report: Report, metrics: Sequence[str] = (), *, sharex: bool = True) -> Picture:
    """Draw a row for each setting and a series for each method, in a panel for each of `metrics`."""
    means = _select_means(report, report.methods)
    metrics = _select_metrics(means, metrics)
    settings = [(data, network) for data, network, _ in iterate_settings(means[means["metric"].isin(metrics)])]
    methods = [method for method in report.methods if (means["method"] == method).any()]
    height = 1.0 + _ROW_INCHES * len(settings) * max(1, len(methods) / 2)
    figure, panels = _create_panels(len(metrics), 4, height, sharex=sharex)
    for panel, metric in zip(panels, metrics):
        metric_means = means[means["metric"] == metric]
        for index, method in enumerate(methods):
            rows = metric_means[metric_means["method"] == method]
            offset = 0.6 * (index - (len(methods) - 1) / 2) / len(methods)
            positions = [settings.index(setting) + offset for setting in zip(rows["data"], rows["network"])]
            _draw_estimates(panel, rows, positions, report.get_method_name(method), index)
        _set_row_labels(panel, [get_setting_name(*setting) for setting in settings])
        _set_metric_axis(panel, report, metric)
        panel.set_title(f"{format_text_count(metric_means['n'])} texts", size=9)
    _add_legend(figure, title=get_recipe_note({network for _, network in settings}))
    return figure


def _label_evaluation(evaluation: Evaluation) -> str:
    prefix = "Pooled: " if evaluation.components else ""
    return textwrap.fill(prefix + describe_setting(evaluation), _MAX_LABEL_WIDTH)


def plot_claims(report: Report) -> Picture:
    """Draw each claim's paired difference in each setting, with the equivalence margin."""
    evaluations_by_claim = {claim: evaluations for claim, evaluations in report.evaluations.items() if evaluations}
    if not evaluations_by_claim:
        return plot_by_setting(report)
    all_evaluations = [evaluation for evaluations in evaluations_by_claim.values() for evaluation in evaluations]
    settings = list(dict.fromkeys(map(_label_evaluation, all_evaluations)))
    figure, panels = _create_panels(len(evaluations_by_claim), _MAX_COLUMN_COUNT, 1.3 + _ROW_INCHES * len(settings))
    for panel, (claim, evaluations) in zip(panels, evaluations_by_claim.items()):
        differences = pd.DataFrame([evaluation.difference for evaluation in evaluations])
        differences["published"] = [evaluation.published for evaluation in evaluations]
        _draw_estimates(panel, differences, [settings.index(_label_evaluation(item)) for item in evaluations])
        metric = evaluations[0].metric
        panel.axvspan(-get_margin(metric), get_margin(metric), color=_BAND_COLOR, zorder=0, label="equivalence margin")
        panel.axvline(0, color=MUTED, lw=0.8)
        _set_row_labels(panel, settings)
        panel.set_title(textwrap.fill(f"Claim: {claim.text}", 72 // len(panels)), size=9)
        panel.set_xlabel(f"paired difference in {get_metric_info(metric).display_name}\n(positive favours the claim)")
        panel.locator_params(axis="x", nbins=9 // len(panels) + 1)
    _add_legend(figure, title=get_recipe_note(set(report.values["network"])))
    return figure


def _draw_curve(panel: Axes, x: Sequence[float], means: pd.DataFrame, label: str, style_index: int) -> None:
    style = _get_style(style_index)
    panel.plot(x, means["mean"], ms=4, label=label, **style)
    panel.fill_between(x, means["low"], means["high"], color=style["color"], alpha=0.15, lw=0)


def plot_curves(report: Report, word_counts: Mapping[str, int], networks: Sequence[str] = ()) -> Picture:
    """Draw each method's log-odds against the number of masked words, which `word_counts` gives for each metric."""
    settings = _sort_settings(_select_means(report, report.methods, networks), networks)[:MAX_PANEL_COUNT]
    figure, panels = _create_panels(len(settings), _MAX_COLUMN_COUNT, 2.4)
    for panel, (data, network, rows) in zip(panels, settings):
        for index, method in enumerate(report.methods):
            means = rows[rows["method"] == method]
            if len(means):
                _draw_curve(panel, list(means["metric"].map(word_counts)), means, report.get_method_name(method), index)
        _set_setting_title(panel, data, network, rows["n"])
        panel.set(xlabel="words masked", ylabel="change in log-odds ↓")
        panel.label_outer()
    _add_legend(figure, 4)
    return figure


def plot_sweep(
    report: Report,
    lambdas: Mapping[str, float],
    published_range: tuple[float, float],
    panel_rows: Mapping[str, Mapping[str, str]],
) -> Picture:
    """Draw metrics against lambda, with a column of panels for each setting.

    Args:
        lambdas: The value of lambda for each variant.
        panel_rows: For each row of panels, by its axis label: the label of each metric to draw.
    """
    panel_rows = {name: labels for name, labels in panel_rows.items() if report.means["metric"].isin(labels).any()}
    if not panel_rows:
        return plot_by_method(report)
    settings = list(iterate_settings(report.select_shared_means(report.methods)))[: MAX_PANEL_COUNT // len(panel_rows)]
    figure, panels = _create_panels(len(panel_rows) * len(settings), len(settings), 2.4, sharey="row")
    metrics = [metric for labels in panel_rows.values() for metric in labels]
    for panel, ((axis_label, labels), (data, network, rows)) in zip(panels, product(panel_rows.items(), settings)):
        for metric, label in labels.items():
            means = rows[rows["metric"] == metric]
            if len(means):
                _draw_curve(panel, list(means["method"].map(lambdas)), means, label, metrics.index(metric))
        panel.axvspan(*published_range, color=_BAND_COLOR, zorder=0, label="the paper's range")
        panel.axhline(0, color=MUTED, lw=0.8)
        panel.set(xscale="log", xlabel="lambda", ylabel=axis_label)
        panel.xaxis.set_major_locator(LogLocator(base=100))
        panel.xaxis.set_minor_locator(NullLocator())
        panel.xaxis.set_major_formatter("{x:g}")
        panel.label_outer()
        if panel in panels[: len(settings)]:
            _set_setting_title(panel, data, network, rows.loc[rows["metric"].isin(metrics), "n"])
    _add_legend(figure, 4)
    return figure


def plot_cost(report: Report, series: Mapping[str, Sequence[str]]) -> Picture:
    """Draw mean AOPC against model calls and against seconds.

    Args:
        series: The methods that a line joins, such as one method's budgets, by label. Others are single points.
    """
    data, network, rows = next(iterate_settings(report.select_shared_means(report.methods)))
    means = rows.pivot(index="method", columns="metric", values="mean").reindex(columns=report.spec.metrics)
    joined_methods = {method for methods in series.values() for method in methods}
    points = {report.get_method_name(method): [method] for method in means.index if method not in joined_methods}
    curves = {label: means[means.index.isin(methods)] for label, methods in {**series, **points}.items()}
    curves = {label: curve.sort_values("calls") for label, curve in curves.items() if len(curve)}
    figure, panels = _create_panels(2, 2, 3.4, sharex=False)
    for panel, cost in zip(panels, ("calls", "seconds")):
        for index, (label, curve) in enumerate(curves.items()):
            line_style = "-" if len(curve) > 1 else ""
            panel.plot(curve[cost], curve["aopc_mean"], ms=6, ls=line_style, label=label, **_get_style(index))
        panel.set(xscale="log", xlabel=f"{get_metric_info(cost).display_name} per text")
        is_wide = means[cost].max() > _WIDE_RANGE_RATIO * means[cost].min()
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 3) if is_wide else (1, 2, 5)))
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter("")
        panel.margins(0.1)
        _set_setting_title(panel, data, network, rows["n"])
    panels[0].set_ylabel(get_metric_info("aopc_mean").label)
    _add_legend(figure)
    return figure


def plot_distributions(report: Report, metrics: Sequence[str]) -> Picture:
    """Draw histograms of scores from 0 to 1, with a row of panels for each metric and a column for each setting."""
    settings = list(iterate_settings(report.values))[: MAX_PANEL_COUNT // len(metrics)]
    figure, panels = _create_panels(len(metrics) * len(settings), len(settings), 2.1)
    for panel, (metric, (data, network, rows)) in zip(panels, product(metrics, settings)):
        rows = rows[rows["metric"] == metric]
        samples = [rows.loc[rows["method"] == method, "value"].clip(0, 1) for method in report.methods]
        weights = [np.ones(len(sample)) / max(1, len(sample)) for sample in samples]
        labels = [report.get_method_name(method) for method in report.methods]
        panel.hist(samples, _HISTOGRAM_EDGES.tolist(), weights=weights, label=labels)
        panel.set_xlabel(get_metric_info(metric).label)
        if panel in panels[:: len(settings)]:
            panel.set_ylabel("fraction of texts")
        if panel in panels[: len(settings)]:
            _set_setting_title(panel, data, network, rows.groupby("method").size())
    _add_legend(figure)
    return figure

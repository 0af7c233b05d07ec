"""A report's numbers as grids of text, and grids as Markdown and LaTeX."""

import math
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal

import pandas as pd

from hexp.experiments.reporting.aggregation import iterate_settings
from hexp.experiments.reporting.claims import Claim, Evaluation, Verdict
from hexp.experiments.reporting.metadata import get_data_name, get_metric_info, get_model_name, get_setting_name
from hexp.experiments.reporting.tables import Key, Layout, Report
from hexp.metrics.bootstrap import Interval

EXTRA_ROW_MARK = "†"

_CLAIM_HEADER = ("Claim", "Setting", "Published difference", "Our difference", "Texts", "Verdict")
_KEY_HEADERS = {"data": "Data", "network": "Model", "method": "", "metric": ""}
_MARKDOWN_ESCAPES = str.maketrans({"|": "&#124;", "<": "&lt;", "\n": " "})
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "%_&#${}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "]": "{]}"}
    | {"↓": r"$\downarrow$", "†": r"$\dagger$", "−": "$-$", "–": "--", "×": r"$\times$", "<": "$<$", ">": "$>$"}
    | {"|": "$|$", "`": ""}
)
_MINUS_SIGN = re.compile(r"(?<![\w.])-(?=\d)")
_NUMERIC_CELL = re.compile(r"[-\d.,e ()\[\]]*")
_MAX_UNWRAPPED_LATEX_WIDTH = 80
"""In a table with more characters in a row, a cell can take several lines."""
_LATEX_HEADER_WIDTH = 12
_LATEX_TEXT_WIDTH = 26


class Markdown(str):
    """Text that a notebook displays as formatted Markdown."""

    def _repr_markdown_(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Grid:
    """Rows of text, of which the first is the header.

    Attributes:
        heading: The models or the setting that the rows describe.
        method_count: The number of methods that the rows show.
        qualifier: What distinguishes this grid from others with the same `heading`.
    """

    rows: Sequence[Sequence[str]]
    heading: str = ""
    note: str = ""
    method_count: int = 0
    qualifier: str = ""

    @property
    def title(self) -> str:
        return ": ".join(filter(None, [self.heading, self.qualifier]))

    def to_markdown(self) -> str:
        title = f"**{self.title.translate(_MARKDOWN_ESCAPES)}**" if self.title else ""
        return join_paragraphs(title, format_markdown_table(self.rows), self.note.translate(_MARKDOWN_ESCAPES))

    def to_latex(self, caption: str) -> str:
        """Return a table for the packages ``booktabs`` and ``graphicx``. It shrinks if it is wider than the line."""
        columns = list(zip(*self.rows))
        alignments = ["r" if all(map(_NUMERIC_CELL.fullmatch, column[1:])) else "l" for column in columns]
        is_wide = sum(max(map(len, column)) for column in columns) > _MAX_UNWRAPPED_LATEX_WIDTH

        def format_row(row: Sequence[str], width: int) -> str:
            cells = (_wrap_cell(cell, width) if is_wide else [cell] for cell in row)
            return " & ".join(map(_format_latex_cell, cells, alignments)) + r" \\"

        row_separator = "\n\\addlinespace\n" if is_wide else "\n"
        caption = " ".join(filter(None, [caption, self.title and f"{self.title}.", self.note]))
        lines = [
            r"\begin{table}",
            r"\centering",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{''.join(alignments)}}}",
            r"\toprule",
            format_row(self.rows[0], _LATEX_HEADER_WIDTH),
            r"\midrule",
            row_separator.join(format_row(row, _LATEX_TEXT_WIDTH) for row in self.rows[1:]),
            r"\bottomrule",
            r"\end{tabular}}",
            rf"\caption{{{_escape_latex(caption)}}}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"


def _escape_latex(text: str) -> str:
    return _MINUS_SIGN.sub("−", text).translate(_LATEX_ESCAPES)


def _wrap_cell(cell: str, width: int) -> list[str]:
    """Put a number's interval and published value on lines of their own, and wrap other text at `width`."""
    if _NUMERIC_CELL.fullmatch(cell):
        return re.split(r" (?=[(\[])", cell)
    return textwrap.wrap(cell, width, break_long_words=False)


def _format_latex_cell(lines: Sequence[str], alignment: str) -> str:
    content = r" \\ ".join(map(_escape_latex, lines))
    return rf"\begin{{tabular}}[t]{{@{{}}{alignment}@{{}}}}{content}\end{{tabular}}" if len(lines) > 1 else content


def join_paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


def format_markdown_table(rows: Iterable[Sequence[object]]) -> str:
    """Format `rows`, of which the first is the header, as a Markdown table."""
    header, *body = ([str(cell).translate(_MARKDOWN_ESCAPES) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *body])


def format_number(value: float, digits: int = 3) -> str:
    """Format `value`, or NaN as an empty string. A tie is rounded away from zero, as the papers do."""
    if math.isnan(value):
        return ""
    exact_value = Decimal(f"{value:.9f}")  # Discard floating-point noise, which differs between library versions.
    return f"{exact_value.quantize(Decimal(10) ** -digits, ROUND_HALF_UP):z}"


def format_interval(interval: Interval, digits: int = 3) -> str:
    mean, low, high = (format_number(value, digits) for value in interval[:3])
    return f"{mean} [{low}, {high}]" if low else mean


def format_text_count(counts: pd.Series) -> str:
    """Format the sample size in `counts`, or its range."""
    low, high = f"{counts.min():,.0f}", f"{counts.max():,.0f}"
    return low if low == high else f"{low}–{high}"


def _format_cell(rows: pd.DataFrame, has_interval: bool) -> str:
    """Format the mean of `rows`, and the published value after it. There are several rows only for an average."""
    if rows.empty:
        return ""
    digits = get_metric_info(rows["metric"].iloc[0]).digits
    mean, low, high, published = rows[["mean", "low", "high", "published"]].to_numpy(dtype=float).mean(axis=0)
    measured = format_interval(Interval(mean, low, high, 0), digits) if has_interval else format_number(mean, digits)
    return measured if math.isnan(published) else f"{measured} ({format_number(published, digits)})".strip()


def _pivot_cells(report: Report, means: pd.DataFrame, layout: Layout, *, with_recipe: bool = True) -> list[list[str]]:
    orders = {
        "data": list(means["data"].unique()),
        "network": list(means["network"].unique()),
        "method": report.methods,
        "metric": list(layout.metrics),
    }

    def group_by(rows: pd.DataFrame, keys: Sequence[Key]) -> dict[tuple[str, ...], pd.DataFrame]:
        groups = {tuple(map(str, values)): group for values, group in rows.groupby(list(keys))}
        ranks = {values: [orders[key].index(value) for key, value in zip(keys, values)] for values in groups}
        return {values: groups[values] for values in sorted(groups, key=ranks.__getitem__)}

    def get_label(key: Key, value: str) -> str:
        if key == "method":
            name = report.get_method_name(value)
            return f"{name} {EXTRA_ROW_MARK}" if means.loc[means["method"] == value, "added"].any() else name
        if key == "network":
            return get_model_name(value, with_recipe=with_recipe)
        return get_data_name(value) if key == "data" else layout.metrics[value]

    columns = list(group_by(means, layout.columns))
    header = [_KEY_HEADERS[key] for key in layout.rows]
    header += [", ".join(map(get_label, layout.columns, column, strict=True)) for column in columns]
    grid = [[*header, "average"] if layout.has_average else header]
    for row_values, rows in group_by(means, layout.rows).items():
        cells = group_by(rows, layout.columns)
        line = list(map(get_label, layout.rows, row_values, strict=True))
        line += [_format_cell(cells.get(column, rows.iloc[:0]), layout.has_intervals) for column in columns]
        if layout.has_average:
            line.append(_format_cell(rows, has_interval=False) if len(cells) == len(columns) else "")
        grid.append(line)
    return grid


def _describe_samples(means: pd.DataFrame, *, with_recipe: bool) -> str:
    if means["n"].nunique() == 1:
        return f"Each value is a mean over {format_text_count(means['n'])} texts."
    settings = [
        f"{get_setting_name(data, network, with_recipe=with_recipe)}: {format_text_count(rows['n'])}"
        for data, network, rows in iterate_settings(means.dropna(subset="n"))
    ]
    return f"Texts: {'; '.join(settings)}." if settings else ""


def build_layout_grids(report: Report, layout: Layout) -> Iterator[Grid]:
    """Yield a grid in the form `layout` for each group of models that has rows."""
    if report.means.empty:
        means = report.get_published_only()
    else:
        means = report.select_shared_means([key for key in report.methods if key not in report.spec.extra_methods])
    means = means[means["metric"].isin(layout.metrics)]
    groups = dict(layout.model_groups)
    grouped_networks = {network for networks in groups.values() for network in networks}
    for network in means["network"].unique():
        if network not in grouped_networks:
            heading = get_model_name(network)
            groups[heading] = (*groups.get(heading, ()), network)
    for heading, networks in groups.items():
        rows = means[means["network"].isin(networks)]
        if len(rows):
            with_recipe = not heading  # A heading names the recipe.
            cells = _pivot_cells(report, rows, layout, with_recipe=with_recipe)
            note = _describe_samples(rows, with_recipe=with_recipe)
            if report.means.empty:  # The heading and the qualifier describe our rows, and not the published ones.
                yield Grid(cells, note=note)
            else:
                yield Grid(cells, heading, note, rows["method"].nunique(), layout.qualifier)


def build_detailed_grids(report: Report) -> Iterator[Grid]:
    """Yield a grid of every method and metric, with intervals, for each setting and block of texts."""
    labels = {metric: get_metric_info(metric).label for metric in report.spec.metrics}
    layout = Layout(rows=("method",), columns=("metric",), metrics=labels, has_intervals=True)
    for data, network, setting_means in iterate_settings(report.means):
        for _, means in setting_means.groupby("block"):
            heading = f"{get_setting_name(data, network)}, {format_text_count(means['n'])} texts"
            yield Grid(_pivot_cells(report, means, layout), heading)


def build_listing_grid(listing: pd.DataFrame) -> Grid:
    rows = [
        [format_number(cell) if isinstance(cell, float) else str(cell) for cell in row]
        for row in listing.itertuples(index=False)
    ]
    return Grid([list(listing.columns), *rows])


def format_verdict(evaluation: Evaluation, names: Mapping[Verdict, str] | None = None) -> str:
    """Format a verdict with its reason and, if it pools settings, with those whose own verdict is another."""
    text = (names or {}).get(evaluation.verdict, str(evaluation.verdict))
    if evaluation.reason:
        text += f": {evaluation.reason}"
    verdicts = {part.setting: part.verdict for part in evaluation.components if part.setting}
    has_one_model = len({network for _, network in verdicts}) == 1
    exceptions = [
        f"{verdict} on {get_data_name(data) if has_one_model else get_setting_name(data, network, with_recipe=False)}"
        for (data, network), verdict in verdicts.items()
        if verdict != evaluation.verdict
    ]
    return f"{text} (but {'; '.join(exceptions)})" if exceptions else text


def describe_setting(evaluation: Evaluation) -> str:
    """Name the data sets and models of `evaluation`. Those that are pooled are joined by plus signs."""
    settings = [part.setting for part in evaluation.components or [evaluation] if part.setting]
    data_names = dict.fromkeys(get_data_name(data) for data, _ in settings)
    *networks, last_network = dict.fromkeys(network for _, network in settings)  # Pooled models share a recipe.
    model_names = [*(get_model_name(network, with_recipe=False) for network in networks), get_model_name(last_network)]
    return f"{' + '.join(data_names)}, {' + '.join(model_names)}"


def _select_headlines(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """Keep the pooled evaluation if there is one, and otherwise each setting's first, from the most texts down."""
    first_by_setting: dict[tuple[str, str] | None, Evaluation] = {}
    for evaluation in evaluations:
        first_by_setting.setdefault(evaluation.setting, evaluation)
    if None in first_by_setting:
        return [first_by_setting[None]]
    return sorted(first_by_setting.values(), key=lambda evaluation: -evaluation.difference.n)


def _format_claim_rows(report: Report, claim: Claim, evaluations: Sequence[Evaluation]) -> list[list[str]]:
    rows: list[list[str]] = []
    for evaluation in evaluations:
        setting = describe_setting(evaluation)
        if qualifier := get_metric_info(evaluation.metric).qualifier:
            setting += f", {qualifier}"
        if evaluation.baseline is not None and len(claim.baselines) > 1:
            setting += f", against {report.get_method_name(evaluation.baseline)}"
        difference = evaluation.difference
        numbers = [format_number(evaluation.published), format_interval(difference), f"{difference.n:,}"]
        rows.append(["" if rows else claim.text, setting, *numbers, format_verdict(evaluation)])
    return rows or [[claim.text, "", "", "", "", "not run"]]


def build_claim_grid(reports: Iterable[Report], details: bool) -> Grid:
    """Tabulate the claims of `reports`: with `details` every evaluation, and otherwise only the headlines."""
    rows: list[Sequence[str]] = [_CLAIM_HEADER]
    for report in reports:
        for claim, evaluations in report.evaluations.items():
            rows += _format_claim_rows(report, claim, evaluations if details else _select_headlines(evaluations))
    return Grid(rows)
